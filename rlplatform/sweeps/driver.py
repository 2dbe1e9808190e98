"""Starting and continuing sweeps: everything between a request and Tune."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.core.stopping import Stop
from rlplatform.experiment.request import ConfigSource
from rlplatform.runs import attempts, sweep
from rlplatform.runs.attempts import Attempt
from rlplatform.runs.folder import read_attempts, stored_config
from rlplatform.runs.logs import LogFile, logging_to_console
from rlplatform.runs.tracker import Tracker
from rlplatform.storage.store import Store
from rlplatform.sweeps import report
from rlplatform.sweeps.checks import Checked, check, continued, scored_differences
from rlplatform.sweeps.definition import Definition, define
from rlplatform.sweeps.report import SweepResult
from rlplatform.sweeps.state import OPEN, SweepState, Trial

log = logging.getLogger(__name__)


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
    ledger: SweepState


def plan_sweep(source: ConfigSource, overrides: Mapping[str, Any]) -> SweepPlan:
    definition = define(source, overrides)
    folder = Store.open(str(definition.config.storage)) / str(definition.config.name)
    seen, stored = attempts.ids(sweep.owner(folder)), sweep.read(folder)
    if not stored and (folder.names() or folder.is_file()):
        raise InputError(f"{folder.root} exists and is not a sweep. Use another name or storage.")
    trials = stored["trials"] if stored else []
    started = any(read_attempts(folder / trial["name"]) for trial in trials)
    if not started and any(trial["step"] for trial in trials):
        raise InputError(
            f"The trials of {folder.root} are gone. Restore them, or use another name."
        )
    try:
        if stored:
            definition = continued(definition, Definition.from_record(stored["definition"]))
    except InputError:
        if started:
            raise
        stored = None  # It never got going, so nothing is lost.
    checked = check(definition, folder)
    ledger = SweepState(checked.definition, (stored or vars(checked))["milestones"], stored)
    for trial in ledger.trials:
        if (
            not started
            or trial.status == "running"
            or _is_mended(trial, ledger, folder / trial.name)
        ):
            trial.status = "pending"
    folder = folder.patient(checked.examples[0]._recovery().storage_seconds)
    return SweepPlan(folder, seen, stored, checked, ledger)


def _is_mended(trial: Trial, ledger: SweepState, run: Store) -> bool:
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
    from rlplatform.runtime.tune import run_segments, slots_in_reach
    from rlplatform.sweeps.dispatch import Dispatcher
    from rlplatform.sweeps.segments import run_segment

    folder, owner, first = plan.folder, sweep.owner(plan.folder), plan.checked.examples[0]
    if records := attempts.records(owner):
        attempts.refuse_if_live(owner, records[-1], folder)
    examples, budget = plan.checked.examples, plan.ledger.config.budget
    with (
        slots_in_reach(examples, budget, folder, plan.ledger.has_work()) as slots,
        stop.listening(),
    ):
        attempt = Attempt(owner, plan.seen, {"config": {}})
        driver, status, tracker = Dispatcher(plan, attempt.id, stop), "failed", None
        try:
            driver.save("running")
            log_file.attach(folder, attempt.require_ownership)
            log.info("%s: %s", "Continuing" if plan.stored else "Starting", folder.root)
            log.info("%s", report.outline(plan.ledger))
            tracker = Tracker(folder, attempt.id, first.tracking.uri)
            driver.tick()
            if plan.ledger.has_work():
                run_segments(driver, run_segment, slots, first._placement().wait_seconds)
            else:
                log.info("Nothing is left to do. Raise the budget, or use another name.")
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
