"""Building and checking a Gymnasium environment from the `env` settings."""

import inspect
import logging
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from rlplatform.config.settings import merge
from rlplatform.core.errors import InputError, suggest
from rlplatform.core.importing import import_module, import_object
from rlplatform.core.seeding import seeded
from rlplatform.core.spaces import Spaces
from rlplatform.core.watchdog import time_limited
from rlplatform.envs import metaworld, simulators
from rlplatform.envs.batch import EnvBatch
from rlplatform.envs.checked import problem_with
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.single import SingleEnv
from rlplatform.envs.spaces import describe_spaces
from rlplatform.envs.wrappers import DEFAULT_TIMEOUT, Camera, CheckReturns, Monitor, timeout_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvInfo:
    spaces: Spaces
    renders: bool
    rates: tuple[float, ...]  # the steps per second that it declares, the most reliable first


@dataclass(frozen=True)
class EnvFactory:
    """All that a worker needs to build the environment, even one registered only in a notebook."""

    config: EnvConfig
    spec: EnvSpec
    wrappers: tuple[Callable[..., gym.Env[Any, Any]], ...]

    @property
    def id(self) -> str:
        return str(self.config.id)

    @property
    def time_limit(self) -> int | None:
        return self.config.max_episode_steps or self.spec.max_episode_steps

    @property
    def batched(self) -> bool:
        """Whether one instance holds many environments."""
        return False

    @property
    def success_at_end(self) -> bool:
        """Whether only an episode's last step says if it succeeded, and not any step."""
        return metaworld.is_task(self.id)

    @classmethod
    def resolve(cls, config: EnvConfig) -> "EnvFactory":
        assert config.id
        simulators.load(config.id)
        spec = _find_spec(config.id)
        creator, kwargs = _creator(spec), spec.kwargs | config.kwargs
        inner = inspect.signature(creator).parameters.get("env") if _is_wrapper(creator) else None
        if inner and inner.default is inner.empty and "env" not in kwargs:
            raise InputError(
                f"env.id: {config.id} is a wrapper. List it in env.wrappers, and give env.id the "
                "environment that it wraps."
            )
        _check_arguments(creator, (), kwargs, "env.kwargs")
        names = (w.id if ":" in w.id else f"gymnasium.wrappers:{w.id}" for w in config.wrappers)
        wrappers = tuple(import_object(name, "env.wrappers") for name in names)
        for wrapper, settings in zip(wrappers, config.wrappers, strict=True):
            _check_arguments(wrapper, (None,), settings.kwargs, f"env.wrappers ({settings.id})")
        return cls(config, spec, wrappers)

    def make(self, *, render: bool = False) -> Monitor:
        """With `render`, ask for pictures unless the settings already choose a render mode."""
        seconds = timeout_of(self.config)
        seconds = seconds and max(seconds, DEFAULT_TIMEOUT)  # Starting is slower than stepping.

        def describe(line: str) -> str:
            return (
                f"{self.id} was not built in {seconds:g} s. It was at {line}. If it is only slow, "
                "raise env.timeout."
            )

        return Monitor(time_limited(lambda: self._build(render), seconds, describe), self.config)

    def make_batch(self, size: int, spaces: Spaces, *, render: bool = False) -> EnvBatch:
        """Environments for an agent that sees and does `spaces`. `size` is 1 unless `batched`."""
        assert size == 1
        return SingleEnv(self.make(render=render), self.id, spaces)

    def _build(self, render: bool) -> gym.Env[Any, Any]:
        simulators.load(self.id)
        if ":" in self.id and not isinstance(self.spec.entry_point, type):
            import_module(self.id.partition(":")[0], "env.id")  # for its side effects
        camera = self.config.camera
        kwargs = simulators.picture_arguments(self.id, *camera) if camera else {}
        if (render or camera) and self._takes_render_mode():
            kwargs["render_mode"] = "rgb_array"
        spec, creator = self.spec, _creator(self.spec)
        kwargs = merge(kwargs, _with_tuples(creator, self.config.model_dump()["kwargs"]))
        if _is_wrapper(creator):  # gym.make would read the class's `metadata`, here a property.
            spec = replace(spec, entry_point=partial(creator))
        try:  # -1 leaves the time limit out, so that it can be added outside `CheckReturns`.
            env = gym.make(spec, max_episode_steps=-1, disable_env_checker=True, **kwargs)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            if not str(getattr(creator, "__module__", "")).startswith("gymnasium."):
                raise  # Users' own code gets its traceback.
            raise InputError(f"env.id: {self.id} lacks a package: {error}") from None
        if hasattr(env.unwrapped, "mujoco_renderer"):
            env = simulators.OwnContext(env)
        if simulators.extra_for(self.id) == "metaworld":
            env = metaworld.Reseeded(env)
        env = CheckReturns(env, f"env.id: {type(env.unwrapped).__name__}")
        if self.time_limit:
            env = gym.wrappers.TimeLimit(env, self.time_limit)
        for wrapper, settings in zip(self.wrappers, self.config.wrappers, strict=True):
            try:
                env = wrapper(env, **_with_tuples(wrapper, settings.model_dump()["kwargs"]))
            except Exception as error:
                env.close()
                if not wrapper.__module__.startswith("gymnasium."):
                    raise  # Users' own code gets its traceback.
                line = traceback.extract_tb(error.__traceback__)[-1].line
                raise InputError(
                    f"env.wrappers: {settings.id} does not fit {self.id}: "
                    f"{str(error) or line}. Check its kwargs and env.kwargs; one that renders "
                    "needs env.kwargs.render_mode=rgb_array."
                ) from None
            env = CheckReturns(env, f"env.wrappers: {settings.id}")
        try:
            return Camera(env, camera, self.config.camera_only) if camera else env
        except InputError:
            env.close()
            raise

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
        return EnvInfo(spaces, renders, (self.config.fps,) if self.config.fps else tuple(declared))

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
        parameters = inspect.signature(_creator(self.spec)).parameters.values()
        return any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)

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


