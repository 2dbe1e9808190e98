"""Building and checking a Gymnasium environment from the `env` settings."""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlplatform.config.settings import merge
from rlplatform.core.errors import InputError
from rlplatform.core.importing import import_module, import_object
from rlplatform.core.seeding import seeded
from rlplatform.core.spaces import Spaces
from rlplatform.core.watchdog import time_limited
from rlplatform.envs import batched, conventions, envpool, metaworld, simulators
from rlplatform.envs.batch import EnvBatch
from rlplatform.envs.checked import problem_with
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.limits import LimitActions
from rlplatform.envs.lookup import (
    check_arguments,
    creator_of,
    find_spec,
    is_wrapper,
    takes,
    with_tuples,
)
from rlplatform.envs.single import SingleEnv
from rlplatform.envs.spaces import describe_spaces
from rlplatform.envs.unbatched import Unbatched
from rlplatform.envs.vector import VectorBatch
from rlplatform.envs.wrappers import DEFAULT_TIMEOUT, Camera, CheckReturns, Monitor, timeout_of

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvInfo:
    spaces: Spaces
    renders: bool
    rates: tuple[float, ...]  # the steps per second that it declares, the most reliable first
    joints: tuple[str, ...] = ()  # the names of an action's values, if it declares them
    state_joints: tuple[str, ...] = ()


