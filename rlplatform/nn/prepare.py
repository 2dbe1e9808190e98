"""From raw observations to a model's inputs. Datasets and environments both come through here."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces
from rlplatform.nn.portable import exporting

# "state": [B, S] of float32, if there is any; "image0", "image1", ...: [B, C, h, w] of uint8.
Observation = dict[str, Tensor]


def prepared_shapes(spaces: Spaces, image_size: int | None) -> dict[str, tuple[int, ...]]:
    """The shapes of a prepared observation. `image_size` limits the longer side of an image."""
    shapes: dict[str, tuple[int, ...]] = {}
    states = [each for each in spaces.inputs if each.kind != "image"]
    if states:
        widths = (
            e.high - e.low + 1 if e.kind == "category" else math.prod(e.shape) for e in states
        )
        shapes["state"] = (int(sum(widths)),)
    for index, image in enumerate(each for each in spaces.inputs if each.kind == "image"):
        shapes[f"image{index}"] = (image.picture_shape[0], *prepared_sides(image, image_size))
    return shapes


def place_in_state(spaces: Spaces, part: Input) -> int:
    """Where an input starts in the prepared state."""
    before = replace(spaces, inputs=spaces.inputs[: spaces.inputs.index(part)])
    return prepared_shapes(before, None).get("state", (0,))[0]


def observation_bytes(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * (4 if key == "state" else 1) for key, shape in shapes.items())


def prepared_sides(image: Input, image_size: int | None) -> tuple[int, int]:
    whole = image.crop[2:] if image.crop else image.picture_shape[1:]
    scale = min(1.0, (image_size or math.inf) / max(whole))
    height, width = image.size or [max(min(side, 8), round(side * scale)) for side in whole]
    return height, width


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    kept = array.dtype == np.uint8  # Other types become float32, which every device supports.
    return torch.from_numpy(np.array(array, dtype=np.uint8 if kept else np.float32, order="C"))


def prepare_state(x: Tensor, state: Input) -> Tensor:
    """[B, ...] to its part of the state vector. A category becomes one-hot."""
    if state.kind == "category":
        x = x[:, None] == torch.arange(state.low, state.high + 1, device=x.device)
    return x.reshape(x.shape[0], -1).float()


def with_task(state: Tensor, task: int, spaces: Spaces) -> Tensor:
    """One task's states [B, any], padded with zeros, and followed by the task as one-hot."""
    width = prepared_shapes(spaces, None)["state"][0]
    place = width - spaces.task_slots + spaces.tasks[task].index
    one_hot = (torch.arange(width, device=state.device) == place).float()
    return F.pad(state, (0, width - state.shape[1])) + one_hot


def prepare_image(x: Tensor, image: Input, sides: tuple[int, ...]) -> Tensor:
    """[B, ...] to [B, C, *sides] of uint8."""
    channels = " ".join(axis for axis in "kc" if axis in image.axes)
    x = rearrange(x, f"b {image.axes} -> b ({channels}) h w")
    if image.crop:
        top, left, height, width = image.crop
        x = x[..., top : top + height, left : left + width]
    # In an export with a free resolution, the sides are symbolic, so it always resizes.
    fits = all(isinstance(side, int) for side in x.shape[2:]) and x.shape[2:] == sides
    if x.dtype == torch.uint8 and (image.low, image.high) == (0, 255) and fits:
        return x.contiguous()
    if not exporting():
        _refuse_another_range(x, image)
    x = x.float()
    if (image.low, image.high) != (0, 255):  # At a camera's size, this takes as long as resizing.
        x = (x - image.low) * (255 / (image.high - image.low))
    if not fits:
        x = F.interpolate(x, sides, mode="bilinear", antialias=True)
    return x.round().clamp(0, 255).to(torch.uint8).contiguous()


def _refuse_another_range(x: Tensor, image: Input) -> None:
    if image.high == 255 and x.is_floating_point() and x.max() <= 1 and x.frac().any():
        raise InputError(
            f"The image {image.name} has values between 0 and 1, but its space runs to 255, so it "
            "would be black. Give it as uint8, or declare the space as 0 to 1."
        )
    if image.high == 1 and 8 < x.float().mean() <= 255:
        raise InputError(
            f"The image {image.name} has values up to {x.float().max():g}, but its space ends at "
            "1, so it would be white. Divide it by 255, or declare the space as 0 to 255."
        )
