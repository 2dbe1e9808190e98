"""Running a trial up to its next milestone, in a worker. To the run, it is an ordinary start."""

import gc
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlplatform.config.settings import Settings, validate
from rlplatform.core.errors import Failure, InputError, Outage
from rlplatform.core.faults import NodesUnavailable, exits_as_errors, is_worker_death
from rlplatform.core.importing import define
from rlplatform.core.stopping import Stop
from rlplatform.experiment import registry
from rlplatform.experiment.request import Request
from rlplatform.launch.driver import execute
from rlplatform.launch.spec import spec_for_run
from rlplatform.runs import sweep
from rlplatform.runs.attempts import Busy
from rlplatform.runs.logs import logging_to_console
from rlplatform.runs.metrics import read_rows, score
from rlplatform.storage.buckets import Unreachable
from rlplatform.storage.store import Store
from rlplatform.sweeps.config import Objective
from rlplatform.sweeps.state import SegmentResult

_TRANSIENT = (Outage, Unreachable, NodesUnavailable, Busy)  # These are retried, as a death is.


@dataclass(frozen=True)
class TrialSegment:
    settings: Settings
    preset: str | None
    objective: Objective
    attempt: str  # the id of the sweep's attempt
    pause: int | None = None  # The segment ends with the first evaluation at or after this step.
    since: int = -1  # Only evaluations after this step count towards the score.
    seconds: float | None = None  # what is left of `budget.time`
    defined: dict[str, Any] = field(default_factory=dict)  # classes from a script or a notebook


class _SweepStop(Stop):
    """Signals reach only the sweep's own process, which passes them on through its folder."""

    def __init__(self, folder: Store, segment: TrialSegment) -> None:
        super().__init__()
        self._folder, self._attempt, self._requested = folder, segment.attempt, False
        seconds = math.inf if segment.seconds is None else segment.seconds
        self._deadline = time.monotonic() + seconds

    @property
    def requested(self) -> bool:
        return self._requested

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Poll in a thread, because reading from a bucket would hold training up."""
        self._poll()
        ended = threading.Event()
        threading.Thread(target=self._poll_until, args=[ended], name="stop", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _poll_until(self, ended: threading.Event) -> None:
        while not (self._requested or ended.wait(5 if self._folder.remote else 0.5)):
            self._poll()

    def _poll(self) -> None:
        late = time.monotonic() > self._deadline
        self._requested = late or sweep.is_stopping(self._folder, self._attempt)


def run_segment(segment: TrialSegment) -> SegmentResult:
    import torch

    try:
        with exits_as_errors(BaseException):
            return _run(segment)
    except Exception as error:
        died = is_worker_death(error) or isinstance(error, _TRANSIENT)
        cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raises.
        kind = "" if isinstance(cause, InputError | Failure) else f"{type(cause).__name__}: "
        return SegmentResult("died" if died else "failed", error=f"{kind}{cause}"[:1000])
    finally:
        gc.collect()  # The process goes on to another trial.
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _run(segment: TrialSegment) -> SegmentResult:
    from rlplatform.runtime.shared_storage import unshared
    from rlplatform.runtime.worker_environment import relocate

    settings, folder = segment.settings, Store.open(segment.settings["storage"])
    # This node may have joined after the storage was found to be shared.
    if not sweep.owner(folder).exists(f"attempts/{segment.attempt}.json"):
        raise unshared("storage", folder.parent.root)
    define(segment.defined)
    config = validate(registry.config_class(settings["experiment"]), relocate(settings))
    if registry.experiment_class(config.experiment).resources(config).ranks == 1:
        config = config.model_copy(update={"runtime": "local"})  # This process is that rank.
    spec = spec_for_run(Request(config, segment.preset, sorted({*settings, "runtime"})))
    # A checkpoint that PBT copied may already be past the next milestone.
    pause = segment.pause and max(segment.pause, segment.since + 1)
    stop = _SweepStop(folder, segment)
    with logging_to_console(screen=False) as log_file:
        result = execute(spec, stop, log_file, pause=pause, in_a_trial=True)
    finished = result.status == "finished"
    if stop.requested and not finished:
        return SegmentResult("interrupted", result.step)
    name, mode = str(segment.objective.name), str(segment.objective.mode)
    rows = [row for row in read_rows(spec.run) if row["step"] > segment.since and name in row]
    if (value := score(rows, name, mode, segment.objective.last)) is None:
        cause = f"It has diverged: {name} is not finite." if rows else f"It never gave {name}."
        return SegmentResult("failed", result.step, error=cause)
    return SegmentResult("finished" if finished else "paused", result.step, value)
