"""The samplers of `process` as one loop, for export.

A graph would otherwise hold a copy of the denoiser for each level, which takes minutes to write
for a U-Net, and minutes to load. Both samplers are x ← a·x + b·x̂₀ + c·ε at each level visited.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

SamplerStep = tuple[int, float, float, float]  # the level, a, b and c
_LAST: SamplerStep = (0, 0.0, 1.0, 0.0)


def ddpm_updates(alpha_bar: Sequence[float]) -> list[SamplerStep]:
    updates = []
    for n in range(len(alpha_bar) - 1, 0, -1):
        now, before = alpha_bar[n], alpha_bar[n - 1]
        alpha, rest = now / before, (1 - before) / (1 - now)
        beta = 1 - alpha
        b = beta * before**0.5 / (1 - now)
        updates.append((n, rest * alpha**0.5, b, math.sqrt(beta * rest)))
    return [*updates, _LAST]


def ddim_updates(alpha_bar: Sequence[float], steps: int) -> list[SamplerStep]:
    updates, stride = [], len(alpha_bar) // steps
    for n in range((steps - 1) * stride, 0, -stride):
        now, following = alpha_bar[n], alpha_bar[n - stride]
        kept = math.sqrt((1 - following) / (1 - now))
        updates.append((n, kept, following**0.5 - kept * now**0.5, 0.0))
    return [*updates, _LAST]


def sample(
    denoise: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    updates: Sequence[SamplerStep],
    normal: Callable[[], Tensor],
) -> Tensor:
    """x̂₀ [B, T, A]. `denoise` takes its level as a tensor [1]."""
    levels = torch.tensor([update[0] for update in updates])
    a, b = (torch.tensor([update[n] for update in updates]) for n in (1, 2))
    zeros, count = torch.zeros_like(x), len(updates)
    noise = torch.stack([c * normal() if c else zeros for *_, c in updates])

    def step(i: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        level, a_i, b_i, drawn = (each.index_select(0, i[None]) for each in (levels, a, b, noise))
        return i + 1, (a_i * x + b_i * denoise(x, level) + drawn[0]).contiguous()

    start = torch.zeros((), dtype=torch.int64), x.contiguous()
    return torch.while_loop(lambda i, x: i < count, step, start)[1]
