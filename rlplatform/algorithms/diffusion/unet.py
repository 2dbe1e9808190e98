"""The temporal U-Nets of PDPP and ActionDiffusion. Inside, tensors are [B, channels, T].

They compute what the papers' networks do, with less work. The head has only the A outputs that the
projection keeps. The first block's convolutions are linear, so each is split into a part for the
condition, which sampling computes once, and a part for the plan.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.diffusion.denoiser import Condition, Denoiser, Sizes
from rlplatform.nn.diffusion import LevelEmbedding
from rlplatform.nn.portable import exporting
from rlplatform.supervised.draws import ShardedNoise


class Convolution(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        # At length 1, only the middle tap meets data. Using it alone is faster from 8 plans on.
        if x.shape[2] == 1 and self.kernel_size == (3,) and (exporting() or x.shape[0] >= 8):
            return F.linear(x[..., 0], self.weight[..., 1], self.bias)[..., None]
        return super().forward(x)


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        # nn.GroupNorm refuses groups of one value in a batch of one, and this function does not.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def unit(inputs: int, outputs: int, kernel: int = 3, zero: bool = False) -> nn.Sequential:
    """Convolution, norm and Mish. `zero` spares the norm's gain, or neither layer would learn."""
    convolution = Convolution(inputs, outputs, kernel, padding=1)
    if zero:
        for parameter in convolution.parameters():
            nn.init.zeros_(parameter)
    return nn.Sequential(convolution, GroupNorm(32, outputs), nn.Mish())


def dropout(x: Tensor, rate: float, draws: ShardedNoise | None) -> Tensor:
    return x * (draws.uniform(*x.shape[1:]) >= rate) / (1 - rate) if draws and rate else x


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding: int, rate: float) -> None:
        super().__init__()
        self.first, self.second = unit(inputs, outputs), unit(outputs, outputs, zero=True)
        self.level = nn.Linear(embedding, outputs)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.rate = rate

    def forward(self, x: Tensor, level: Tensor, draws: ShardedNoise | None) -> Tensor:
        h = self.first(x) + self.level(F.mish(level))[..., None]
        return self.second(h) + self.shortcut(dropout(x, self.rate, draws))


class FirstBlock(nn.Module):
    """A `Block` over [condition, plan], with each input layer in two parts."""

    def __init__(self, sizes: Sizes, width: int, rate: float) -> None:
        super().__init__()
        known = sizes.tasks + sizes.observation
        self.first, self.second = unit(sizes.actions, width), unit(width, width, zero=True)
        self.level = nn.Linear(width, width)
        self.shortcut = nn.Conv1d(sizes.actions, width, 1)
        self.first_known = nn.Conv1d(known, width, 3, padding=1, bias=False)
        self.shortcut_known = nn.Conv1d(known, width, 1, bias=False)
        self.rate = rate
        for kernel, parts in (
            (3, (self.first[0], self.first_known)),
            (1, (self.shortcut, self.shortcut_known)),
        ):
            bound = (kernel * (known + sizes.actions)) ** -0.5  # that of the undivided layer
            for parameter in nn.ModuleList(parts).parameters():
                nn.init.uniform_(parameter, -bound, bound)

    def condition(self, known: Tensor, draws: ShardedNoise | None) -> Condition:
        return self.first_known(known), self.shortcut_known(dropout(known, self.rate, draws))

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None
    ) -> Tensor:
        convolution, norm, activation = self.first
        h = activation(norm(convolution(x) + condition[0])) + self.level(F.mish(level))[..., None]
        return self.second(h) + self.shortcut(dropout(x, self.rate, draws)) + condition[1]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, GroupNorm(32, width)
        self.qkv = unit(width, 3 * width, kernel=2)  # T → T + 1
        self.out = unit(width, width, kernel=4, zero=True)  # T + 1 → T

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(self.norm(x)), "b (h n c) t -> n b h t c", h=self.heads, n=3)
        attended = F.scaled_dot_product_attention(*qkv.contiguous())
        return x + self.out(rearrange(attended, "b h t c -> b (h c) t"))


class Stage(nn.Module):
    """Two blocks, with attention between them if `heads` is not 0."""

    def __init__(
        self, first: nn.Module, width: int, embedding: int, rate: float, heads: int
    ) -> None:
        super().__init__()
        self.first, self.second = first, Block(width, width, embedding, rate)
        self.attention = Attention(width, heads) if heads else nn.Identity()

    def forward(
        self, x: Tensor, level: Tensor, draws: ShardedNoise | None, *more: Condition
    ) -> Tensor:
        return self.second(self.attention(self.first(x, level, *more, draws)), level, draws)


class UNet(Denoiser):
    def __init__(
        self,
        sizes: Sizes,
        width: int,
        multipliers: Sequence[int],
        resampling: int,
        rate: float,
        attention: bool,
    ) -> None:
        """
        Args:
            resampling: The kernel size between levels: 2 in PDPP, and 1 in ActionDiffusion.
            rate: The dropout rate on the shortcuts: 0 in PDPP, and 0.5 in ActionDiffusion.
        """
        super().__init__()
        self.horizon, heads = sizes.horizon, 4 if attention else 0
        widths = [width * each for each in multipliers]

        def stage(inputs: int, outputs: int, heads: int = heads) -> Stage:
            return Stage(Block(inputs, outputs, width, rate), outputs, width, rate, heads)

        self.level = LevelEmbedding(width)
        self.first = Stage(FirstBlock(sizes, width, rate), width, width, rate, heads)
        self.shorten = nn.ModuleList(nn.Conv1d(w, w, resampling) for w in widths[:-1])
        self.down = nn.ModuleList(stage(upper, lower) for upper, lower in pairwise(widths))
        self.middle = stage(widths[-1], widths[-1], 4 * heads)
        self.up = nn.ModuleList(stage(2 * lower, upper) for lower, upper in pairwise(widths[::-1]))
        self.lengthen = nn.ModuleList(nn.ConvTranspose1d(w, w, resampling) for w in widths[-2::-1])
        self.head = nn.Sequential(unit(width, width, zero=True), nn.Conv1d(width, sizes.actions, 1))

    def condition(
        self, task: Tensor, start: Tensor, goal: Tensor, draws: ShardedNoise | None = None
    ) -> Condition:
        """The task in every row, the start in the first, the goal in the last, zeros between."""
        between = [torch.zeros_like(start)] * (self.horizon - 2)
        observations = torch.stack([start, *between, goal], 2)
        known = torch.cat([task[..., None].expand(-1, -1, self.horizon), observations], 1)
        assert isinstance(self.first.first, FirstBlock)
        return self.first.first.condition(known, draws)

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        level, skips = self.level(level), []
        h = self.first(x.transpose(1, 2), level, draws, condition)
        for shorten, down in zip(self.shorten, self.down, strict=True):
            skips.append(h := down(shorten(h), level, draws))
        h = self.middle(h, level, draws)
        for up, lengthen in zip(self.up, self.lengthen, strict=True):
            h = lengthen(up(torch.cat([h, skips.pop()], 1), level, draws))
        return self.head(h).transpose(1, 2)
