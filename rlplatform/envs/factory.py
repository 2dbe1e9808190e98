"""From `env` settings to Gymnasium environments."""

import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from rlplatform.data.spaces import Spaces
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.spaces import describe_spaces
from rlplatform.errors import InputError, brief, suggest
from rlplatform.importing import import_module, import_object
from rlplatform.seeding import seeded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvFactory:
    """All that a worker needs to build the environment, even one registered only in a notebook."""

    config: EnvConfig
    spec: EnvSpec
    wrappers: tuple[Callable[..., gym.Env[Any, Any]], ...]

    @classmethod
    def resolve(cls, config: EnvConfig) -> "EnvFactory":
        spec = _find_spec(config.id)
        _check_arguments(_creator(spec), (), spec.kwargs | config.kwargs, "env.kwargs")
        wrappers = tuple(_find_wrapper(wrapper.id) for wrapper in config.wrappers)
        for wrapper, settings in zip(wrappers, config.wrappers, strict=True):
            _check_arguments(wrapper, (None,), settings.kwargs, f"env.wrappers ({settings.id})")
        return cls(config, spec, wrappers)

    def make(self, *, render: bool = False) -> gym.Env[Any, Any]:
        """With `render`, ask for pictures unless the settings already choose a render mode."""
        _quieten_pygame()
        if ":" in self.config.id and not isinstance(self.spec.entry_point, type):
            import_module(self.config.id.partition(":")[0], "env.id")  # for its side effects
        kwargs: dict[str, Any] = (
            {"render_mode": "rgb_array"} if render and self._takes_mode() else {}
        )
        kwargs |= _with_tuples(_creator(self.spec), self.config.model_dump()["kwargs"])
        limit = self.config.max_episode_steps or self.spec.max_episode_steps
        try:  # -1 leaves the time limit out, so that it can go outside the check.
            env = gym.make(self.spec, max_episode_steps=-1, disable_env_checker=True, **kwargs)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            if not _creator(self.spec).__module__.startswith("gymnasium."):
                raise  # Users' own code gets its traceback.
            raise InputError(f"env.id: {self.config.id} lacks a package: {error}") from None
        env = _CheckedStep(env)
        if limit:
            env = gym.wrappers.TimeLimit(env, limit)
        for wrapper, settings in zip(self.wrappers, self.config.wrappers, strict=True):
            try:
                env = wrapper(env, **_with_tuples(wrapper, settings.model_dump()["kwargs"]))
            except Exception as error:
                env.close()
                if not wrapper.__module__.startswith("gymnasium."):
                    raise  # Users' own code gets its traceback.
                line = traceback.extract_tb(error.__traceback__)[-1].line
                raise InputError(
                    f"env.wrappers: {settings.id} does not fit {self.config.id}: "
                    f"{str(error) or line}. Check its kwargs and env.kwargs; one that renders "
                    "needs env.kwargs.render_mode=rgb_array."
                ) from None
        return env

    def examine(self) -> tuple[Spaces, bool]:
        """Build one environment, to learn its spaces and whether it can draw pictures."""
        with seeded(0), closing(self.make()) as env:
            spaces = describe_spaces(env.observation_space, env.action_space, self.config.id)
            offered = self._takes_mode() and "rgb_array" in env.metadata.get("render_modes", [])
            return spaces, offered or env.render_mode == "rgb_array"

    def check(self) -> Spaces:
        """Refuse a broken environment, and warn of a doubtful one. It is reset, never stepped."""
        with seeded(0), closing(self.make()) as env:
            spaces = describe_spaces(env.observation_space, env.action_space, self.config.id)
            first, again = (self._first_observation(env, spaces) for _ in range(2))
            running = _running_statistics(env)
        if running:
            log.warning(
                f"{running} keeps running statistics, which are not saved with the model and "
                "change the reported return or what a loaded policy sees. Use "
                "model.normalize_states=true and reward_scale=auto instead."
            )
        elif not all(map(np.array_equal, first, again)):
            log.warning(
                f"{self.config.id} gives different observations from reset(seed=0) twice, so its "
                "runs cannot be repeated or resumed bit for bit. In a simulator, call "
                "super().reset(seed=seed) and draw from self.np_random."
            )
        if not (self.config.max_episode_steps or self.spec.max_episode_steps):
            log.warning(
                f"{self.config.id} declares no time limit, and learning happens between episodes. "
                "Unless it always ends them itself, set env.max_episode_steps."
            )
        return spaces

    def _takes_mode(self) -> bool:
        parameters = inspect.signature(_creator(self.spec)).parameters.values()
        return any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)

    def _first_observation(self, env: gym.Env[Any, Any], spaces: Spaces) -> list[np.ndarray]:
        with seeded(0):  # as a collector does
            answer = env.reset(seed=0)
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
            raise InputError(f"env.id: reset of {self.config.id} must return (observation, info).")
        arrays = [np.array(each.pick(answer[0])) for each in spaces.inputs]
        for each, array in zip(spaces.inputs, arrays, strict=True):
            if array.shape != each.shape:
                raise InputError(
                    f"env.id: {self.config.id} declares {each.name} with shape {each.shape}, but "
                    f"reset gave {array.shape}. Correct its observation_space."
                )
        return arrays


class _CheckedStep(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        answer = self.env.step(action)
        if not (isinstance(answer, tuple | list) and len(answer) == 5):
            found = f"{len(answer)} values" if isinstance(answer, tuple | list) else brief(answer)
        elif not isinstance(answer[4], Mapping):
            found = f"the info {brief(answer[4])}"
        else:
            return answer
        raise InputError(
            f"env.id: step of {type(self.unwrapped).__name__} returned {found}. It must return "
            "(observation, reward, terminated, truncated, info), where info is a dict."
        )


def _quieten_pygame() -> None:
    """With no desktop, it prints an error for each sound and display system that it tries."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


def _find_spec(env_id: str) -> EnvSpec:
    module_name, _, name = env_id.rpartition(":")
    module = import_module(module_name, "env.id") if module_name else None
    if callable(getattr(module, name, None)):  # It comes before a registered id of that name.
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
    # A worker's `__main__` is not the user's, so the class itself has to travel.
    return (
        replace(spec, entry_point=_creator(spec)) if "__main__:" in str(spec.entry_point) else spec
    )


def _creator(spec: EnvSpec) -> Callable[..., Any]:
    if callable(spec.entry_point):
        return spec.entry_point
    try:
        return import_object(str(spec.entry_point), "env.id")
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise InputError(f"env.id: {spec.id} needs a package that is missing: {error}") from None


def _find_wrapper(name: str) -> Callable[..., gym.Env[Any, Any]]:
    return import_object(name if ":" in name else f"gymnasium.wrappers:{name}", "env.wrappers")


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
