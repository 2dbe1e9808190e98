"""One attempt at a run: claim the folder, build the experiment, loop, and record the outcome."""

import logging
import secrets
import shlex
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from rlplatform import catalog
from rlplatform.analysis.curves import learning_curve
from rlplatform.config import changes
from rlplatform.config.base import Config, budget
from rlplatform.config.text import dump
from rlplatform.console import FILE_ONLY, LogFile, number
from rlplatform.errors import InputError, printable
from rlplatform.experiment import Latest, Prepared
from rlplatform.launch import Plan, prepare
from rlplatform.loop import Loop, as_numbers, is_complete
from rlplatform.reporter import Reporter
from rlplatform.runs import attempts, folder, history, provenance
from rlplatform.runs.attempts import Attempt, Superseded
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.folder import Result
from rlplatform.runs.metrics import finite_or_none, read_rows
from rlplatform.runs.store import Store
from rlplatform.runs.tracker import Tracker
from rlplatform.runtime.local import LocalContext
from rlplatform.runtime.session import open_context
from rlplatform.seeding import derive_seed, seeded
from rlplatform.stopping import Stop

log = logging.getLogger(__name__)
CURVE = "media/learning_curve.png"


def execute(
    plan: Plan, stop: Stop, log_file: LogFile, *, pause: int | None = None, tracked: bool = True
) -> Result:
    """A sweep has its trials `pause` at a step, and tracks them itself."""
    run, config = plan.run, plan.config
    records = folder.read_attempts(run)
    if records:
        attempts.refuse_if_live(run, records[-1])
    start = _starting_point(run, records)
    resumed_from = start.step if start else None
    if start and records[-1]["status"] == "finished" and is_complete(start, budget(config)):
        log.info("This run is already finished. Raise `steps` to train it further.")
        if unused := changes.differences(folder.stored_config(run), config, "tunable"):
            log.warning("Not applied: %s. To compare, use another name.", changes.describe(unused))
        if tracked:
            _catch_mlflow_up(run, config, records[-1])
        return _report(run, resumed_from)

    with prepare(plan, "train", start) as prepared, stop.listening():
        attempt = Attempt(run, plan.seen, _describe(plan, prepared, start))
        log_file.run = run
        tracker = None
        try:
            run.write("config.yaml", dump(attempt.record["config"]).encode())
            folder.refresh_summary(run)
            tracker = Tracker(run, attempt.id, config.tracking.uri if tracked else "off")
            verb = f"Continuing from step {start.step}" if start else "Starting"
            log.info("%s: %s", verb, run.root)
            status, outcome = _train(plan, prepared, attempt, start, stop, tracker, pause)
        except BaseException as error:
            interrupted = stop.requested or isinstance(error, KeyboardInterrupt)
            failed = isinstance(error, Superseded) or not interrupted
            if isinstance(error, Superseded):
                log_file.run = None
            log.error("The run ended early.", exc_info=True, extra=FILE_ONLY)
            outcome = {"error": f"{type(error).__name__}: {error}"[-2000:]}
            if failed:
                with suppress(OSError):  # The first error is the one to show.
                    _conclude(run, attempt, tracker, "failed", outcome)
                raise
            status = "stopped"
            log.warning("Stopped without saving (%r). The last checkpoint stands.", error)
        _conclude(run, attempt, tracker, status, outcome)
    return _report(run, resumed_from)


def _catch_mlflow_up(run: Store, config: Config, record: attempts.Record) -> None:
    """For a finished run whose tracker was down, or that is now given another."""
    if record.get("mirrored") and config.tracking.uri == record["config"]["tracking"]["uri"]:
        return
    tracker = Tracker(run, record["id"], config.tracking.uri)
    if tracker.close() and not record.get("mirrored"):
        attempts.save(run, record | {"mirrored": True, "mlflow_id": tracker.mlflow_id})
        folder.refresh_summary(run)


def _starting_point(run: Store, records: list[attempts.Record]) -> StoredCheckpoint | None:
    start = history.last(run)
    if start is None and (reached := max((r.get("step", 0) for r in records), default=0)):
        raise InputError(
            f"{run.root} reached step {reached}, but its checkpoints are gone. Restore them from "
            "a copy, or start again under another name."
        )
    return start


def _describe(plan: Plan, prepared: Prepared, start: StoredCheckpoint | None) -> attempts.Record:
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
        "ranked": not isinstance(prepared.metric, Latest),
        "budget": budget(config),
        "data_fingerprint": prepared.data_fingerprint,
        "caveats": dict(prepared.caveats),
        "changes": [
            {"step": start.step if start else 0, "key": key, "from": old, "to": new}
            for key, (old, new) in tuned.items()
        ],
    }


def _train(
    plan: Plan,
    prepared: Prepared,
    attempt: Attempt,
    start: StoredCheckpoint | None,
    stop: Stop,
    tracker: Tracker,
    pause: int | None,
) -> tuple[str, dict[str, Any]]:
    run, config = plan.run, plan.config
    needed = catalog.experiment_class(config.experiment).resources(config)
    with (
        open_context(config, needed, run, stop) as context,
        closing(Reporter(run, attempt, tracker)) as tell,
    ):
        if not (needed.ranks and config.runtime == "ray"):
            return _work(config, prepared, attempt.id, pause, start, context, run, tell)
        from rlplatform.runtime.train import train_on_ranks

        work = partial(_work_as_a_rank, config, prepared, attempt.id, pause)
        return train_on_ranks(work, needed.ranks, config, context.device, run, stop, tell)


def _work_as_a_rank(
    config: Config,
    prepared: Prepared,
    attempt: str,
    pause: int | None,
    context: LocalContext,
    run: Store,
    tell: Callable[..., None],
) -> tuple[str, dict[str, Any]]:
    """It looks for the last checkpoint itself, as it may be taking the place of one that died."""
    return _work(config, prepared, attempt, pause, history.last(run), context, run, tell)


def _work(
    config: Config,
    prepared: Prepared,
    attempt: str,
    pause: int | None,
    start: StoredCheckpoint | None,
    context: LocalContext,
    run: Store,
    tell: Callable[..., None],
) -> tuple[str, dict[str, Any]]:
    own: list[str | int] = ["experiment", context.rank] if context.rank else ["experiment"]
    with (
        seeded(derive_seed(config.seed, *own)),
        closing(prepared.build(context)) as experiment,
    ):
        if config.init_from and not start:
            experiment.load_weights(history.best(folder.open_run(config.init_from)))
        loop = Loop(experiment, prepared.metric, config, context, run, attempt, start, tell)
        tell("started", loop.at.step, dict(experiment.parameter_counts()), str(context.device))
        if not loop.train(pause):
            return "stopped", {}
        context.step = loop.at.step
        context.gather(None)  # The others wait here until rank 0 has written the last checkpoint.
        with seeded(derive_seed(config.seed, "test")):
            test = as_numbers(experiment.finish(history.best(run)), "finish")
        return "finished", {"test": finite_or_none(test)}


def _conclude(
    run: Store, attempt: Attempt, tracker: Tracker | None, status: str, outcome: dict[str, Any]
) -> None:
    owner = attempts.is_owner(run, attempt.id)
    try:
        newest = next(history.readable(run), None) if owner else None
        if newest:
            metric = attempt.record["metric"]["name"]
            title = run.root.rpartition("/")[2]
            title += "".join(f" ({word})" for word in attempt.record["caveats"])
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
