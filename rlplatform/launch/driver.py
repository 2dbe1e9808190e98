"""The process that owns a run: it claims the folder, runs the learner and records the outcome."""

import errno
import logging
import secrets
import shlex
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlplatform.config.base import Config, budget
from rlplatform.config.text import dump
from rlplatform.core.console import FILE_ONLY, Progress, number
from rlplatform.core.errors import Failure, InputError, Outage, first_line, printable
from rlplatform.core.faults import cause_of, exits_as_errors, is_worker_death
from rlplatform.core.importing import defined_here
from rlplatform.core.stopping import Stop
from rlplatform.experiment import changes
from rlplatform.experiment.interface import Setup
from rlplatform.experiment.request import ConfigSource, resolve
from rlplatform.launch import loop
from rlplatform.launch.loop import Outcome, Work, is_complete, train
from rlplatform.launch.spec import RunSpec, prepare, spec_for_run
from rlplatform.runs import attempts, checkpoint_manager, folder, provenance
from rlplatform.runs.attempts import Attempt, Superseded
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.curves import learning_curve
from rlplatform.runs.folder import Result
from rlplatform.runs.logs import LogFile, logging_to_console
from rlplatform.runs.metrics import read_rows, refresh_view
from rlplatform.runs.tracking.handle import Trackers
from rlplatform.runtime.temporary import quieten_for_now
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    from rlplatform.runtime.executor import Executor

log = logging.getLogger(__name__)
CURVE = "media/learning_curve.png"


def run(config: ConfigSource, /, **overrides: Any) -> Result:
    """Train, or continue the run of the same `name`.

    Args:
        config: A preset's name, a YAML file, or a dict shaped like one.
        overrides: Settings, nested (`env={"id": ...}`) or dotted (`**{"env.id": ...}`).

    Returns:
        An object with `run` (the folder), `status`, `step`, `resumed_from` and `metrics`.

    Raises:
        InputError: For a mistake in the settings.
        KeyboardInterrupt: After Ctrl-C, once the run is saved. SIGTERM gives `SystemExit`.
    """
    with exits_as_errors(), logging_to_console() as log_file:
        result = execute(spec_for_run(resolve(config, overrides)), stop := Stop(), log_file)
    stop.pass_on()
    return result


