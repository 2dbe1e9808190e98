"""Pairing the inputs that a model wants with those that a dataset or an environment offers."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rlplatform.data.spaces import Input, Spaces
from rlplatform.errors import InputError

log = logging.getLogger(__name__)
_WHOLE = {"observation": "state", "observations": "state"}  # names for an unnamed observation


def match(
    wanted: Sequence[Input], offered: Sequence[Input], by_name_only: Collection[str] = ()
) -> dict[str, Input]:
    """By name, then by size, then by being the last of their kind. It never guesses among two."""

    def likeness(ours: Input, theirs: Input) -> int:
        if (ours.kind == "image") != (theirs.kind == "image"):
            return 0
        if shared := _shared_ending(ours, theirs):
            return 2 + shared
        return 0 if theirs.name in by_name_only else 1 + (_size(ours) == _size(theirs))

    scores = np.array([[likeness(a, b) for b in offered] for a in wanted], int)
    scores = scores.reshape(len(wanted), len(offered))
    pairs = {}
    for level in sorted(set(scores.ravel().tolist()) - {0}, reverse=True):
        for i, j in np.argwhere(scores == level):
            if (scores[i] >= level).sum() == 1 == (scores[:, j] >= level).sum():
                pairs[wanted[i].name] = offered[j]
                scores[i], scores[:, j] = 0, 0
    return pairs


def fits(wanted: Input, offered: Input) -> bool:
    """Pictures of two resolutions fit if both are resized whole to one size."""
    if "image" not in (wanted.kind, offered.kind) or wanted.kind != offered.kind:
        return _size(wanted) == _size(offered)
    (c, h, w), (channels, height, width) = wanted.picture_shape, offered.picture_shape
    rescaled = wanted.size and not wanted.crop and math.isclose(h / w, height / width, rel_tol=0.02)
    return c == channels and bool(rescaled or (h, w) == (height, width))


def adopt(stored: Spaces, env: Spaces, env_id: str, full_range: bool = False) -> Spaces:
    """How a stored model sees and acts in an environment, with its own crops and sizes.

    It keeps its range of actions, unless `full_range` says that it stands for the environment's.
    """
    pairs = match(stored.inputs, env.inputs)
    fitting = stored.action_size == env.action_size and all(
        each.name in pairs and fits(each, pairs[each.name]) and each.kind == pairs[each.name].kind
        for each in stored.inputs
    )
    if fitting and not full_range:
        low, high = np.array([env.action_low, env.action_high])
        ours = np.array([stored.action_low, stored.action_high])
        fitting = bool((np.abs(ours - ours.clip(low, high)) <= 1e-3 * (high - low)).all())
    if not fitting:
        raise InputError(
            f"The stored model was trained on {stored}. But {env_id} has {env}. Use the "
            "environment and `env` settings that it was trained with, or wrap this one to match."
        )
    inputs = tuple(replace(pairs[e.name], crop=e.crop, size=e.size) for e in stored.inputs)
    if unused := {each.name for each in env.inputs} - {each.name for each in inputs}:
        log.info("The stored model does not see %s.", ", ".join(sorted(unused)))
    if full_range or np.allclose(ours, [low, high], rtol=1e-6, atol=0):
        return replace(env, inputs=inputs)
    log.warning("The model keeps the range of actions that it was trained with: %s.", stored)
    bounds = [tuple(each) for each in ours.clip(low, high).tolist()]
    return replace(env, inputs=inputs, action_low=bounds[0], action_high=bounds[1])


def _size(each: Input) -> tuple[int, ...]:
    return each.picture_shape if each.kind == "image" else (math.prod(each.shape),)


def _shared_ending(one: Input, other: Input) -> int:
    """How many parts their names end in alike. Equal names beat any ending."""
    if one.name == other.name:
        return 1000
    parts = (re.split("[./]", _WHOLE.get(each.name, each.name))[::-1] for each in (one, other))
    alike = [a == b for a, b in zip(*parts, strict=False)]
    return [*alike, False].index(False)
