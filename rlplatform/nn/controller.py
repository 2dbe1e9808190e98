"""What lies between an environment and any agent: observations in, bounded actions out."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.data.spaces import Input, Spaces
from rlplatform.errors import InputError

# "state": [B, S] of float32, if there is any; "image0", "image1", ...: [B, C, h, w] of uint8.
Prepared = dict[str, Tensor]


def prepared_shapes(spaces: Spaces, image_size: int | None) -> dict[str, tuple[int, ...]]:
    """The shapes of a prepared observation. No image's longer side exceeds `image_size`."""
    shapes: dict[str, tuple[int, ...]] = {}
    states = [each for each in spaces.inputs if each.kind != "image"]
    if states:
        widths = (
            e.high - e.low + 1 if e.kind == "category" else math.prod(e.shape) for e in states
        )
        shapes["state"] = (int(sum(widths)),)
    for index, image in enumerate(each for each in spaces.inputs if each.kind == "image"):
        size = {"k": 1, "c": 1} | dict(zip(image.axes.split(), image.shape, strict=True))
        scale = min(1.0, (image_size or math.inf) / max(size["h"], size["w"]))
        sides = (max(min(size[axis], 8), round(size[axis] * scale)) for axis in "hw")
        shapes[f"image{index}"] = (size["k"] * size["c"], *sides)
    return shapes


class Controller(nn.Module, ABC):
    """A policy as a robot uses it: raw observations in, the environment's actions out.

    A subclass supplies `decide`, a deterministic function of the noise that it is given.
    """

    state_size: int  # what it remembers from one decision to the next
    noise_size: int  # standard normal draws for one decision

    def __init__(self, spaces: Spaces, image_size: int | None, action_repeat: int) -> None:
        super().__init__()
        self.spaces, self.action_repeat = spaces, action_repeat
        self.shapes = prepared_shapes(spaces, image_size)
        self.reset()

    @abstractmethod
    def decide(
        self, seen: Prepared, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        """Actions [B, A] in [-1, 1], and the next state. An episode starts from a zero state."""

    def forward(self, observation: Any, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One decision for a batch of observations. Hold it for `action_repeat` steps.

        Pass the returned state to the next call; None or zeros start an episode.
        """
        seen = self.prepare(observation)
        some = next(iter(seen.values()))
        if state is None:
            state = torch.zeros(some.shape[0], self.state_size, device=some.device)
        noise = torch.randn(some.shape[0], self.noise_size, device=some.device)
        action, state = self.decide(seen, state, noise, explore=False)
        return self.to_environment(action), state

    def reset(self) -> None:
        """Start an episode for `act`."""
        self._state: Tensor | None = None
        self._held: list[np.ndarray] = []

    def act(self, observation: Any) -> np.ndarray:
        """The action for one environment's observation. Call it at every step."""
        if not self._held:
            batch = {e.name: _tensor(e.pick(observation))[None] for e in self.spaces.inputs}
            action, self._state = self(batch, self._state)
            self._held = [action[0].cpu().numpy()] * self.action_repeat
        return self._held.pop().copy()

    def prepare(self, observation: Any) -> Prepared:
        device = next(self.parameters()).device
        states = []
        seen: Prepared = {}
        for each in self.spaces.inputs:
            x = _tensor(each.pick(observation)).to(device)
            if x.ndim != len(each.shape) + 1 or tuple(x.shape[1:]) != each.shape:
                raise InputError(
                    f"A batch of {each.name} has shape {list(x.shape)}, and the model expects "
                    f"{['batch', *each.shape]}. `act` takes one observation, and calling the "
                    "model takes a batch."
                )
            if each.kind == "image":
                key = f"image{len(seen)}"
                seen[key] = _prepare_image(x, each, self.shapes[key][1:])
            elif each.kind == "category":
                states.append(x[:, None] == torch.arange(each.low, each.high + 1, device=device))
            else:
                states.append(x.reshape(x.shape[0], -1))
        return seen | ({"state": torch.cat([x.float() for x in states], 1)} if states else {})

    def to_environment(self, action: Tensor) -> Tensor:
        """From [B, A] in [-1, 1] to the action space's own bounds, shape and type."""
        spaces = self.spaces
        dtype = torch.float32 if action.is_mps else getattr(torch, spaces.action_dtype)
        low, high = torch.tensor(
            [spaces.action_low, spaces.action_high], dtype=dtype, device=action.device
        )
        scaled = torch.lerp(low, high, (action.to(dtype) + 1) / 2).clamp(low, high)
        return scaled.reshape(action.shape[0], *spaces.action_shape)

    def example_inputs(self) -> tuple[Any, Tensor]:
        batch = {
            each.name: torch.full((2, *each.shape), each.low, dtype=getattr(torch, each.dtype))
            for each in self.spaces.inputs
        }
        observation = batch if self.spaces.inputs[0].path else batch["observation"]
        return observation, torch.zeros(2, self.state_size)


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    kept = array.dtype == np.uint8  # The rest end up as float32, which every device has.
    return torch.from_numpy(np.array(array, dtype=np.uint8 if kept else np.float32, order="C"))


def _prepare_image(x: Tensor, image: Input, sides: tuple[int, ...]) -> Tensor:
    channels = " ".join(axis for axis in "kc" if axis in image.axes)
    x = rearrange(x, f"b {image.axes} -> b ({channels}) h w")
    if x.dtype == torch.uint8 and (image.low, image.high) == (0, 255) and x.shape[2:] == sides:
        return x.contiguous()
    if image.high == 255 and x.is_floating_point() and x.max() <= 1 and x.frac().any():
        raise InputError(
            f"The image {image.name} has values between 0 and 1, but its space runs to 255, so it "
            "would be black. Give it as uint8, or declare the space as 0 to 1."
        )
    x = (x.float() - image.low) * (255 / (image.high - image.low))
    if x.shape[2:] != sides:
        x = F.interpolate(x, sides, mode="bilinear", antialias=True)
    return x.round().clamp(0, 255).to(torch.uint8).contiguous()
