"""The smallest denoiser: a residual MLP on the whole chunk at once."""

import torch
from torch import Tensor, nn

from rlplatform.algorithms.imitation.head import Sizes

FREQUENCIES = 8  # of the time's sines and cosines


class ResidualMLP(nn.Module):
    frequencies: Tensor

    def __init__(self, sizes: Sizes, condition: int, hidden: int, blocks: int) -> None:
        super().__init__()
        width = sizes.chunk * sizes.action
        self.register_buffer("frequencies", torch.logspace(-2, 0, FREQUENCIES), persistent=False)
        self.first = nn.Linear(width + 2 * FREQUENCIES + condition, hidden)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(hidden),
                nn.Linear(hidden, hidden),
                nn.SiLU(),
                nn.Linear(hidden, hidden),
            )
            for _ in range(blocks)
        )
        self.last = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, width))
        # A long chunk does not fit through the hidden layers, so its noise also goes round them.
        self.skip = nn.Linear(2 * FREQUENCIES, 1)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """[B, H, A], from a noisy chunk of that shape, its time [B] and a condition [B, C]."""
        angles = time[:, None] * self.frequencies
        clock = torch.cat([angles.sin(), angles.cos()], 1)
        h = self.first(torch.cat([x.flatten(1), clock, condition], 1))
        for block in self.blocks:
            h = h + block(h)
        return self.last(h).view_as(x) + self.skip(clock)[:, :, None] * x
