"""Diffusion Policy's U-Net along a chunk. Inside, tensors are [B, channels, length]."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.nn.diffusion import LevelEmbedding
from rlplatform.nn.portable import exporting

if TYPE_CHECKING:
    from rlplatform.algorithms.imitation.config import UNetConfig


class Convolution(nn.Conv1d):
    """On a CPU, wide layers are three times as fast as one matrix product.

    Torch's convolution first copies the weights, which are then far larger than the activations.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        if exporting() or not x.is_cpu or len(x) * x.shape[2] > self.out_channels:
            return super().forward(x)
        (kernel,), (stride,) = self.kernel_size, self.stride
        windows = F.pad(x, (kernel // 2, kernel // 2)).unfold(2, kernel, stride)
        rows = rearrange(windows, "b c t k -> b t (c k)").contiguous()
        return F.linear(rows, self.weight.flatten(1), self.bias).transpose(1, 2)


def unit(inputs: int, outputs: int, config: UNetConfig) -> nn.Sequential:
    convolution = Convolution(inputs, outputs, config.kernel)
    return nn.Sequential(convolution, nn.GroupNorm(config.groups, outputs), nn.Mish())


class Block(nn.Module):
    """A residual block, whose channels the condition scales and shifts (FiLM)."""

    def __init__(self, inputs: int, outputs: int, condition: int, config: UNetConfig) -> None:
        super().__init__()
        self.first = unit(inputs, outputs, config)
        self.film = nn.Linear(condition, 2 * outputs)
        self.second = unit(outputs, outputs, config)
        self.shortcut = Convolution(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[:, :, None].chunk(2, 1)
        return self.second(scale * self.first(x) + shift) + self.shortcut(x)


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition: int, config: UNetConfig) -> None:
        super().__init__()
        self.first = Block(inputs, outputs, condition, config)
        self.second = Block(outputs, outputs, condition, config)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.second(self.first(x, condition), condition)


class UNet(nn.Module):
    def __init__(self, action: int, condition: int, config: UNetConfig) -> None:
        super().__init__()
        widths, condition = config.widths, config.embedding + condition
        rising = list(pairwise(reversed(widths)))
        self.level = LevelEmbedding(config.embedding)
        self.first = Stage(action, widths[0], condition, config)
        self.shorten = nn.ModuleList(Convolution(w, w, 3, 2) for w in widths[:-1])
        self.down = nn.ModuleList(Stage(a, b, condition, config) for a, b in pairwise(widths))
        self.middle = Stage(widths[-1], widths[-1], condition, config)
        self.up = nn.ModuleList(Stage(2 * a, b, condition, config) for a, b in rising)
        self.lengthen = nn.ModuleList(nn.ConvTranspose1d(w, w, 4, 2, 1) for _, w in rising)
        self.last = nn.Sequential(
            unit(widths[0], widths[0], config), nn.Conv1d(widths[0], action, 1)
        )

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """[B, H, A], from a noisy chunk of that shape, its time [B] and a condition [B, C]."""
        condition = F.mish(torch.cat([self.level(time), condition], 1))
        # As in the paper's code, the first stage has no skip connection.
        x, skips = self.first(x.transpose(1, 2), condition), []
        for shorten, stage in zip(self.shorten, self.down, strict=True):
            x = stage(shorten(x), condition)
            skips.append(x)
        x = self.middle(x, condition)
        for stage, lengthen in zip(self.up, self.lengthen, strict=True):
            x = lengthen(stage(torch.cat([x, skips.pop()], 1), condition))
        return self.last(x).transpose(1, 2).contiguous()
