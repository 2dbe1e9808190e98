"""What batched simulators each do in their own way: spaces, resets and pictures.

It covers Gymnasium's `VectorEnv`, ManiSkill with and without its vector wrapper, Isaac Lab and
mjlab. They share no base class, so each is known by its attributes.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlplatform.core.errors import InputError, brief


def layers(env: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and then the simulator."""
    yield env
    while (inner := getattr(env, "env", None)) is not None and hasattr(inner, "step"):
        yield (env := inner)
    if (base := getattr(env, "unwrapped", env)) is not env:
        yield base


def attribute(env: Any, name: str) -> Any:
    """From the outermost layer that has it, or None."""
    values = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in values if value is not None), None)


def single_space(env: Any, name: str, env_id: str) -> gym.Space[Any]:
    """One environment's `observation_space` or `action_space`."""
    if (space := attribute(env, f"single_{name}")) is None:
        raise InputError(
            f"env.id: {env_id} is batched, and has no single_{name}. Set it to the {name} of one "
            "environment. If it is an ordinary one that takes num_envs, set env.kwargs.num_envs=1."
        )
    return _gymnasium_space(space)


def _gymnasium_space(space: Any) -> Any:
    """mjlab has classes of its own for `Dict` and `Box`."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: _gymnasium_space(each) for key, each in space.spaces.items()})
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)


def declared_mode(env: Any, env_id: str) -> AutoresetMode | None:
    """How it starts the next episode, or None if nothing says."""
    # These are ManiSkill's vector wrapper and mjlab.
    for switch in (
        attribute(env, "auto_reset"),
        getattr(attribute(env, "cfg"), "auto_reset", None),
    ):
        if isinstance(switch, bool):
            return AutoresetMode.SAME_STEP if switch else AutoresetMode.DISABLED
    metadata = attribute(env, "metadata") or {}
    if metadata is gym.Env.metadata:  # Any SyncVectorEnv may have written to this shared dict.
        metadata = {}
    if mode := attribute(env, "autoreset_mode") or metadata.get("autoreset_mode"):
        try:
            return AutoresetMode(mode)
        except ValueError:
            raise InputError(
                f"env.id: {env_id} has the autoreset_mode {brief(mode)}. Give it a member of "
                "gymnasium.vector.AutoresetMode."
            ) from None
    if isinstance(env, VectorEnv):
        return None
    if attribute(env, "is_vector_env"):  # Isaac Lab
        return AutoresetMode.SAME_STEP
    if attribute(env, "elapsed_steps") is not None:  # ManiSkill with no wrapper
        return AutoresetMode.DISABLED
    return None


def autoreset_mode(env: Any, env_id: str) -> AutoresetMode:
    usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
    return declared_mode(env, env_id) or usual


def can_reset_some(env: Any, env_id: str) -> bool:
    """Any other simulator might ignore the mask, and reset every environment."""
    if isinstance(attribute(env, "unwrapped"), SyncVectorEnv | AsyncVectorEnv):
        return True
    return autoreset_mode(env, env_id) == AutoresetMode.DISABLED


def reset_some(env: Any, mask: np.ndarray, device: torch.device | None) -> Any:
    """Reset the environments in `mask`. `device` is None for a simulator of arrays."""
    options: dict[str, Any] = {"reset_mask": mask.copy()}
    if device:
        indices = torch.as_tensor(np.flatnonzero(mask), device=device)
        if "env_ids" in inspect.signature(env.reset).parameters:  # mjlab
            return env.reset(env_ids=indices)
        options["env_idx"] = indices  # ManiSkill
    return env.reset(options=options)


def first_picture(env: Any) -> np.ndarray:
    """`render` may give a picture for each environment, or just one."""
    pictures = env.render()
    if isinstance(pictures, list | tuple) or getattr(pictures, "ndim", 0) == 4:
        pictures = pictures[0]
    return to_numpy(pictures)


def to_numpy(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
