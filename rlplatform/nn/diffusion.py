"""What diffusion models share: the noise schedule, and an embedding of the noise's level."""

import math
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn


def cosine_schedule(levels: int) -> list[float]:
    """ᾱₙ, for n = 0..N−1."""
    g = [math.cos(math.pi / 2 * (k / levels + 0.008) / 1.008) ** 2 for k in range(levels + 1)]
    return list(accumulate((1 - min(1 - g[n + 1] / g[n], 0.999) for n in range(levels)), mul))


def add_noise(x0: Tensor, alpha_bar: Tensor, noise: Tensor) -> Tensor:
    """xₙ, where `alpha_bar` [B] is each example's ᾱₙ."""
    alpha_bar = alpha_bar[:, None, None]
    return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise


class LevelEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pairs = width // 2
        self.layers = nn.Sequential(
            nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width)
        )

    def forward(self, level: Tensor) -> Tensor:
        j = torch.arange(self.pairs, device=level.device)
        angles = level[:, None] * torch.exp(-math.log(10_000) * j / (self.pairs - 1))
        return self.layers(torch.cat([angles.sin(), angles.cos()], 1))
