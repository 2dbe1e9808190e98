"""Pairing the inputs that a model wants with those that a dataset or an environment offers."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import USUAL_RANGES, Input, Spaces, image_axes, rounded

log = logging.getLogger(__name__)
_DEFAULT_NAMES = {"observations", "observation.state", "state"}  # names for an unnamed observation


def match(
    wanted: Sequence[Input], offered: Sequence[Input], by_name_only: Collection[str] = ()
) -> dict[str, Input]:
    """Pair inputs by name, then by size, then by elimination. A tie is left unpaired."""
    cameras = [each for each in offered if each.kind == "image"]

    def only_camera_for(ours: Input) -> list[Input]:
        """Only names tell cameras apart, unless one alone has the right channels."""
        alike = [each for each in cameras if each.picture_shape[0] == ours.picture_shape[0]]
        return found if len(found := alike or cameras) == 1 else []

    def similarity(ours: Input, theirs: Input) -> int:
        if (ours.kind == "image") != (theirs.kind == "image"):
            return 0
        if shared := _shared_ending(ours, theirs):
            return 2 + shared
        unclear = ours.kind == "image" and theirs not in only_camera_for(ours)
        if theirs.name in by_name_only or unclear:
            return 0
        return 1 + (_size(ours) == _size(theirs))

    scores = np.array([[similarity(a, b) for b in offered] for a in wanted], int)
    scores = scores.reshape(len(wanted), len(offered))
    pairs = {}
    for level in sorted(set(scores.ravel().tolist()) - {0}, reverse=True):
        for i, j in np.argwhere(scores == level):
            if (scores[i] >= level).sum() == 1 == (scores[:, j] >= level).sum():
                pairs[wanted[i].name] = offered[j]
                scores[i], scores[:, j] = 0, 0
    return pairs


def match_cameras(
    wanted: Sequence[Input], offered: Sequence[Input], whose: str, remedy: str
) -> dict[str, Input]:
    """Pair a classifier's cameras. Any size will do, unless the classifier crops the picture."""
    pairs = match(wanted, offered)
    for each in wanted:
        shape = pairs[each.name].picture_shape if each.name in pairs else (0,)
        if shape[0] not in (1, 3) or (each.crop and shape[1:] != each.picture_shape[1:]):
            ours, theirs = (
                ", ".join(f"{e.name} {list(e.shape)}" for e in inputs if e.kind == "image")
                for inputs in (wanted, offered)
            )
            raise InputError(
                f"The classifier looks through {ours}. {whose} has {theirs or 'no camera'}. "
                f"{remedy}."
            )
        if not _shared_ending(each, other := pairs[each.name]):
            log.info("The classifier looks through %s in place of %s.", other.name, each.name)
    return {each.name: _in_the_units_of(each, pairs[each.name]) for each in wanted}


def counterpart(offered: Input, wanted: Sequence[Input]) -> Input | None:
    """The input that an array stands for by its size and name, whether or not their kinds agree."""

    def could_be(each: Input) -> bool:
        if each.kind == offered.kind:
            return _size(each) == _size(offered)
        if {each.kind, offered.kind} != {"image", "state"}:
            return False
        # A picture of bytes and one of floats have other units, which a state would not undo.
        types = each.dtype, offered.dtype
        if "uint8" in types and any(name.startswith("float") for name in types):
            return False
        flat = each.kind == "state" and each.shape == (math.prod(offered.shape),)
        return flat or sides(each.shape) == sides(offered.shape)

    def likeness(each: Input) -> tuple[int, bool]:
        return _shared_ending(each, offered), each.kind == offered.kind

    return max(filter(could_be, wanted), key=likeness, default=None)


def sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def warn_of_other_axes(wanted: Input, offered: Input) -> None:
    """Two tables of one size fit, but their numbers may then be in another order."""
    ours, theirs = sides(wanted.shape), sides(offered.shape)
    if wanted.kind == "state" and min(len(ours), len(theirs)) > 1 and ours != theirs:
        log.warning(
            f"{offered.name} is {list(offered.shape)}, and is read row by row as {wanted.name}, "
            f"which is {list(wanted.shape)}. If its axes are in another order, transpose it."
        )


def fits(wanted: Input, offered: Input) -> bool:
    """Pictures of two resolutions fit if both are resized whole to one size."""
    if "image" not in (wanted.kind, offered.kind) or wanted.kind != offered.kind:
        return _size(wanted) == _size(offered)
    (c, h, w), (channels, height, width) = wanted.picture_shape, offered.picture_shape
    rescaled = wanted.size and not wanted.crop and math.isclose(h / w, height / width, rel_tol=0.02)
    return c == channels and bool(rescaled or (h, w) == (height, width))