def execute(
    spec: RunSpec, stop: Stop, log_file: LogFile, pause: int | None = None, in_a_trial: bool = False
) -> Result:
    """Carry out one run. A sweep makes its trials `pause` at a step, and tracks them itself."""
    from rlplatform.runtime.executor import Executor  # It imports torch, which a bad config skips.

    config = spec.config
    run = spec.run.with_retries(config._recovery().storage_seconds)
    records = folder.read_attempts(run)
    if records:
        attempts.refuse_if_live(run, records[-1])
    known, start = _newest_checkpoint(run), _starting_point(run, records)
    if start and records[-1]["status"] == "finished" and is_complete(start, budget(config)):
        log.info("This run is already finished. Raise `steps` to train it further.")
        if unused := changes.differences(folder.stored_config(run), config, "tunable"):
            log.warning("Not applied: %s. To compare, use another name.", changes.describe(unused))
        with suppress(OSError):  # It may be read-only.
            refresh_view(run)
            folder.refresh_summary(run)
        if not in_a_trial:
            _update_trackers(run, config, records[-1])
        return _summarise(run, start.step)

    with ExitStack() as stack:
        executor = Executor(config, in_a_trial, stack)
        remote = executor.placement.remote
        with ExitStack() as checking:
            if remote:  # The learner opens the inputs again, and logs the same messages.
                quieten_for_now(checking, logging.ERROR, "rlplatform")
            setup = stack.enter_context(prepare(spec, "check" if remote else "train", start))
        if setup._measured:
            config = changes.overridden(config, setup._measured)
            spec = replace(spec, config=config)
        executor.check_cluster(run)
        stack.enter_context(stop.listening())
        attempt = Attempt(run, spec.known_attempts, _attempt_record(spec, setup, start))
        log_file.attach(run, attempt.require_ownership)
        trackers = None
        try:
            if _newest_checkpoint(run) != known:  # An attempt that seemed dead has just saved.
                start = checkpoint_manager.last(run)
            run.write("config.yaml", dump(attempt.record["config"]).encode())
            folder.refresh_summary(run)
            trackers = Trackers(run, attempt.id, None if in_a_trial else config.tracking)
            verb = f"Continuing from step {start.step}" if start else "Starting"
            log.info("%s: %s", verb, run.root)
            defined = defined_here([attempt.record["config"]]) if remote else {}
            work = Work(config, run, attempt.id, start, pause, None if remote else setup, defined)
            work = replace(work, imported=spec.imported)
            if remote and setup._hand_over:
                work = replace(
                    work, handed_over=stack.enter_context(setup._hand_over(executor.host))
                )
            status, outcome = run_with_restarts(work, executor, attempt, stop)
        except BaseException as raised:
            # No signal interrupts a trial, so there a KeyboardInterrupt is an error like any other.
            by_a_signal = isinstance(raised, KeyboardInterrupt) and not in_a_trial
            interrupted = stop.requested or by_a_signal
            if isinstance(raised, Superseded):
                log_file.detach()
            error = _explain_full_disk(raised, run)
            # After an interrupt, a learner in another process may still be writing.
            if not (run.remote or isinstance(raised, Superseded | KeyboardInterrupt)):
                with suppress(OSError):
                    checkpoint_manager.discard_unfinished(run, attempt.id)
            log.error("The run ended early.", exc_info=True, extra=FILE_ONLY)
            notes = (note for note in getattr(error, "__notes__", []) if "\n" not in note)
            outcome = {"error": " ".join([f"{type(error).__name__}: {error}", *notes])[-2000:]}
            if isinstance(error, Superseded | Outage) or not interrupted:
                with suppress(OSError):  # The first error is the one to show.
                    _end_attempt(run, attempt, trackers, "failed", outcome)
                if error is raised:
                    raise
                raise error from raised
            status = "stopped"
            if not isinstance(error, InterruptedError):  # Otherwise, training had not begun.
                log.warning("Stopped at once by %r. The last checkpoint stands.", error)
        _end_attempt(run, attempt, trackers, status, outcome)
    return _summarise(run, start.step if start else None)


def run_with_restarts(work: Work, executor: "Executor", attempt: Attempt, stop: Stop) -> Outcome:
    """Run the learner. After a process or a node dies, go on from the last checkpoint."""
    from rlplatform.runtime.executor import context_here
    from rlplatform.runtime.placement import Misfit

    deaths, limit = 0, executor.restarts  # Deaths are counted since the last new checkpoint.
    while True:
        try:
            executor.start(stop)
            with closing(Reporter(work.run, attempt)) as report:
                if executor.placement.learner:
                    return executor.run_remotely(partial(train, work), stop, report)
                with context_here(executor.placement, stop) as context:
                    return train(work, context, report)
        except Misfit as misfit:
            executor.regroup(*misfit.args)
            attempt.renew(cause := "The workers' sizes were not what had been reserved")
            start = checkpoint_manager.last(work.run)
            step = start.step if start else 0
        except Exception as error:
            if stop.requested or not is_worker_death(error):
                raise
            log.info("A process was lost.", exc_info=True, extra=FILE_ONLY)
            cause = cause_of(error)
            attempt.renew(cause)
            start = checkpoint_manager.last(work.run)
            step, before = (each.step if each else 0 for each in (start, work.start))
            deaths = 1 if step > before else deaths + 1
            if deaths > limit:
                again = f", and did again after {limit} restart(s)" if limit else ""
                raise Failure(
                    f"{cause}{again}. The run's log.txt has the details. If memory ran out, lower "
                    "batch_size, `workers` or the size of replay. Repeat the command to go on."
                ) from error
        log.warning("%s, so the run has started again from step %d.", cause, step)
        work = replace(work, attempt=attempt.id, start=start)


