"""Reading Gymnasium's spaces, and refusing those that the agents cannot use."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import (
    USUAL_RANGES,
    Input,
    Spaces,
    declared_range,
    image_axes,
    looks_like_a_picture,
)

log = logging.getLogger(__name__)
_MAX_CATEGORIES = 10_000


def describe_spaces(
    observation: Space[Any], action: Space[Any], env_id: str, discrete: bool = False
) -> Spaces:
    """`discrete` says whether the agent takes a `Discrete` action too."""
    if discrete and isinstance(action, spaces.Discrete):
        first, last = int(action.start), int(action.start) + int(action.n) - 1
        return Spaces(_all_inputs(observation, env_id), (), "int64", (first,), (last,))
    if not isinstance(action, spaces.Box) or action.dtype is None or action.dtype.kind != "f":
        kind = "grouped" if isinstance(action, spaces.Dict | spaces.Tuple) else "discrete"
        other = "Use the preset ppo" if isinstance(action, spaces.Discrete) else "Choose another"
        wanted = "one continuous Box or one Discrete" if discrete else "one continuous Box"
        raise InputError(
            f"env.id: {env_id} has {kind} actions, {action}, and this agent needs {wanted}. "
            f"{other}, or convert the actions with one of env.wrappers."
        )
    if not action.is_bounded() or np.abs([action.low, action.high]).max() > 1e30:
        raise InputError(
            f"env.id: {env_id} has unbounded actions, {action}. Give its action_space finite "
            "bounds, in the environment or with one of env.wrappers."
        )
    inputs = _all_inputs(observation, env_id)
    low, high = (tuple(bound.ravel().tolist()) for bound in (action.low, action.high))
    boxes = {each.name: space_of(each, observation) for each in inputs if each.kind == "state"}
    limits = {
        name: np.array([box.low.ravel(), box.high.ravel()], float)
        for name, box in boxes.items()
        if isinstance(box, spaces.Box)
    }
    shape = tuple(map(int, action.shape))
    return Spaces(inputs, shape, action.dtype.name, low, high, limits=limits)


def space_of(each: Input, observation: Any) -> Any:
    for key in each.path:
        observation = observation[key]
    return observation


def _all_inputs(observation: Space[Any], env_id: str) -> tuple[Input, ...]:
    if not (inputs := tuple(inputs_in(observation, (), env_id))):
        raise InputError(f"env.id: {env_id} has an empty observation. Give it something to see.")
    for each in inputs:
        if doubt := _doubt_about(each, space_of(each, observation)):
            log.warning(f"In {env_id}, {each.name} is {each.dtype} {list(each.shape)}. {doubt}")
    return inputs


def _doubt_about(each: Input, space: Space[Any]) -> str | None:
    if not isinstance(space, spaces.Box):
        return None
    if each.kind == "state" and looks_like_a_picture(each.shape, each.dtype):
        return (
            f"It is flattened into a state of {math.prod(each.shape)} numbers. If it is a picture, "
            "give it the shape [height, width, channels], as the wrapper ReshapeObservation does."
        )
    if each.kind != "image" or each.dtype == "uint8":
        return None
    even = (space.low == each.low).all() and (space.high == each.high).all()
    if not even or (each.low, each.high) not in USUAL_RANGES:
        return (
            f"It is read as a picture, with 256 levels from {each.low:g} to {each.high:g} in all "
            f"channels, so differences below {(each.high - each.low) / 255:.3g} are lost. If that "
            "is too coarse, declare tighter bounds. If it is not a picture, flatten it."
        )
    return None


def inputs_in(space: Space[Any], path: tuple[str | int, ...], env_id: str) -> Iterator[Input]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        named: dict[Any, Space[Any]]
        named = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
        for key in sorted(named):
            yield from inputs_in(named[key], (*path, key), env_id)
        return
    shape, dtype = tuple(map(int, space.shape or ())), str(space.dtype)
    if isinstance(space, spaces.Discrete) and int(space.n) <= _MAX_CATEGORIES:
        first = int(space.start)
        yield Input(path, "category", (), dtype, low=first, high=first + int(space.n) - 1)
    elif isinstance(space, spaces.Box) and (axes := image_axes(shape, dtype)):
        if not (ends := declared_range(dtype, float(space.low.min()), float(space.high.max()))):
            raise InputError(
                f"env.id: the image {Input(path, 'image', shape, dtype).name} of {env_id} is "
                f"{dtype} with no finite bounds. Declare its range, such as 0 to 1, in its Box."
            )
        yield Input(path, "image", shape, dtype, axes, *ends)
    elif isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        if 0 not in shape:
            yield Input(path, "state", shape, dtype)
    else:
        raise InputError(
            f"env.id: the observation of {env_id} holds {space}, which is neither numbers nor an "
            "image. Leave it out with a wrapper such as FilterObservation, in env.wrappers."
        )
