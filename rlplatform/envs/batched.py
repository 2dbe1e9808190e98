"""Telling which environments are batched, and what the `env` settings mean for them."""

import inspect
import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rlplatform.core.errors import InputError, brief
from rlplatform.core.seeding import seeded
from rlplatform.envs import conventions, simulators
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.lookup import as_vector, creator_of, takes, with_tuples

log = logging.getLogger(__name__)
MODE = "vectorization_mode"  # the key of env.kwargs, named as in `gymnasium.make_vec`
HOW = (
    "name a class or a function that has a parameter `num_envs`, and leave that out of "
    "env.kwargs. `envs_per_worker` is its size."
)


def batched_spec(spec: EnvSpec, config: EnvConfig) -> EnvSpec | None:
    """The spec whose `entry_point` builds a batch, or None for an ordinary environment."""
    mode = config.kwargs.get(MODE)
    if mode is not None and not (mode == "vector_entry_point" and spec.vector_entry_point):
        raise InputError(
            f"env.kwargs.{MODE} is {brief(mode)}. It can only be vector_entry_point, for an id "
            "that is registered with one. Leave it out: `envs_per_worker` plays several ordinary "
            "environments side by side."
        )
    if mode or not spec.entry_point:
        return as_vector(spec)
    creator = creator_of(spec)
    is_vector = isinstance(creator, type) and issubclass(creator, VectorEnv)
    if is_vector or getattr(creator, "is_vector_env", None) is True:
        return spec
    if "num_envs" in config.kwargs or simulators.extra_for(str(config.id)) == "metaworld":
        return None  # Meta-World's MT1 takes `num_envs`, and ignores it.
    if str(getattr(getattr(creator, "func", None), "__module__", "")).startswith("mani_skill."):
        # Its ids take any keyword, and its CPUGymWrapper makes an ordinary environment of one.
        return None if any(w.id.endswith("CPUGymWrapper") for w in config.wrappers) else spec
    return spec if _asks_for_a_size(creator) and not _is_ordinary(spec, config) else None


def _is_ordinary(spec: EnvSpec, config: EnvConfig) -> bool:
    """An ordinary environment may have an optional `num_envs` too. Only an instance can tell."""
    creator = creator_of(spec)
    kwargs = spec.kwargs | with_tuples(creator, config.model_dump()["kwargs"])
    try:
        inspect.signature(creator).bind(**kwargs)
    except TypeError:
        return False
    if config.exclusive:  # A robot is built only once.
        return True
    with seeded(0), closing(creator(**kwargs)) as env:
        space = conventions.attribute(env, "single_action_space")
        return isinstance(env, gym.Env) and space is None


def _asks_for_a_size(creator: Callable[..., Any]) -> bool:
    bases = creator.__mro__ if isinstance(creator, type) and takes(creator, "num_envs") else ()
    inherited = (vars(base).get("__init__") for base in bases)
    functions: list[Any] = [creator, *(each for each in inherited if inspect.isfunction(each))]
    return any("num_envs" in inspect.signature(each).parameters for each in functions)


def refuse_settings(spec: EnvSpec, config: EnvConfig) -> None:
    creator, name = creator_of(spec), config.id
    if "num_envs" in config.kwargs:
        raise InputError(f"env.kwargs.num_envs: leave it out. `envs_per_worker` is {name}'s size.")
    for key in ("realtime", "record", "exclusive", "max_action_change"):
        if getattr(config, key):
            raise InputError(f"env.{key} is for one robot, and {name} is batched. Leave it out.")
    if config.camera:
        raise InputError(
            f"env.camera draws one environment, and {name} is batched. Leave it out, and ask the "
            "simulator for pictures in env.kwargs, as with EnvPool's from_pixels=true or "
            "ManiSkill's obs_mode=rgb."
        )
    cfg = inspect.signature(creator).parameters.get("cfg")  # as in Isaac Lab and mjlab
    needs_cfg = cfg and cfg.default is cfg.empty and "cfg" not in spec.kwargs | config.kwargs
    if needs_cfg or not takes(creator, "num_envs"):
        raise InputError(f"env.id: {name} cannot be told its size. As it is batched, {HOW}")


def arguments(spec: EnvSpec, config: EnvConfig, size: int, render: bool) -> dict[str, Any]:
    """The keyword arguments that build the simulator."""
    creator = creator_of(spec)
    kwargs = dict(spec.kwargs)
    if render and takes(creator, "render_mode"):
        kwargs["render_mode"] = "rgb_array"
    if spec.max_episode_steps and takes_time_limit(spec):
        kwargs.setdefault("max_episode_steps", spec.max_episode_steps)
    kwargs |= with_tuples(creator, config.model_dump()["kwargs"]) | {"num_envs": size}
    if config.max_episode_steps and takes_time_limit(spec):
        kwargs["max_episode_steps"] = config.max_episode_steps
    kwargs.pop(MODE, None)
    return kwargs


def takes_time_limit(spec: EnvSpec) -> bool:
    """Gymnasium gives the limit to every vector entry point. Anything else has to ask by name."""
    creator = creator_of(spec)
    if spec.entry_point == spec.vector_entry_point:
        return takes(creator, "max_episode_steps")
    return "max_episode_steps" in inspect.signature(creator).parameters


def check_size(env: Any, size: int, env_id: str) -> None:
    if (found := conventions.attribute(env, "num_envs")) != size:
        raise InputError(
            f"env.id: {env_id} was built with num_envs={size}, and its attribute num_envs is "
            f"{brief(found)}. It has to hold as many environments as it is asked for."
        )


def added_time_limit(env: Any, spec: EnvSpec, config: EnvConfig) -> int | None:
    """The time limit that has to be applied from outside, by resetting some environments."""
    if takes_time_limit(spec):
        return None
    if conventions.can_reset_some(env, str(config.id)):
        return config.max_episode_steps or spec.max_episode_steps
    if config.max_episode_steps not in (None, conventions.attribute(env, "max_episode_length")):
        raise InputError(
            f"env.max_episode_steps: {config.id} resets its environments itself, so only it can "
            "end their episodes. Give it a parameter `max_episode_steps`, or set the key to null. "
            "With env.tasks, set it only in the entries that need it."
        )
    return None


def single_spaces(env: Any, env_id: str) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """One environment's observation and action spaces, with a warning for what is assumed."""
    observation = conventions.single_space(env, "observation_space", env_id)
    action = conventions.single_space(env, "action_space", env_id)
    if isinstance(action, gym.spaces.Box) and np.isinf([action.low, action.high]).all():
        action = gym.spaces.Box(-1, 1, action.shape, action.low.dtype.type)
        log.warning(
            f"{env_id} has unbounded actions, so they are kept from -1 to 1. For another range, "
            "give its single_action_space finite bounds."
        )
    if not conventions.declared_mode(env, env_id):
        log.warning(
            f"{env_id} does not say how it resets, so its mode is taken to be "
            f'{conventions.autoreset_mode(env, env_id)}. Set its metadata["autoreset_mode"], '
            "because the wrong mode gives false transitions."
        )
    return observation, action
