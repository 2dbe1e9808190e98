"""Ray Tune as a sweep's process pool: it places jobs, reuses processes, and notices deaths.

Tune's own restore works from a stale snapshot, and repeats or loses trials, so it is never used.
Each start of a sweep makes a new Tuner, and the sweep's stored state says what is left to do.
"""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import ray
from ray import cloudpickle, tune
from ray.tune.search import Searcher

from rlplatform.core.errors import Failure, InputError
from rlplatform.core.stopping import Stop
from rlplatform.runtime import ray_compat
from rlplatform.runtime.cluster import ResourceRequest
from rlplatform.runtime.slots import Slots
from rlplatform.runtime.temporary import quieten_for_now, set_for_now
from rlplatform.runtime.worker_environment import WorkerEnvironment

_TOKEN_BUNDLE = {"memory": 2**20}  # Ray refuses a bundle that asks for nothing.
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner whatever the verbosity.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class JobSource(Protocol):
    stop: Stop

    def next(self) -> tuple[str, Callable[[], Any]] | None:
        """A job's name and the function to call, or None if there is nothing to start now."""

    def record(self, name: str, result: Any) -> None:
        """Take what the job returned, or None if its process died."""

    def tick(self) -> None:
        """Called several times a second."""


def run_on_tune(source: JobSource, slots: Slots, wait_seconds: float) -> None:
    """Run jobs until none is left. Nodes that disappear are given `wait_seconds` to return."""
    with ExitStack() as stack:
        for name, value in _TUNE_ENVIRONMENT.items():
            set_for_now(stack, os.environ, name, value)
        quieten_for_now(stack, logging.CRITICAL, "ray.tune", "ray.air", "ray.train")
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        request = ResourceRequest(slots.bundles, wait_seconds)
        stack.callback(request.withdraw)
        own, actors = slots.group
        bundles = [_TOKEN_BUNDLE | own, actors] if actors else [_TOKEN_BUNDLE | own]
        tuner = tune.Tuner(
            tune.with_resources(JobTrainable, tune.PlacementGroupFactory(bundles)),
            tune_config=tune.TuneConfig(
                search_alg=_JobSearcher(source, slots.concurrency or 1),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="jobs",
                storage_path=stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)),
                verbose=0,
                callbacks=[_Monitor(source, request)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except Exception as error:  # Tune wraps the errors that the source raises.
            cause: BaseException | None = error
            while cause and not isinstance(cause, InputError | Failure):
                cause = cause.__cause__ or cause.__context__
            if cause:
                raise cause from None
            raise


class JobTrainable(tune.Trainable):
    def step(self) -> dict[str, Any]:
        environment, job = ray.get(self.config["job"])
        environment.enter()  # The job can be unpickled only once users' modules can be imported.
        return {"done": True, "returned": cloudpickle.loads(job)()}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _JobSearcher(Searcher):
    """Suggests one Tune trial for each job, with a reference to the job as its whole config."""

    def __init__(self, source: JobSource, concurrency: int) -> None:
        super().__init__()
        self._source, self._concurrency = source, concurrency
        self._environment = WorkerEnvironment.here()
        self._running: dict[str, str] = {}  # jobs' names, by Tune's trial id
        self._idle = False  # The source had no job to give, and no job has ended since.

    def suggest(self, trial_id: str) -> Any:
        if len(self._running) >= self._concurrency or self._idle:
            return None
        if not (found := self._source.next()):
            self._idle = True
            return None if self._running else Searcher.FINISHED
        self._running[trial_id], job = found
        return {"job": ray.put((self._environment, cloudpickle.dumps(job)))}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if name := self._running.pop(trial_id, None):
            self._idle = False
            self._source.record(name, result.get("returned") if result and not error else None)

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for a restore that never happens, so it gets an empty one."""
        return vars(Searcher())


class _Monitor(tune.Callback):
    def __init__(self, source: JobSource, request: ResourceRequest) -> None:
        self._source, self._request, self._any_died = source, request, False

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._source.tick()
        if not self._request.check() and self._source.stop.requested:
            raise Failure("The sweep was stopped while it waited for nodes. Repeat it to go on.")
        if self._any_died and iteration % 10 == 0:
            # Ray Train's controller dies with its trial, and leaves its ranks' resources reserved.
            ray_compat.free_orphaned_placement_groups()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._any_died = True

    def __getstate__(self) -> dict[str, Any]:
        return {}
