"""Layers for ensembles, initialisation and target networks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class EnsembleLinear(nn.Module):
    """E affine layers applied in one call: [E, N, inputs] → [E, N, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int, orthogonal: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        for member in self.weight.data if orthogonal else ():
            nn.init.orthogonal_(member)

    def forward(self, x: Tensor, only: Tensor | None = None) -> Tensor:
        return torch.baddbmm(of_members(self.bias, only), x, of_members(self.weight, only))


class EnsembleLayerNorm(nn.Module):
    """E LayerNorms, each with its own scale and shift, over [E, N, width]."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x: Tensor, only: Tensor | None = None) -> Tensor:
        weight, bias = of_members(self.weight, only), of_members(self.bias, only)
        return torch.addcmul(bias, F.layer_norm(x, x.shape[-1:]), weight)


def of_members(x: Tensor, only: Tensor | None) -> Tensor:
    """The rows of [E, ...] for `only` some members of an ensemble, or for all of them."""
    return x if only is None else x.index_select(0, only)


def feature_scales(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation [F] to standardise [N, F] by. A floor protects flat features."""
    std = x.std(0, correction=0)
    return x.mean(0), std + 0.1 * std.mean() + 1e-6


def orthogonal_init(module: nn.Module) -> None:
    """For `Module.apply`: orthogonal weights and zero biases."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, gain=2**0.5 if isinstance(module, nn.Conv2d) else 1)
        assert module.bias is not None
        nn.init.zeros_(module.bias)


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, rate: float | Tensor) -> None:
    """θ̄ ← θ̄ + rate·(θ − θ̄)."""
    followers: list[Tensor] = list(target.parameters())
    rates: Any = [rate] * len(followers) if isinstance(rate, Tensor) else rate
    torch._foreach_lerp_(followers, list(online.parameters()), rates)
