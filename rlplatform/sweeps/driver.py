"""Carrying a sweep out: own its folder, hand legs to Tune, and write down every decision first."""

import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlplatform.config.request import Source
from rlplatform.console import LogFile, logging_to_console
from rlplatform.errors import InputError
from rlplatform.runs import attempts, sweep
from rlplatform.runs.adoption import adopt
from rlplatform.runs.attempts import Attempt
from rlplatform.runs.folder import read_attempts, stored_config
from rlplatform.runs.store import Store
from rlplatform.runs.tracker import Tracker
from rlplatform.stopping import Stop
from rlplatform.sweeps import report
from rlplatform.sweeps.checks import Checked, check, continued, scored_differences
from rlplatform.sweeps.definition import Definition, define
from rlplatform.sweeps.ledger import OPEN, Ledger, Outcome, Trial
from rlplatform.sweeps.report import SweepResult

log = logging.getLogger(__name__)
SAVE_SECONDS = 10  # between notes of the time spent, when nothing else happens


def tune(sweep: Source, /, **overrides: Any) -> SweepResult:
    """Run a sweep, or continue the one of the same `name`.

    Args:
        sweep: A sweep's YAML file, or a dict shaped like one.
        overrides: The sweep's own settings. Any other goes to its base config.

    Returns:
        An object with `sweep` (the folder), `status`, `trials`, `configurations` and `best`.

    Raises:
        InputError: For a mistake in the settings.
        KeyboardInterrupt: After Ctrl-C, once the trials are saved. SIGTERM gives `SystemExit`.
    """
    with logging_to_console() as log_file:
        result = carry_out(plan_sweep(sweep, overrides), stop := Stop(), log_file)
        log.info("%s", report.as_text(result))
    stop.pass_on()
    return result


@dataclass(frozen=True)
class SweepPlan:
    folder: Store
    seen: list[str]  # the attempts that it had when the plan was made
    stored: dict[str, Any] | None
    checked: Checked
    ledger: Ledger


def plan_sweep(source: Source, overrides: Mapping[str, Any]) -> SweepPlan:
    definition = define(source, overrides)
    folder = Store.open(str(definition.config.storage)) / str(definition.config.name)
    seen, stored = attempts.ids(sweep.owner(folder)), sweep.read(folder)
    if not stored and (folder.names() or Path(folder.root).is_file()):
        raise InputError(f"{folder.root} exists and is not a sweep. Use another name or storage.")
    if stored and not any(read_attempts(folder / trial["name"]) for trial in stored["trials"]):
        if any(trial["step"] for trial in stored["trials"]):
            raise InputError(
                f"The trials of {folder.root} are gone. Restore them, or use another name."
            )
        stored = None  # It never got going, so nothing is lost.
    if stored:
        definition = continued(definition, Definition.from_record(stored["definition"]))
    checked = check(definition, folder)
    ledger = Ledger(checked.definition, (stored or vars(checked))["milestones"], stored)
    for trial in ledger.trials:
        if trial.status == "running" or _is_mended(trial, ledger, folder / trial.name):
            trial.status = "pending"
    return SweepPlan(folder, seen, stored, checked, ledger)


def _is_mended(trial: Trial, ledger: Ledger, run: Store) -> bool:
    """Whether a failed trial has since been resumed by hand, and finished as what it was."""
    records = read_attempts(run) if trial.status == "failed" and not ledger.config.scheduler else []
    if len(records) < 2 or records[-1]["status"] != "finished":
        return False
    meant = ledger.definition.run_config(
        ledger.configurations[trial.configuration].params, trial.task
    )
    changed = scored_differences(meant.model_copy(update={"seed": trial.seed}), stored_config(run))
    if names := [*changed, *(change["key"] for each in records for change in each["changes"])]:
        log.warning("%s was resumed with another %s, so it stays failed.", trial.name, names[0])
    return not names