def _find_spec(env_id: str) -> EnvSpec:
    if simulators.extra_for(env_id) == "metaworld":
        return metaworld.find_spec(env_id)
    module_name, _, name = env_id.rpartition(":")
    name = "gym_pusht/PushT-v0" if name == "PushT-v0" and name not in gym.registry else name
    module = import_module(module_name, "env.id") if module_name else None
    if callable(getattr(module, name, None)):  # It outranks a registered id of the same name.
        return EnvSpec(name, entry_point=getattr(module, name))
    try:
        namespace, bare, version = parse_env_id(name)
    except gym.error.Error:
        namespace, bare, version = None, name, None
    newest = get_env_id(namespace, bare, find_highest_version(namespace, bare))
    spec = gym.registry.get(name) or (gym.registry.get(newest) if version is None else None)
    if spec is None:
        raise InputError(
            f"env.id: there is no environment {env_id!r}."
            f"{suggest(name, [*gym.registry, *(dir(module) if module else [])])} "
            "For one of your own or from another package, write module:Name-v0 or module:Class."
        )
    if "__main__:" in str(spec.entry_point):  # A worker cannot import it, so send the class itself.
        return replace(spec, entry_point=_creator(spec))
    return spec


def _creator(spec: EnvSpec) -> Callable[..., Any]:
    if callable(spec.entry_point):
        return spec.entry_point
    try:
        return import_object(str(spec.entry_point), "env.id")
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise InputError(f"env.id: {spec.id} needs a package that is missing: {error}") from None


def _running_statistics(env: gym.Env[Any, Any]) -> str | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
            return type(env).__name__
        env = env.env
    return None


def _with_tuples(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Configs have only lists. Make tuples of those whose annotation or default asks for one."""
    converted = dict(kwargs)
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = str(parameter.annotation).lower()
        wanted = "tuple" in annotation and "list" not in annotation
        if isinstance(kwargs.get(name), list) and (wanted or isinstance(parameter.default, tuple)):
            converted[name] = tuple(kwargs[name])
    return converted


def _is_wrapper(creator: Callable[..., Any]) -> bool:
    return isinstance(creator, type) and issubclass(creator, gym.Wrapper)


def _check_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], key: str
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        known = list(signature.parameters)[len(args) :]
        hint = "".join(suggest(name, known) for name in kwargs if name not in known)
        raise InputError(
            f"{key}: {error}.{hint} It takes: {', '.join(known) or 'no arguments'}."
        ) from None
