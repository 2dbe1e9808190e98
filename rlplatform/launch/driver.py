"""The process that owns a run: it claims the folder, has the work done, and records the outcome."""

import errno
import logging
import secrets
import shlex
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from rlplatform.config.base import Config, budget
from rlplatform.config.text import dump
from rlplatform.core.console import FILE_ONLY, number
from rlplatform.core.errors import Failure, InputError, Outage, first_line, printable
from rlplatform.core.faults import cause_of, is_worker_death
from rlplatform.core.importing import defined_here
from rlplatform.core.stopping import Stop
from rlplatform.experiment import changes
from rlplatform.experiment.interface import Setup
from rlplatform.launch.loop import is_complete
from rlplatform.launch.reporter import Reporter
from rlplatform.launch.spec import RunSpec, prepare
from rlplatform.launch.work import Ending, Work
from rlplatform.runs import attempts, checkpoint_manager, folder, provenance
from rlplatform.runs.attempts import Attempt, Superseded
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.curves import learning_curve
from rlplatform.runs.folder import Result
from rlplatform.runs.logs import LogFile
from rlplatform.runs.metrics import read_rows, refresh_view
from rlplatform.runs.tracker import Tracker
from rlplatform.runtime.executor import Executor, open_executor
from rlplatform.runtime.placement import has_a_robot
from rlplatform.runtime.session import quieten_for_now
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
CURVE = "media/learning_curve.png"


def execute(
    plan: RunSpec,
    stop: Stop,
    log_file: LogFile,
    *,
    pause: int | None = None,
    in_a_trial: bool = False,
) -> Result:
    """A sweep has its trials `pause` at a step, and tracks them itself."""
    config = plan.config
    run = plan.run.patient(config._recovery().storage_seconds)
    records = folder.read_attempts(run)
    if records:
        attempts.refuse_if_live(run, records[-1])
    known, start = _completed(run), _starting_point(run, records)
    if start and records[-1]["status"] == "finished" and is_complete(start, budget(config)):
        log.info("This run is already finished. Raise `steps` to train it further.")
        if unused := changes.differences(folder.stored_config(run), config, "tunable"):
            log.warning("Not applied: %s. To compare, use another name.", changes.describe(unused))
        with suppress(OSError):  # It may be read-only.
            refresh_view(run)
            folder.refresh_summary(run)
        if not in_a_trial:
            _catch_mlflow_up(run, config, records[-1])
        return _report(run, start.step)

    with ExitStack() as stack:
        venue = stack.enter_context(open_executor(config, in_a_trial))
        apart = venue.placed.apart
        with ExitStack() as checking:
            if apart:  # The learner opens it all again, and says what it finds.
                quieten_for_now(checking, logging.ERROR, "rlplatform")
            prepared = stack.enter_context(prepare(plan, "check" if apart else "train", start))
        venue.secure(run)
        stack.enter_context(stop.listening())
        attempt = Attempt(run, plan.seen, _describe(plan, prepared, start))
        log_file.attach(run, attempt.require_ownership)
        tracker = None
        try:
            if _completed(run) != known:  # An attempt that was taken for dead has saved meanwhile.
                start = checkpoint_manager.last(run)
            run.write("config.yaml", dump(attempt.record["config"]).encode())
            folder.refresh_summary(run)
            tracker = Tracker(run, attempt.id, "off" if in_a_trial else config.tracking.uri)
            verb = f"Continuing from step {start.step}" if start else "Starting"
            log.info("%s: %s", verb, run.root)
            defined = defined_here([attempt.record["config"]]) if apart else {}
            work = Work(config, run, attempt.id, start, pause, None if apart else prepared, defined)
            status, outcome = run_with_restarts(work, venue, attempt, tracker, stop)
        except BaseException as raised:
            interrupted = stop.requested or isinstance(raised, KeyboardInterrupt)
            if isinstance(raised, Superseded):
                log_file.detach()
            error = _explained(raised, run, attempt)
            log.error("The run ended early.", exc_info=True, extra=FILE_ONLY)
            outcome = {"error": _summed_up(error)}
            if isinstance(error, Superseded | Outage) or not interrupted:
                with suppress(OSError):  # The first error is the one to show.
                    _conclude(run, attempt, tracker, "failed", outcome)
                if error is raised:
                    raise
                raise error from raised
            status = "stopped"
            log.warning("Stopped without saving (%r). The last checkpoint stands.", error)
        _conclude(run, attempt, tracker, status, outcome)
    return _report(run, start.step if start else None)


def run_with_restarts(
    work: Work, venue: Executor, attempt: Attempt, tracker: Tracker, stop: Stop
) -> Ending:
    """After a process or a node is lost, go on from the last checkpoint as a new attempt."""
    run, losses = work.run, 0
    limit = 0 if has_a_robot(work.config) else work.config._recovery().restarts
    while True:
        try:
            with closing(Reporter(run, attempt, tracker)) as tell:
                return venue.do(work, stop, tell)
        except Exception as error:
            if stop.requested or not is_worker_death(error):
                raise
            log.info("A process was lost.", exc_info=True, extra=FILE_ONLY)
            cause = cause_of(error)
            attempt.renew(cause)
            start = checkpoint_manager.last(run)
            step, before = (each.step if each else 0 for each in (start, work.start))
            if (losses := 1 if step > before else losses + 1) > limit:
                again = f", and did again after {limit} restart(s)" * bool(limit)
                raise Failure(
                    f"{cause}{again}. The run's log.txt has the details. If memory ran out, lower "
                    "batch_size, `workers` or the size of replay. Repeat the command to go on."
                ) from error
        log.warning("%s, so the run has started again from step %d.", cause, step)
        work = replace(work, attempt=attempt.id, start=start)


