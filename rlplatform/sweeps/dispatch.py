"""Handing a sweep's legs out, and writing each decision down before it is acted on."""

import logging
import secrets
import time
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from rlplatform.core.importing import defined_here
from rlplatform.core.stopping import Stop
from rlplatform.runs import checkpoint_manager, sweep
from rlplatform.runs.adoption import adopt
from rlplatform.sweeps import report
from rlplatform.sweeps.segments import TrialSegment
from rlplatform.sweeps.state import OPEN, SegmentResult, Trial

if TYPE_CHECKING:
    from rlplatform.sweeps.driver import SweepPlan

log = logging.getLogger(__name__)
SAVE_SECONDS = 10  # between notes of the time spent, when nothing else happens


class Dispatcher:
    """What `run_legs` asks for work, and tells of its end."""

    def __init__(self, plan: "SweepPlan", attempt: str, stop: Stop) -> None:
        self.folder, self.ledger, self.attempt, self.stop = plan.folder, plan.ledger, attempt, stop
        now = datetime.now(UTC).isoformat("T", "seconds")
        stored = plan.stored or {"id": secrets.token_hex(16), "created": now, "seconds": 0}
        self.constants = {
            "id": stored["id"],
            "created": stored["created"],
            "definition": self.ledger.definition.as_record(),
            "tracking": plan.checked.examples[0].tracking.experiment,
            "caveats": plan.checked.caveats,
        }
        self.seconds, self.ticked, self.saved = stored["seconds"], time.monotonic(), 0.0
        self.defined = defined_here([each.model_dump() for each in plan.checked.examples])
        self.told = False
        self.died_at: dict[str, int] = {}  # the last checkpoint of each trial that has died

    def next(self) -> tuple[str, Any] | None:
        """A trial's name, and its leg."""
        self.tick()
        if self.stop.requested or not (trial := self.ledger.next()):
            return None
        self.save("running")
        self._copy_donors()
        definition, searching = self.ledger.definition, trial.stage == "search"
        params = self.ledger.configurations[trial.configuration].params
        settings = definition.settings(params, trial.task)
        settings |= {"name": trial.name, "storage": self.folder.root, "seed": trial.seed}
        if str(settings.get("device")).lower().startswith("cuda:"):
            settings["device"] = "cuda"  # It is the only one that Ray shows.
        left = (limit := definition.config.budget.time) and limit - self.seconds
        leg = partial(TrialSegment, settings, definition.preset, definition.config.metric)
        pause, seconds = self.ledger.pause_of(trial), left if searching else None
        return trial.name, leg(pause, trial.since, seconds, self.attempt, self.defined)

    def record(self, name: str, outcome: SegmentResult | None) -> None:
        """None means that the trial's process has died."""
        self.tick()
        trial = next(trial for trial in self.ledger.trials if trial.name == name)
        cause = "Its process died again and again. If memory ran out, lower budget.concurrency."
        outcome = outcome or SegmentResult("died", error=cause)
        waiting = [
            t for t in self.ledger.counted(trial.configuration, "search") if t.status in OPEN
        ]
        if outcome.end == "died":  # Only deaths in a row count, with no checkpoint between them.
            saved = next((each.step for each in checkpoint_manager.readable(self.folder / name)), 0)
            trial.deaths *= saved <= self.died_at.get(name, saved)
            self.died_at[name] = saved
        self.ledger.record(trial, outcome)
        self.save("running")
        if outcome.end == "died" and trial.status == "pending":
            log.warning("%s lost a process, and goes on from its last checkpoint.", name)
        elif outcome.end != "interrupted":
            for each in [trial, *(t for t in waiting if t.status == "stopped" and t is not trial)]:
                log.info("%s", report.line_of(self.ledger, each))

    def tick(self) -> None:
        now, limit = time.monotonic(), self.ledger.config.budget.time
        if any(
            trial.status == "running" and trial.stage == "search" for trial in self.ledger.trials
        ):
            self.seconds += now - self.ticked
        self.ticked = now
        if limit and self.seconds >= limit and self.ledger.searching:
            self.ledger.searching = False
            log.info("The search has used its %g seconds.", limit)
        if self.stop.requested and not self.told:
            sweep.ask_to_stop(self.folder, self.attempt)
            self.told = True
        if now > self.saved + SAVE_SECONDS:
            self.save("running")

    def save(self, status: str) -> None:
        state = {"status": status, "seconds": round(self.seconds, 3)}
        state["best"] = report.best_of(self.ledger, self.folder)
        sweep.write(self.folder, self.attempt, state | self.constants | self.ledger.as_record())
        self.saved = time.monotonic()

    def conclude(self, status: str) -> None:
        for trial in self.ledger.trials:
            trial.status = "pending" if trial.status == "running" else trial.status
        if (winner := self.ledger.winner()) is not None:
            self.folder.write("best.yaml", report.best_yaml(self.ledger, winner).encode())
        else:
            self.folder.delete("best.yaml")
        self.save(status)

    def _copy_donors(self) -> None:
        """No leg starts until all are done, so after a kill the donors have not moved."""
        copying: list[Trial] = [trial for trial in self.ledger.trials if trial.donor]
        for trial in copying:
            adopt(self.folder / trial.name, self.folder / str(trial.donor))
            params = report.words(self.ledger.configurations[trial.configuration].params)
            log.info("%s copies %s at step %d: %s", trial.name, trial.donor, trial.step, params)
            trial.donor = None
        if copying:
            self.save("running")
