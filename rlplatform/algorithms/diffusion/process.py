"""The diffusion process over plans.

The papers diffuse rows of [task, action, observation], and project the task and the observations
back after every update. That overwrites all but the actions, so only those are kept here:
x is [B, T, A]. The samplers learn of the condition only through `denoise`.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Denoise = Callable[[Tensor, int], Tensor]  # (xₙ, n) → x̂₀
# Both samplers compute x ← a·x + b·x̂₀ + c·ε at each level that they visit.
SamplerStep = tuple[int, float, float, float]  # the level, a, b and c
_LAST: SamplerStep = (0, 0.0, 1.0, 0.0)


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
    for n, a, b, _ in ddim_steps(alpha_bar, steps)[:-1]:
        x = torch.add(a * x, denoise(x, n), alpha=b)
    return denoise(x, 0)


def ddpm_steps(alpha_bar: Sequence[float]) -> list[SamplerStep]:
    schedule = []
    for n in range(len(alpha_bar) - 1, 0, -1):
        now, before = alpha_bar[n], alpha_bar[n - 1]
        alpha, rest = now / before, (1 - before) / (1 - now)
        beta = 1 - alpha
        b = beta * before**0.5 / (1 - now)
        schedule.append((n, rest * alpha**0.5, b, math.sqrt(beta * rest)))
    return [*schedule, _LAST]


def ddim_steps(alpha_bar: Sequence[float], steps: int) -> list[SamplerStep]:
    schedule, stride = [], len(alpha_bar) // steps
    for n in range((steps - 1) * stride, 0, -stride):
        now, following = alpha_bar[n], alpha_bar[n - stride]
        kept = math.sqrt((1 - following) / (1 - now))
        schedule.append((n, kept, following**0.5 - kept * now**0.5, 0.0))
    return [*schedule, _LAST]


def sample_in_loop(
    denoise: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    schedule: Sequence[SamplerStep],
    normal: Callable[[], Tensor],
) -> Tensor:
    """Either sampler as one loop operator, for export. `denoise` takes its level as a tensor [1].

    An unrolled graph has a copy of the denoiser for each level, and takes minutes to save or load.
    """
    levels = torch.tensor([each[0] for each in schedule])
    a, b = (torch.tensor([each[n] for each in schedule]) for n in (1, 2))
    zeros, count = torch.zeros_like(x), len(schedule)
    noise = torch.stack([c * normal() if c else zeros for *_, c in schedule])

    def step(i: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        level, a_i, b_i, drawn = (each.index_select(0, i[None]) for each in (levels, a, b, noise))
        return i + 1, (a_i * x + b_i * denoise(x, level) + drawn[0]).contiguous()

    start = torch.zeros((), dtype=torch.int64), x.contiguous()
    return torch.while_loop(lambda i, x: i < count, step, start)[1]
