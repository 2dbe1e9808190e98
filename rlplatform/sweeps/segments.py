"""One leg of a trial, in the process that Tune gives it. To the run, it is an ordinary start."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rlplatform.config.settings import Settings, validate
from rlplatform.core.errors import Failure, InputError, Outage
from rlplatform.core.faults import NodesUnavailable, is_worker_death
from rlplatform.core.importing import define
from rlplatform.core.stopping import Stop
from rlplatform.experiment import registry
from rlplatform.experiment.request import Request
from rlplatform.launch.driver import execute
from rlplatform.launch.spec import spec_for_run
from rlplatform.runs import sweep
from rlplatform.runs.attempts import Busy
from rlplatform.runs.logs import logging_to_console
from rlplatform.runs.metrics import read_rows
from rlplatform.runs.score import score
from rlplatform.storage.buckets import Unreachable
from rlplatform.storage.store import Store
from rlplatform.sweeps.config import Goal
from rlplatform.sweeps.state import SegmentResult


@dataclass(frozen=True)
class TrialSegment:
    settings: Settings
    preset: str | None
    goal: Goal
    pause: int | None  # It ends with the first evaluation at this step or after it.
    since: int
    seconds: float | None  # that are left of the budget
    attempt: str  # of the sweep
    defined: dict[str, Any]  # what a notebook has defined, which no import would find


class _Told(Stop):
    """Signals reach only the sweep's own process, which passes them on through its folder."""

    def __init__(self, folder: Store, leg: TrialSegment) -> None:
        super().__init__()
        self._folder, self._attempt = folder, leg.attempt
        self._deadline = time.monotonic() + (float("inf") if leg.seconds is None else leg.seconds)
        self._told, self._ended = False, threading.Event()

    @property
    def requested(self) -> bool:
        return self._told

    @contextmanager
    def listening(self) -> Iterator[None]:
        """In a thread, as a look into a bucket would hold training up."""
        self._look()
        threading.Thread(target=self._keep_looking, name="told", daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()

    def _keep_looking(self) -> None:
        while not self._ended.wait(5 if self._folder.remote else 0.5):
            self._look()

    def _look(self) -> None:
        late = time.monotonic() > self._deadline
        self._told = self._told or late or sweep.is_stopping(self._folder, self._attempt)


def run_segment(leg: TrialSegment) -> SegmentResult:
    try:
        return _run(leg)
    except (Exception, SystemExit) as error:
        lost = is_worker_death(error) or isinstance(
            error, Outage | Unreachable | NodesUnavailable | Busy
        )
        cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raises.
        kind = "" if isinstance(cause, InputError | Failure) else f"{type(cause).__name__}: "
        return SegmentResult("died" if lost else "failed", error=f"{kind}{cause}"[:1000])
    finally:
        gc.collect()  # The process goes on to another trial.
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _run(leg: TrialSegment) -> SegmentResult:
    from rlplatform.runtime.shared_storage import unshared
    from rlplatform.runtime.worker_environment import relocate

    folder = Store.open(leg.settings["storage"])
    if not sweep.owner(folder).exists(f"attempts/{leg.attempt}.json"):  # A node that came later.
        raise unshared("storage", folder.parent.root)
    define(leg.defined)
    config = validate(registry.config_class(leg.settings["experiment"]), relocate(leg.settings))
    if registry.experiment_class(config.experiment).resources(config).ranks == 1:
        config = config.model_copy(update={"runtime": "local"})  # This process is that rank.
    plan = spec_for_run(Request(config, leg.preset, sorted({*leg.settings, "runtime"})))
    pause = leg.pause and max(leg.pause, leg.since + 1)  # A copy may be past the next milestone.
    stop = _Told(folder, leg)
    with logging_to_console(screen=False) as log_file:
        result = execute(plan, stop, log_file, pause=pause, in_a_trial=True)
    if result.status != "finished" and stop._told:
        return SegmentResult("interrupted", result.step)
    name, mode = str(leg.goal.name), str(leg.goal.mode)
    rows = [row for row in read_rows(plan.run) if row["step"] > leg.since and name in row]
    if (value := score(rows, name, mode, leg.goal.last)) is None:
        cause = f"It has diverged: {name} is not finite." if rows else f"It never gave {name}."
        return SegmentResult("failed", result.step, error=cause)
    return SegmentResult(
        "finished" if result.status == "finished" else "paused", result.step, value
    )