def _explained(error: BaseException, run: Store, attempt: Attempt) -> BaseException:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not full or run.remote:
        return error
    with suppress(OSError):
        checkpoint_manager.discard_unfinished(run, attempt.id)
    return Outage(
        f"A disk takes no more: {first_line(error, 400)}. The last checkpoint in {run.root} "
        "stands. Free some space or move the folder, and repeat the command."
    )


def _summed_up(error: BaseException) -> str:
    notes = (note for note in getattr(error, "__notes__", []) if "\n" not in note)
    return " ".join([f"{type(error).__name__}: {error}", *notes])[-2000:]


def _completed(run: Store) -> str | None:
    return next((checkpoint.name for checkpoint in checkpoint_manager.readable(run)), None)


def _catch_mlflow_up(run: Store, config: Config, record: attempts.Record) -> None:
    """For a finished run whose tracker was down, or that is now given another."""
    if record.get("mirrored") and config.tracking.uri == record["config"]["tracking"]["uri"]:
        return
    tracker = Tracker(run, attempts.first_id(record), config.tracking.uri)
    if tracker.close() and not record.get("mirrored"):
        attempts.save(run, record | {"mirrored": True, "mlflow_id": tracker.mlflow_id})
        folder.refresh_summary(run)


def _starting_point(run: Store, records: list[attempts.Record]) -> StoredCheckpoint | None:
    start = checkpoint_manager.last(run)
    if start is None and (reached := max((r.get("step", 0) for r in records), default=0)):
        raise InputError(
            f"{run.root} reached step {reached}, but its checkpoints are gone. Restore them from "
            "a copy, or start again under another name."
        )
    return start


def _describe(plan: RunSpec, prepared: Setup, start: StoredCheckpoint | None) -> attempts.Record:
    """What an attempt records of itself. Differences from the one before are logged."""
    config, previous = plan.config, plan.previous
    software = provenance.describe()
    tuned: changes.Changes = {}
    if previous and start:
        stored = folder.stored_config(plan.run, previous)
        provenance.warn_of_changes(previous, software)
        if tuned := changes.differences(stored, config, "tunable"):
            log.info("From step %d on: %s.", start.step, changes.describe(tuned))
        operational = changes.differences(stored, config, "operational")
        if inexact := {
            k: v for k, v in operational.items() if k in ("threads", "workers", "device")
        }:
            log.warning(
                "%s, so the result will differ from an uninterrupted run's.",
                changes.describe(inexact),
            )
    return software | {
        "run_id": previous["run_id"] if previous else secrets.token_hex(16),
        "mlflow_id": previous.get("mlflow_id") if previous else None,
        "config": config.model_dump(mode="json"),
        "origin": plan.origin,
        "metric": {"name": prepared.metric.name, "mode": prepared.metric.mode},
        "ranked": prepared.metric.ranked,
        "budget": budget(config),
        "data_fingerprint": prepared.data_fingerprint,
        "caveats": dict(prepared.caveats),
        "changes": [
            {"step": start.step if start else 0, "key": key, "from": old, "to": new}
            for key, (old, new) in tuned.items()
        ],
    }


def _conclude(
    run: Store, attempt: Attempt, tracker: Tracker | None, status: str, outcome: dict[str, Any]
) -> None:
    try:
        newest = (
            next(checkpoint_manager.readable(run), None)
            if attempts.is_owner(run, attempt.id)
            else None
        )
        # What little room a full disk has goes to the status.
        if newest and not outcome.get("error", "").startswith(Outage.__name__):
            metric = attempt.record["metric"]["name"]
            title = run.name
            title += "".join(f" ({word})" for word in attempt.record["caveats"])
            with suppress(OSError):
                run.write(CURVE, learning_curve(read_rows(run), metric, title))
        outcome = outcome | {"step": newest.step if newest else 0}
    finally:
        try:
            attempt.end(status, **outcome)
        finally:
            if tracker:
                mirrored = tracker.close()
                mlflow_id = tracker.mlflow_id or attempt.record["mlflow_id"]
                attempt.update(mirrored=mirrored, mlflow_id=mlflow_id)
    if attempts.is_owner(run, attempt.id):
        folder.refresh_summary(run)


def _report(run: Store, resumed_from: int | None) -> Result:
    summary = folder.summarise(run)
    metric, metrics = summary["metric"]["name"], summary["metrics"]
    lines = [f"{summary['status'].capitalize()} at step {summary['step']}."]
    if metric in metrics:
        which = "Best" if folder.read_attempts(run)[-1].get("ranked", True) else "Last"
        lines[0] += f" {which} {metric}: {number(metrics[metric])}, at step {summary['best_step']}."
    lines += [printable(f"{k}: {number(metrics[k])}") for k in metrics if k.startswith("test/")]
    lines += summary["caveats"].values()
    lines.append(f"Run folder:     {run.root}")
    if run.exists(CURVE):
        lines.append(f"Learning curve: {run.path(CURVE)}")
    if summary["status"] == "stopped":
        lines.append(f"To go on:       rlplatform resume {shlex.quote(run.root)}")
    log.info("%s", "\n".join(lines))
    return Result(
        run.root, summary["status"], summary["step"], resumed_from, metrics, summary["caveats"]
    )
