"""The searcher, trainable and callback that join a sweep's driver to Tune."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray import cloudpickle, tune
from ray.tune.search import Searcher

from rlplatform.core.errors import Failure, InputError
from rlplatform.runtime import ray_compat
from rlplatform.runtime.cluster import ResourceRequest
from rlplatform.runtime.worker_environment import WorkerEnvironment

if TYPE_CHECKING:
    from rlplatform.runtime.slots import Slots
    from rlplatform.runtime.tune import Driver

_A_TOKEN = {"memory": 2**20}  # Ray refuses a bundle that asks for nothing.


class SegmentTrainable(tune.Trainable):
    def step(self) -> dict[str, Any]:
        """The leg is opened only once users' modules can be imported."""
        packed, surroundings = cloudpickle.loads(bytes.fromhex(self.config["leg"]))
        surroundings.enter()
        work, argument = cloudpickle.loads(packed)
        return {"done": True, "outcome": cloudpickle.dumps(work(argument)).hex()}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _Asking(Searcher):
    def __init__(self, driver: "Driver", pack: Callable[[Any], bytes], most: int) -> None:
        super().__init__()
        self._driver, self._pack, self._most = driver, pack, most
        self._names: dict[str, str] = {}  # of the legs under way, by Tune's id
        self._idle = False  # The driver had no next, and no leg has ended since.

    def suggest(self, trial_id: str) -> Any:
        if len(self._names) >= self._most or self._idle:
            return None
        if not (found := self._driver.next()):
            self._idle = True
            return None if self._names else Searcher.FINISHED
        self._names[trial_id] = found[0]
        return {"leg": self._pack(found[1]).hex()}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if name := self._names.pop(trial_id, None):
            self._idle, packed = False, None if error else (result or {}).get("outcome")
            self._driver.record(name, cloudpickle.loads(bytes.fromhex(packed)) if packed else None)

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its settings, for a restore that is never made."""
        return vars(Searcher())


class _Watching(tune.Callback):
    def __init__(self, driver: "Driver", room: ResourceRequest) -> None:
        self._driver, self._room, self._deaths = driver, room, 0

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._driver.tick()
        if not self._room.check() and self._driver.stop.requested:
            raise Failure("The sweep was stopped while it waited for nodes. Repeat it to go on.")
        if self._deaths and iteration % 10 == 0:
            # Ray Train's controller dies with its trial, and leaves its ranks' resources reserved.
            ray_compat.free_orphaned_placement_groups()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._deaths += 1

    def __getstate__(self) -> dict[str, Any]:
        return {}


def fit(
    driver: "Driver",
    work: Callable[[Any], Any],
    slots: "Slots",
    scratch: str,
    room: ResourceRequest,
) -> None:
    surroundings = WorkerEnvironment.here()

    def pack(argument: Any) -> bytes:
        return cloudpickle.dumps((cloudpickle.dumps((work, argument)), surroundings))

    own, actors = slots.group
    bundles = [_A_TOKEN | own, *[actors] * bool(actors)]
    tuner = tune.Tuner(
        tune.with_resources(SegmentTrainable, tune.PlacementGroupFactory(bundles)),
        tune_config=tune.TuneConfig(
            search_alg=_Asking(driver, pack, slots.concurrency or 1),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="legs",
            storage_path=scratch,
            verbose=0,
            callbacks=[_Watching(driver, room)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except Exception as error:  # Tune wraps what the driver raises.
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError | Failure):
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise cause from None
        raise