def adopt(stored: Spaces, env: Spaces, env_id: str, rates: Sequence[float], repeat: int) -> Spaces:
    """Return the spaces with which a stored model runs in `env`, keeping its crops and sizes."""
    pairs = match(stored.inputs, [_as_stored(each, stored.inputs) for each in env.inputs])
    for each in stored.inputs:  # A dataset need not say that a column of integers is a category.
        if each.kind == "state" and each.name in pairs and pairs[each.name].kind == "category":
            pairs[each.name] = replace(pairs[each.name], kind="state", low=0, high=0)
    fitting = stored.action_size == env.action_size and all(
        each.name in pairs
        and fits(each, pairs[each.name])
        and _width(each) == _width(pairs[each.name])
        for each in stored.inputs
    )
    theirs = np.array([env.action_low, env.action_high])
    ours = np.array([stored.action_low, stored.action_high])
    if not fitting or (not stored.relative and beyond(ours, theirs)):
        raise InputError(
            f"The stored model was trained on {stored}. But {env_id} has {env}. Use the "
            "environment and `env` settings that it was trained with, or wrap this one to match."
        )
    if stored.pace and (misfit := check_pace(*stored.pace, env_id, rates, repeat, settled=True)):
        raise InputError(f"The stored model's dataset does not fit {env_id}. {misfit}")
    for each in stored.inputs:
        warn_of_other_axes(each, pairs[each.name])
    inputs = tuple(
        replace(_in_the_units_of(each, pairs[each.name]), crop=each.crop, size=each.size)
        for each in stored.inputs
    )
    if renamed := [f"{each.name} as {name}" for name, each in pairs.items() if each.name != name]:
        log.info("The stored model sees %s.", ", ".join(renamed))
    if unused := {each.name for each in env.inputs} - {each.name for each in inputs}:
        log.info("The stored model does not see %s.", ", ".join(sorted(unused)))
    if np.allclose(ours, theirs, rtol=1e-6, atol=0):
        return replace(env, inputs=inputs)
    trained, whole = (f"{rounded(low)} to {rounded(high)}" for low, high in (ours, theirs))
    if stored.relative:
        log.warning(f"The stored model's actions of {trained} are sent to {env_id} as {whole}.")
        return replace(env, inputs=inputs)
    log.warning(
        f"The stored model acts from {trained} only, and {env_id} allows {whole}. For all of that, "
        "pretrain with those as dataset.action_low and dataset.action_high."
    )
    low, high = map(tuple, ours.clip(*theirs).tolist())
    return replace(env, inputs=inputs, action_low=low, action_high=high)


def beyond(seen: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether lows and highs [2, A] reach outside others by more than rounding."""
    return bool((np.abs(seen - seen.clip(*bounds)) > 1e-3 * np.ptp(bounds, axis=0) + 1e-6).any())


def check_pace(
    fps: float | None,
    stride: int,
    env_id: str,
    rates: Sequence[float],
    repeat: int,
    settled: bool = False,
) -> str | None:
    """Return a message unless a kept frame lasts as long as one decision in the environment.

    `settled` means that the stride belongs to a trained model, and so cannot be changed.
    """
    if not (fps and rates):  # A frame is then taken to be one step.
        if stride == repeat:
            return None
        remedy = f"env.action_repeat={stride}" if settled else f"dataset.stride={repeat}"
        return (
            f"dataset.stride is {stride} and env.action_repeat is {repeat}, so a kept frame and a "
            f"decision differ in length. Set {remedy} or, if a frame is not one step, give "
            "dataset.fps and env.fps."
        )

    def agree(rate: float, stride: int, repeat: int) -> bool:
        return math.isclose(fps * repeat, rate * stride, rel_tol=0.02)

    if any(agree(rate, stride, repeat) for rate in rates):
        return None
    rate, remedy = rates[0], "Change dataset.stride or env.action_repeat until they agree"
    if not settled and agree(rate, wanted := round(fps * repeat / rate), repeat):
        remedy = f"Set dataset.stride={wanted}"
    elif agree(rate, stride, wanted := round(rate * stride / fps)):
        remedy = f"Set env.action_repeat={wanted}"
    return (
        f"At {fps:g} fps with dataset.stride={stride}, it has {fps / stride:.4g} decisions a "
        f"second. At {rate:g} steps a second with env.action_repeat={repeat}, {env_id} has "
        f"{rate / repeat:.4g}. {remedy}, or correct a rate with dataset.fps or env.fps."
    )


def _as_stored(offered: Input, stored: Sequence[Input]) -> Input:
    """An environment's array, as the kind of input that a stored model learned it as."""
    if not (other := counterpart(offered, stored)) or other.kind == offered.kind:
        return offered
    if other.kind == "state":
        log.warning(
            f"The stored model learned the picture {offered.name} as a state, and stays so."
        )
        return Input(offered.path, "state", offered.shape, offered.dtype)
    if not (axes := image_axes(offered.shape, "uint8")):
        return offered
    return replace(offered, kind="image", axes=axes, low=other.low, high=other.high)


def _in_the_units_of(stored: Input, offered: Input) -> Input:
    """Colours are converted between conventions, but a depth is the same number on both sides."""
    ours, theirs = (stored.low, stored.high), (offered.low, offered.high)
    types = stored.dtype, offered.dtype
    if stored.kind != "image" or ours == theirs or types.count("uint8") == 1:
        return offered
    said = (
        f"The stored model learned {stored.name} from {ours[0]:.5g} to {ours[1]:.5g}, and "
        f"{offered.name} runs from {theirs[0]:.5g} to {theirs[1]:.5g}."
    )
    if ours in USUAL_RANGES and theirs in USUAL_RANGES:
        log.warning(f"{said} Both are taken to run from black to white.")
        return offered
    log.warning(f"{said} They are taken to be in the same units, and what lies beyond is clipped.")
    return replace(offered, low=stored.low, high=stored.high)


def _width(each: Input) -> float | None:
    """A category's range, which decides the width of its one-hot encoding."""
    return each.high - each.low if each.kind == "category" else None


def _size(each: Input) -> tuple[int, ...]:
    return each.picture_shape if each.kind == "image" else (math.prod(each.shape),)


def _shared_ending(one: Input, other: Input) -> int:
    """How many parts their names end in alike. Equal names beat any ending."""
    names = {one.name, other.name}
    unnamed = not (one.path and other.path)
    if len(names) == 1 or (unnamed and names - {"observation"} <= _DEFAULT_NAMES):
        return 1000
    alike = [a == b for a, b in zip(*(re.split("[./]", n)[::-1] for n in names), strict=False)]
    return [*alike, False].index(False)