@dataclass
class Reporter:
    """Turns the loop's events into progress on the screen and updates of the run's records."""

    run: Store
    attempt: Attempt
    progress: Progress | None = None

    def __call__(self, event: loop.Event) -> None:
        record = self.attempt.record
        match event:
            case loop.Started(step, parameters, device):
                self.attempt.update(parameters=parameters, device=device)
                self.progress = Progress(step, record["budget"], record["metric"]["name"])
            case loop.Advanced(step) if self.progress:
                self.progress.reach(step)
            case loop.Logged(row) if self.progress:
                self.progress.show(row)
            case loop.Saved(checkpoint):
                log.info("Saved checkpoint %s.", checkpoint, extra=FILE_ONLY)
                folder.refresh_summary(self.run)

    def close(self) -> None:
        if self.progress:
            self.progress.close()


def _explain_full_disk(error: BaseException, run: Store) -> BaseException:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not full or run.remote:
        return error
    return Outage(
        f"A disk takes no more: {first_line(error, 400)}. The last checkpoint in {run.root} "
        "stands. Free some space or move the folder, and repeat the command."
    )


def _newest_checkpoint(run: Store) -> str | None:
    return next((checkpoint.name for checkpoint in checkpoint_manager.readable(run)), None)


def _update_trackers(run: Store, config: Config, record: attempts.Record) -> None:
    """Mirror a finished run, if a tracker was down or it now names another one."""
    if record.get("mirrored") and config.tracking == folder.stored_config(run, record).tracking:
        return
    if Trackers(run, attempts.first_id(record), config.tracking).close():
        if not record.get("mirrored"):
            attempts.save(run, record | {"mirrored": True})
        folder.refresh_summary(run)


def _starting_point(run: Store, records: list[attempts.Record]) -> StoredCheckpoint | None:
    start = checkpoint_manager.last(run)
    if start is None and (reached := max((r.get("step", 0) for r in records), default=0)):
        raise InputError(
            f"{run.root} reached step {reached}, but its checkpoints are gone. Restore them from "
            "a copy, or start again under another name."
        )
    return start


def _attempt_record(spec: RunSpec, setup: Setup, start: StoredCheckpoint | None) -> attempts.Record:
    """The record of a new attempt. Differences from the previous attempt are logged."""
    config, previous = spec.config, spec.previous
    software = provenance.describe()
    tuned: changes.Changes = {}
    if previous and start:
        stored = folder.stored_config(spec.run, previous)
        provenance.warn_of_changes(previous, software)
        if tuned := changes.differences(stored, config, "tunable"):
            log.info("From step %d on: %s.", start.step, changes.describe(tuned))
        operational = changes.differences(stored, config, "operational")
        keys = "threads", "workers", "learners", "device"
        if inexact := {k: v for k, v in operational.items() if k in keys}:
            change = changes.describe(inexact)
            log.warning("%s, so the result will differ from an uninterrupted run's.", change)
    return software | {
        "run_id": previous["run_id"] if previous else secrets.token_hex(16),
        "mlflow_id": previous.get("mlflow_id") if previous else None,
        "config": config.model_dump(mode="json"),
        "origin": spec.origin,
        "metric": {"name": setup.metric.name, "mode": setup.metric.mode},
        "ranked": setup.metric.ranked,
        "budget": budget(config),
        "data_fingerprint": setup.data_fingerprint,
        "caveats": dict(setup.caveats),
        "changes": [
            {"step": start.step if start else 0, "key": key, "from": old, "to": new}
            for key, (old, new) in tuned.items()
        ],
    }


def _end_attempt(
    run: Store, attempt: Attempt, trackers: Trackers | None, status: str, outcome: dict[str, Any]
) -> None:
    try:
        is_owner = attempts.is_owner(run, attempt.id)
        newest = next(checkpoint_manager.readable(run), None) if is_owner else None
        # On a full disk the curve is skipped, to leave room for the status.
        if newest and not outcome.get("error", "").startswith(Outage.__name__):
            metric = attempt.record["metric"]["name"]
            title = run.name + "".join(f" ({word})" for word in attempt.record["caveats"])
            with suppress(OSError):
                run.write(CURVE, learning_curve(read_rows(run), metric, title))
        outcome = outcome | {"step": newest.step if newest else 0}
    finally:
        try:
            attempt.end(status, **outcome)
        finally:
            if trackers:
                attempt.update(mirrored=trackers.close())
    if attempts.is_owner(run, attempt.id):
        folder.refresh_summary(run)


def _summarise(run: Store, resumed_from: int | None) -> Result:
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