def dry_run(plan: SweepPlan) -> tuple[SweepResult, str]:
    from rlplatform.runtime.slots import slots_for

    ledger, search = plan.ledger, plan.checked.definition.search
    slots = slots_for(plan.checked.examples, ledger.config.budget)
    known = ledger.most_configurations if search != "optuna" else 1
    if not ledger.config.budget.trials and ledger.config.budget.time:
        known = min(known, 20)
    while len(ledger.configurations) < known:
        ledger.add_configuration()
    result = report.result_of(ledger, plan.folder, "pending", plan.checked.caveats)
    lines = [report.planned(result), report.outline(ledger), f"Each trial reserves {slots}."]
    if len(ledger.configurations) < ledger.most_configurations:
        lines.append("The rest depend on the scores or on the time, and are not listed.")
    return result, "\n".join([*lines, *result.caveats.values()])


def carry_out(plan: SweepPlan, stop: Stop, log_file: LogFile) -> SweepResult:
    from rlplatform.runtime.slots import slots_for

    folder, owner, first = plan.folder, sweep.owner(plan.folder), plan.checked.examples[0]
    slots = slots_for(plan.checked.examples, plan.ledger.config.budget)
    if records := attempts.records(owner):
        attempts.refuse_if_live(owner, records[-1], folder)
    with stop.listening():
        attempt = Attempt(owner, plan.seen, {"config": {}})
        driver, status, tracker = _Driver(plan, attempt.id, stop), "failed", None
        try:
            driver.save("running")
            log_file.run = folder
            log.info("%s: %s", "Continuing" if plan.stored else "Starting", folder.root)
            log.info("%s", report.outline(plan.ledger))
            tracker = Tracker(folder, attempt.id, first.tracking.uri)
            if driver.has_work():
                from rlplatform.runtime.tune import run_legs
                from rlplatform.sweeps.legs import run_leg

                run_legs(driver, run_leg, slots, owner / f"tune-{attempt.id}")
            none = not any(trial.status in ("finished", *OPEN) for trial in plan.ledger.trials)
            status = "stopped" if stop.requested else "failed" if none else "finished"
        except KeyboardInterrupt:
            status = "stopped"
            log.warning("Stopped without saving. Each trial's last checkpoint stands.")
        finally:
            try:
                if attempts.is_owner(owner, attempt.id):
                    driver.conclude(status)
            finally:
                attempt.end(status)
                if tracker:
                    tracker.close(len(plan.ledger.trials))
    return report.result_of(plan.ledger, folder, status, plan.checked.caveats)


class _Driver:
    """What `run_legs` asks for work, and tells of its end."""

    def __init__(self, plan: SweepPlan, attempt: str, stop: Stop) -> None:
        from rlplatform.sweeps.legs import defined_here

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

    def has_work(self) -> bool:
        self.tick()
        if trial := self.ledger.next():
            trial.status = "pending"
        return trial is not None

    def next(self) -> tuple[str, Any] | None:
        """A trial's name, and its leg."""
        from rlplatform.sweeps.legs import Leg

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
        leg = partial(Leg, settings, definition.preset, definition.config.metric)
        pause, seconds = self.ledger.pause_of(trial), left if searching else None
        return trial.name, leg(pause, trial.since, seconds, self.attempt, self.defined)

    def record(self, name: str, outcome: Outcome | None) -> None:
        """None means that the trial's process has died."""
        self.tick()
        trial = next(trial for trial in self.ledger.trials if trial.name == name)
        cause = "Its process died again and again. If memory ran out, lower budget.concurrency."
        outcome = outcome or Outcome("died", error=cause)
        waiting = [
            t for t in self.ledger.counted(trial.configuration, "search") if t.status in OPEN
        ]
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
        attempts.require_ownership(sweep.owner(self.folder), self.attempt)
        state = {"status": status, "seconds": round(self.seconds, 3)}
        state["best"] = report.best_of(self.ledger, self.folder)
        sweep.write(self.folder, state | self.constants | self.ledger.as_record())
        self.saved = time.monotonic()

    def conclude(self, status: str) -> None:
        for trial in self.ledger.trials:
            trial.status = "pending" if trial.status == "running" else trial.status
        if (winner := self.ledger.winner()) is not None:
            self.folder.write("best.yaml", report.best_yaml(self.ledger, winner).encode())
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
