"""The diffusion process over plans.

The papers diffuse rows of [task, action, observation], and project the task and the observations
back after every update. That overwrites all but the actions, so only those are kept here:
x is [B, T, A]. Nothing in this file is told a label or a condition but through `denoise`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

Denoise = Callable[[Tensor, int], Tensor]  # (xₙ, n) → x̂₀


def cosine_schedule(levels: int) -> list[float]:
    """ᾱₙ, for n = 0..N−1."""
    g = [math.cos(math.pi / 2 * (k / levels + 0.008) / 1.008) ** 2 for k in range(levels + 1)]
    return list(accumulate((1 - min(1 - g[n + 1] / g[n], 0.999) for n in range(levels)), mul))


def add_noise(x0: Tensor, alpha_bar: Tensor, noise: Tensor) -> Tensor:
    """xₙ, where `alpha_bar` [B] is each plan's ᾱₙ."""
    alpha_bar = alpha_bar[:, None, None]
    return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise


def weighted_loss(predicted: Tensor, x0: Tensor, end_weight: float) -> Tensor:
    """Each plan's summed squared error, with more weight on its first and last steps: [B]."""
    error = (predicted - x0).square().sum(2)
    return error.sum(1) + (end_weight - 1) * (error[:, 0] + error[:, -1])


def ddpm(
    denoise: Denoise, x: Tensor, alpha_bar: Sequence[float], normal: Callable[[], Tensor]
) -> Tensor:
    for n in range(len(alpha_bar) - 1, 0, -1):
        now, before = alpha_bar[n], alpha_bar[n - 1]
        alpha = now / before
        beta = 1 - alpha
        mean = (beta * before**0.5 * denoise(x, n) + (1 - before) * alpha**0.5 * x) / (1 - now)
        x = mean + math.sqrt(beta * (1 - before) / (1 - now)) * normal()
    return denoise(x, 0)  # With ᾱ₋₁ = 1, the mean is x̂ and the variance 0.


def ddim(denoise: Denoise, x: Tensor, alpha_bar: Sequence[float], steps: int) -> Tensor:
    """With η = 0: √ᾱₘ·x̂ + √(1−ᾱₘ)·ε̂, where ε̂ = (xₙ − √ᾱₙ·x̂) / √(1−ᾱₙ)."""
    stride = len(alpha_bar) // steps
    for n in range((steps - 1) * stride, 0, -stride):
        now, following = alpha_bar[n], alpha_bar[n - stride]
        kept = math.sqrt((1 - following) / (1 - now))
        x = torch.add(kept * x, denoise(x, n), alpha=following**0.5 - kept * now**0.5)
    return denoise(x, 0)
