"""Which values of a dataset's pictures are black and white, if they are not stored with 8 bits."""

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import USUAL_RANGES, Input, Range

_FEW_LEVELS = 8  # of 256


def usual_range(low: float, high: float) -> Range | None:
    """The convention that such values follow. Depth in metres would fit 0 to 255, but is dim."""
    found = next((ends for ends in USUAL_RANGES if _within(low, high, ends)), None)
    return None if found == (0, 255) and high < 32 else found


def choose_range(
    camera: Input,
    seen: np.ndarray,
    given: Range | None,
    declared: Range | None,
    wanted: Input | None,
) -> tuple[Range, str | None]:
    """Return a camera's range, and a warning if it is in doubt or loses much.

    Args:
        seen: [2, C], the least and the greatest value of each channel.
        given: From `dataset.picture_range`.
        declared: From the dataset's own metadata.
        wanted: The picture of an environment or a stored model that the camera stands for.
    """
    low, high = float(seen[0].min()), float(seen[1].max())
    said = f"{camera.name} is {camera.dtype} from {low:.5g} to {high:.5g}"
    remedy = f"Give its black and white as dataset.picture_range.{camera.name}=[LOW,HIGH]"
    own, doubt = declared or usual_range(low, high), None
    if given:
        ends = given
    elif wanted and _has_the_units_of(wanted, camera, (low, high), own, bool(declared)):
        ends = wanted.low, wanted.high
        if own and own != ends and ends in USUAL_RANGES:
            doubt = f"like {wanted.name}, although it could be meant from {own[0]:g} to {own[1]:g}"
    elif own:
        ends = own
    elif wanted:
        theirs = f"{wanted.name} is {wanted.dtype} from {wanted.low:g} to {wanted.high:g}"
        raise InputError(f"In the dataset, {said}, and {theirs}. {remedy}.")
    else:
        ends, doubt = (min(low, 0), max(high, min(low, 0) + 1)), "as no usual range fits it"
    levels = 255 * np.ptp(seen, axis=0) / (ends[1] - ends[0])
    if not _within(low, high, ends):
        doubt = "so what lies beyond is clipped"
    elif ((levels > 0) & (levels < _FEW_LEVELS)).any():
        doubt = f"so a channel uses fewer than {_FEW_LEVELS} of its 256 levels"
    read = f"It is read as a picture from {ends[0]:.5g} to {ends[1]:.5g}"
    return ends, doubt and f"{said}. {read}, {doubt}. {remedy}"


def _has_the_units_of(
    wanted: Input, camera: Input, seen: Range, own: Range | None, declared: bool
) -> bool:
    """Colours are converted between conventions, but a depth is the same number on both sides."""
    ends = wanted.low, wanted.high
    if wanted.dtype == "uint8":
        return False
    if ends not in USUAL_RANGES:
        alike = np.dtype(wanted.dtype).kind == np.dtype(camera.dtype).kind
        return alike or own not in USUAL_RANGES
    if declared:
        return own not in USUAL_RANGES
    return _within(*seen, ends) and not (ends == (0, 255) and own in USUAL_RANGES[:2])


def _within(low: float, high: float, ends: Range) -> bool:
    """Resizing and noise may overshoot a little."""
    margin = 0.02 * (ends[1] - ends[0])
    return ends[0] - margin <= low and high <= ends[1] + margin
