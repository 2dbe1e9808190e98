"""The process that owns a sweep: it plans the sweep, claims its folder, and hands out the work."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.core.faults import exits_as_errors
from rlplatform.core.importing import defined_here
from rlplatform.core.stopping import Stop, abandoning
from rlplatform.experiment.request import ConfigSource
from rlplatform.runs import attempts, checkpoint_manager, sweep
from rlplatform.runs.folder import adopt, read_attempts, stored_config
from rlplatform.runs.logs import LogFile, logging_to_console
from rlplatform.runs.tracking.handle import Trackers
from rlplatform.storage.store import Store
from rlplatform.sweeps import report
from rlplatform.sweeps.checks import CheckedSweep, check, continued, scored_differences
from rlplatform.sweeps.definition import Definition, define
from rlplatform.sweeps.report import SweepResult
from rlplatform.sweeps.segments import TrialSegment, run_segment
from rlplatform.sweeps.state import UNFINISHED, SegmentResult, SweepState, Trial

log = logging.getLogger(__name__)
SAVE_SECONDS = 10  # how often the time spent is saved when nothing else happens


def tune(sweep: ConfigSource, /, **overrides: Any) -> SweepResult:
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
    with exits_as_errors(), logging_to_console() as log_file:
        result = run_sweep(plan_sweep(sweep, overrides), stop := Stop(), log_file)
        log.info("%s", report.as_text(result))
    stop.pass_on()
    return result


@dataclass(frozen=True)
class SweepPlan:
    folder: Store
    seen: list[str]  # the attempts that the folder had when the plan was made
    stored: dict[str, Any] | None  # its sweep.json, if the sweep is being continued
    checked: CheckedSweep
    state: SweepState


def plan_sweep(source: ConfigSource, overrides: Mapping[str, Any]) -> SweepPlan:
    definition = define(source, overrides)
    folder = Store.open(str(definition.config.storage)) / str(definition.config.name)
    seen, stored = attempts.ids(sweep.owner(folder)), sweep.read(folder)
    if not stored and (folder.names() or folder.is_file()):
        raise InputError(f"{folder.root} exists and is not a sweep. Use another name or storage.")
    trials = stored["trials"] if stored else []
    started = any(read_attempts(folder / trial["name"]) for trial in trials)
    if not started and any(trial["step"] for trial in trials):
        raise InputError(f"The trials of {folder.root} are gone. Restore them or use another name.")
    try:
        if stored:
            definition = continued(definition, Definition.from_record(stored["definition"]))
    except InputError:
        if started:
            raise
        stored = None  # No trial ever started, so the new definition can replace the old.
    checked = check(definition, folder)
    milestones = stored["milestones"] if stored else checked.milestones
    state = SweepState(checked.definition, milestones, stored)
    for trial in state.trials:
        if not started or trial.status == "running" or _was_repaired(trial, state, folder):
            trial.status = "pending"
    folder = folder.with_retries(checked.examples[0]._recovery().storage_seconds)
    return SweepPlan(folder, seen, stored, checked, state)


def _was_repaired(trial: Trial, state: SweepState, folder: Store) -> bool:
    """Whether the user has resumed a failed trial to its end, with its settings unchanged."""
    run = folder / trial.name
    records = read_attempts(run) if trial.status == "failed" and not state.config.scheduler else []
    if len(records) < 2 or records[-1]["status"] != "finished":
        return False
    meant = state.definition.run_config(state.params_of(trial), trial.task)
    changed = scored_differences(meant.model_copy(update={"seed": trial.seed}), stored_config(run))
    if names := [*changed, *(change["key"] for each in records for change in each["changes"])]:
        log.warning("%s was resumed with another %s, so it stays failed.", trial.name, names[0])
    return not names


def dry_run(plan: SweepPlan) -> tuple[SweepResult, str]:
    from rlplatform.runtime.slots import slots_for

    state, budget = plan.state, plan.state.config.budget
    slots = slots_for(plan.checked.examples, budget.concurrency, budget.gpus)
    listed = 1 if state.definition.search == "optuna" else state.max_configurations
    if budget.time and not budget.trials:
        listed = min(listed, 20)
    while len(state.configurations) < listed:
        state.add_configuration()
    result = report.result_of(state, plan.folder, "pending", plan.checked.caveats)
    lines = [report.trial_table(result), report.outline(state), f"Each trial reserves {slots}."]
    if len(state.configurations) < state.max_configurations:
        lines.append("The rest depend on the scores or on the time, and are not listed.")
    return result, "\n".join([*lines, *result.caveats.values()])


def run_sweep(plan: SweepPlan, stop: Stop, log_file: LogFile) -> SweepResult:
    from rlplatform.runtime.capacity import trials_in_memory
    from rlplatform.runtime.slots import available_slots, run_jobs

    folder, owner, state = plan.folder, sweep.owner(plan.folder), plan.state
    if records := attempts.records(owner):
        attempts.refuse_if_live(owner, records[-1], folder)
    examples, budget = plan.checked.examples, state.config.budget
    reserving = available_slots(examples, budget.concurrency, budget.gpus, folder)
    with reserving if state.has_work() else nullcontext() as slots, stop.listening():
        attempt = attempts.Attempt(owner, plan.seen, {"config": {}})
        dispatcher, status, trackers = Dispatcher(plan, attempt.id, stop), "failed", None
        try:
            dispatcher.save()
            log_file.attach(folder, attempt.require_ownership)
            log.info("%s: %s", "Continuing" if plan.stored else "Starting", folder.root)
            log.info("%s", report.outline(state))
            trackers = Trackers(folder, attempt.id, examples[0].tracking)
            dispatcher.tick()
            if slots and state.has_work():
                count = trials_in_memory(examples, slots.concurrency or 1)
                slots = replace(slots, concurrency=count)
                log.info("Up to %d trial(s) run at once, each with %s.", count, slots)
                with abandoning(lambda: stop.requested):  # It applies while Ray is starting.
                    run_jobs(dispatcher, slots, examples[0]._placement().wait_seconds)
            else:
                log.info("Nothing is left to do. Raise the budget, or use another name.")
            if stop.requested:
                status = "stopped"
            elif any(trial.status in ("finished", *UNFINISHED) for trial in state.trials):
                status = "finished"
        except (KeyboardInterrupt, InterruptedError):
            status = "stopped"
            log.warning("Stopped at once. Each trial's last checkpoint stands.")
        finally:
            try:
                if attempts.is_owner(owner, attempt.id):
                    dispatcher.conclude(status)
            finally:
                attempt.end(status)
                if trackers:
                    trackers.close(len(state.trials))
    return report.result_of(state, folder, status, plan.checked.caveats)


class Dispatcher:
    """Hands segments to the process pool, and saves each decision before acting on it."""

    def __init__(self, plan: SweepPlan, attempt: str, stop: Stop) -> None:
        self.folder, self.state, self.attempt, self.stop = plan.folder, plan.state, attempt, stop
        now = datetime.now(UTC).isoformat("T", "seconds")
        stored = plan.stored or {"id": secrets.token_hex(16), "created": now, "seconds": 0}
        self.header = {
            "id": stored["id"],
            "created": stored["created"],
            "definition": self.state.definition.as_record(),
            "tracking": plan.checked.examples[0].tracking.experiment,
            "caveats": plan.checked.caveats,
        }
        self.seconds, self.ticked_at, self.saved_at = stored["seconds"], time.monotonic(), 0.0
        self.defined = defined_here([each.model_dump() for each in plan.checked.examples])
        self.stop_was_sent = False
        self.died_at: dict[str, int] = {}  # the step that a trial had saved when it last died

    def next(self) -> tuple[str, Callable[[], SegmentResult]] | None:
        """A trial's name, and the function that runs its next segment."""
        self.tick()
        if self.stop.requested or not (trial := self.state.next()):
            return None
        self.save()
        self._copy_donors()
        definition, limit = self.state.definition, self.state.config.budget.time
        settings = definition.settings(self.state.params_of(trial), trial.task)
        settings |= {"name": trial.name, "storage": self.folder.root, "seed": trial.seed}
        if str(settings.get("device")).lower().startswith("cuda:"):
            settings["device"] = "cuda"  # Ray shows the trial no other GPU.
        segment = TrialSegment(
            settings,
            definition.preset,
            definition.config.metric,
            self.attempt,
            pause=self.state.next_milestone(trial),
            since=trial.since,
            seconds=limit - self.seconds if limit and trial.stage == "search" else None,
            defined=self.defined,
        )
        return trial.name, partial(run_segment, segment)

    def record(self, name: str, result: SegmentResult | None) -> None:
        """A result of None means that the trial's process died."""
        self.tick()
        trial = next(trial for trial in self.state.trials if trial.name == name)
        cause = "Its process died again and again. If memory ran out, lower budget.concurrency."
        result = result or SegmentResult("died", error=cause)
        if self.stop.requested and result.end in ("failed", "died"):
            result = SegmentResult("interrupted")  # The signal may have ended its simulator.
        siblings = self.state.trials_of(trial.configuration, "search")
        waiting = [each for each in siblings if each.status in UNFINISHED and each is not trial]
        if result.end == "died":
            saved = next((each.step for each in checkpoint_manager.readable(self.folder / name)), 0)
            if saved > self.died_at.get(name, saved):
                trial.deaths = 0  # Only deaths with no new checkpoint between them add up.
            self.died_at[name] = saved
        self.state.record(trial, result)
        self.save()
        if result.end == "died" and trial.status == "pending":
            log.warning("%s lost a process, and goes on from its last checkpoint.", name)
        elif result.end != "interrupted":
            for changed in [trial, *(each for each in waiting if each.status == "stopped")]:
                log.info("%s", report.progress_line(self.state, changed))

    def tick(self) -> None:
        """Count the time that the search takes, and pass a request to stop on to the trials."""
        now, limit = time.monotonic(), self.state.config.budget.time
        if self.state.search_is_running():
            self.seconds += now - self.ticked_at
        self.ticked_at = now
        if limit and self.seconds >= limit and not self.state.out_of_time:
            self.state.out_of_time = True
            log.info("The search has used its %g seconds.", limit)
        if self.stop.requested and not self.stop_was_sent:
            sweep.ask_to_stop(self.folder, self.attempt)
            self.stop_was_sent = True
        if now > self.saved_at + SAVE_SECONDS:
            self.save()

    def save(self, status: str = "running") -> None:
        best = report.best_of(self.state, self.folder)
        record = {"status": status, "seconds": round(self.seconds, 3), "best": best}
        sweep.write(self.folder, self.attempt, record | self.header | self.state.as_record())
        self.saved_at = time.monotonic()

    def conclude(self, status: str) -> None:
        for trial in self.state.trials:
            trial.status = "pending" if trial.status == "running" else trial.status
        if (winner := self.state.winner()) is not None:
            self.folder.write("best.yaml", report.best_yaml(self.state, winner).encode())
        else:
            self.folder.delete("best.yaml")
        self.save(status)

    def _copy_donors(self) -> None:
        """Make PBT's copies before any segment starts, so that a kill leaves no donor ahead."""
        copying = [trial for trial in self.state.trials if trial.donor]
        for trial in copying:
            adopt(self.folder / trial.name, self.folder / str(trial.donor))
            params = report.as_overrides(self.state.params_of(trial))
            log.info("%s copies %s at step %d: %s", trial.name, trial.donor, trial.step, params)
            trial.donor = None
        if copying:
            self.save()