@dataclass(frozen=True)
class EnvFactory:
    """All that a worker needs to build the environment, even one registered only in a notebook."""

    config: EnvConfig
    spec: EnvSpec
    wrappers: tuple[Callable[..., gym.Env[Any, Any]], ...]
    batched: bool = False  # Whether one instance holds many environments.

    @property
    def id(self) -> str:
        return str(self.config.id)

    @property
    def time_limit(self) -> int | None:
        if self.batched:
            limit = batched.arguments(self.spec, self.config, 1, False).get("max_episode_steps")
            if isinstance(limit, int):
                return limit
        return self.config.max_episode_steps or self.spec.max_episode_steps

    @property
    def success_at_end(self) -> bool:
        """Whether only an episode's last step says if it succeeded, and not any step."""
        return metaworld.is_task(self.id) or envpool.is_metaworld(self.id)

    @classmethod
    def resolve(cls, config: EnvConfig) -> "EnvFactory":
        assert config.id
        simulators.load(config.id)
        spec = find_spec(config)
        kwargs, package = spec.kwargs | config.kwargs, "gymnasium.wrappers"
        if as_batch := batched.batched_spec(spec, config):
            spec, package = as_batch, "gymnasium.wrappers.vector"
            batched.refuse_settings(spec, config)
            kwargs = batched.arguments(spec, config, 1, False)
        creator = creator_of(spec)
        inner = inspect.signature(creator).parameters.get("env") if is_wrapper(creator) else None
        if inner and inner.default is inner.empty and "env" not in kwargs:
            raise InputError(
                f"env.id: {config.id} is a wrapper. List it in env.wrappers, and give env.id the "
                "environment that it wraps."
            )
        check_arguments(creator, (), kwargs, "env.kwargs")
        names = (w.id if ":" in w.id else f"{package}:{w.id}" for w in config.wrappers)
        wrappers = tuple(import_object(name, "env.wrappers") for name in names)
        for wrapper, settings in zip(wrappers, config.wrappers, strict=True):
            check_arguments(wrapper, (None,), settings.kwargs, f"env.wrappers ({settings.id})")
        return cls(config, spec, wrappers, as_batch is not None)

    def make(self, *, render: bool = False) -> Monitor:
        """With `render`, ask for pictures unless the settings already choose a render mode."""
        build = self._build_unbatched if self.batched else self._build
        return Monitor(self._in_time(lambda: build(render)), self.config)

    def make_batch(self, size: int, spaces: Spaces, *, render: bool = False) -> EnvBatch:
        """Environments for an agent that sees and does `spaces`. `size` is 1 unless `batched`."""
        if not self.batched:
            assert size == 1
            # An agent looks only when it decides, and a picture can cost more than many steps.
            one = self._in_time(lambda: self._build(render, self.config.action_repeat))
            return SingleEnv(Monitor(one, self.config), self.id, spaces)
        env, limit = self._in_time(lambda: self._build_simulator(size, render))
        return VectorBatch(env, self.config, spaces, limit)

    def _in_time(self, build: Callable[[], T]) -> T:
        seconds = timeout_of(self.config)
        seconds = seconds and max(seconds, DEFAULT_TIMEOUT)  # Starting is slower than stepping.

        def describe(line: str) -> str:
            return (
                f"{self.id} was not built in {seconds:g} s. It was at {line}. If it is only slow, "
                "raise env.timeout."
            )

        return time_limited(build, seconds, describe)

    def _load(self) -> None:
        simulators.load(self.id)
        if ":" in self.id and not isinstance(self.spec.entry_point, type):
            import_module(self.id.partition(":")[0], "env.id")  # for its side effects

    def _build_simulator(self, size: int, render: bool) -> tuple[Any, int | None]:
        """A batched one, and the time limit that is left to us."""
        self._load()
        env = creator_of(self.spec)(**batched.arguments(self.spec, self.config, size, render))
        for index in range(len(self.wrappers)):
            env = self._wrap(env, index)
        with _closed_on_error(env):
            batched.check_size(env, size, self.id)
            return env, batched.added_time_limit(env, self.spec, self.config)

    def _build_unbatched(self, render: bool) -> gym.Env[Any, Any]:
        env, limit = self._build_simulator(1, render)
        with _closed_on_error(env):
            observation, action = batched.single_spaces(env, self.id)
            spaces = describe_spaces(observation, action, self.id, discrete=True)
            batch = VectorBatch(env, self.config, spaces, limit)
            return Unbatched(batch, self.id, observation, action)

    def _build(self, render: bool, draw_every: int = 1) -> gym.Env[Any, Any]:
        self._load()
        camera = self.config.camera
        kwargs = simulators.picture_arguments(self.id, *camera) if camera else {}
        if (render or camera) and self._takes_render_mode():
            kwargs["render_mode"] = "rgb_array"
        spec, creator = self.spec, creator_of(self.spec)
        kwargs = merge(kwargs, with_tuples(creator, self.config.model_dump()["kwargs"]))
        if is_wrapper(creator):  # gym.make would read the class's `metadata`, here a property.
            spec = replace(spec, entry_point=partial(creator))
        try:  # -1 leaves the time limit out, so that it can be added outside `CheckReturns`.
            env = gym.make(spec, max_episode_steps=-1, disable_env_checker=True, **kwargs)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            if not str(getattr(creator, "__module__", "")).startswith("gymnasium."):
                raise  # Users' own code gets its traceback.
            raise InputError(f"env.id: {self.id} lacks a package: {error}") from None
        except TypeError as error:
            if "must inherit from the gymnasium.Env" not in str(error):
                raise
            raise InputError(
                f"env.id: {self.id}: {error} If it is batched, {batched.HOW}"
            ) from None
        if (
            hasattr(env.unwrapped, "single_action_space")
            and getattr(env.unwrapped, "num_envs", 1) > 1
        ):
            env.close()
            raise InputError(f"env.id: {self.id} holds many environments, so {batched.HOW}")
        if hasattr(env.unwrapped, "mujoco_renderer"):
            env = simulators.OwnContext(env)
        if simulators.extra_for(self.id) == "metaworld":
            env = metaworld.Reseeded(env)
        env = CheckReturns(env, f"env.id: {type(env.unwrapped).__name__}")
        if self.time_limit:
            env = gym.wrappers.TimeLimit(env, self.time_limit)
        for index, settings in enumerate(self.config.wrappers):
            env = CheckReturns(self._wrap(env, index), f"env.wrappers: {settings.id}")
        with _closed_on_error(env):
            if camera:
                env = Camera(env, camera, self.config.camera_only, draw_every)
            if self.config.max_action_change or self.config.realtime:
                env = LimitActions(env, self.config)
        return env

    def _wrap(self, env: Any, index: int) -> Any:
        wrapper, settings = self.wrappers[index], self.config.wrappers[index]
        try:
            with _closed_on_error(env):
                return wrapper(env, **with_tuples(wrapper, settings.model_dump()["kwargs"]))
        except Exception as error:
            if not wrapper.__module__.startswith("gymnasium."):
                raise  # Users' own code gets its traceback.
            line = traceback.extract_tb(error.__traceback__)[-1].line
            raise InputError(
                f"env.wrappers: {settings.id} does not fit {self.id}: "
                f"{str(error) or line}. Check its kwargs and env.kwargs; one that renders "
                "needs env.kwargs.render_mode=rgb_array."
            ) from None

    def describe(self, env: gym.Env[Any, Any], discrete: bool = False) -> EnvInfo:
        """Refuse unusable spaces and warn of a doubtful setup, without resetting or stepping."""
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"env.id: {self.id} has no {name}. Set it in its __init__.")
        spaces = describe_spaces(env.observation_space, env.action_space, self.id, discrete)
        if running := _running_statistics(env):
            log.warning(
                f"{running} keeps running statistics, which are not saved with the model and "
                "change the reported return or what a loaded policy sees. Use "
                "model.normalize_states=true and reward_scale=auto instead."
            )
        extra = simulators.extra_for(self.id)
        offered = self._takes_render_mode() and "rgb_array" in env.metadata.get("render_modes", [])
        period = getattr(env.unwrapped, "dt", None)
        rates = [
            env.metadata.get("render_fps") if extra != "dmcontrol" else None,  # Shimmy's is wrong.
            1 / period if isinstance(period, float) and period and extra != "pusht" else None,
        ]
        declared = [
            float(rate) for rate in rates if isinstance(rate, Real) and 0 < float(rate) < 1e6
        ]
        renders = offered or env.render_mode == "rgb_array"
        paces = (self.config.fps,) if self.config.fps else tuple(declared)
        names = (tuple(env.metadata.get(key, ())) for key in ("joints", "state_joints"))
        return EnvInfo(spaces, renders, paces, *names)

    def check(self, discrete: bool = False) -> EnvInfo:
        """Build and describe an instance, and reset it twice to check it. It is never stepped."""
        with seeded(0), closing(self.make()) as env:
            info = self.describe(env, discrete)
            first, again = (self._first_observation(env, info.spaces) for _ in range(2))
        if not (_running_statistics(env) or all(map(np.array_equal, first, again))):
            log.warning(
                f"{self.id} gives different observations from reset(seed=0) twice, so its "
                "runs cannot be repeated or resumed bit for bit. In a simulator, call "
                "super().reset(seed=seed) and draw from self.np_random."
            )
        return info

    def _takes_render_mode(self) -> bool:
        return takes(creator_of(self.spec), "render_mode")

    def _first_observation(self, env: gym.Env[Any, Any], spaces: Spaces) -> list[np.ndarray]:
        with seeded(0):  # as a collector does
            observation, _ = env.reset(seed=0)
        for each in spaces.inputs:
            if problem := problem_with(observation, each):
                raise InputError(
                    f"env.id: on reset(seed=0), {self.id} {problem}. Correct the observation, or "
                    "its observation_space."
                )
        return [np.array(each.pick(observation)) for each in spaces.inputs]


@contextmanager
def _closed_on_error(env: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        if hasattr(env, "close"):
            env.close()
        raise


def _running_statistics(env: gym.Env[Any, Any]) -> str | None:
    simulator = env.unwrapped.batch.env if isinstance(env.unwrapped, Unbatched) else env
    single, vector = gym.wrappers, gym.wrappers.vector
    kinds = single.NormalizeObservation | single.NormalizeReward
    kinds |= vector.NormalizeObservation | vector.NormalizeReward
    found = (type(e).__name__ for e in conventions.layers(simulator) if isinstance(e, kinds))
    return next(found, None)
