"""A stack of layers rewritten for inference on a CPU, from the weights that it has now.

On a CPU, torch's Mish, tanh and ELU cost up to half as much as the matrix product before them. Each
equals a few cheap operations around one sigmoid or exponential, once a constant factor is moved
into the layer before it and an offset into the one after. They run in reused buffers.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.nn import onednn
from rlplatform.nn.int8 import int8_layer
from rlplatform.nn.layers import EnsembleLayerNorm, EnsembleLinear
from rlplatform.nn.mish import Mish
from rlplatform.nn.precision import NARROWEST

FrozenLayer = Callable[[Tensor], Tensor]
_ONE, _LOG2_E = torch.ones(()), math.log2(math.e)


class Buffers:
    """Scratch space for stacks that run one at a time."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, rows: int, width: int) -> Tensor:
        held = self._held.get((name, width))
        if held is None or len(held) < rows:
            held = self._held[name, width] = torch.empty(rows, width)
        return held[:rows]


class Frozen(nn.Module):
    """Computes `layers` up to rounding, unless `int8`. For an ensemble, it takes one `member`."""

    def __init__(
        self, layers: Iterable[nn.Module], buffers: Buffers, int8: bool, member: int = 0
    ) -> None:
        super().__init__()
        stack, self._steps = list(layers), list[FrozenLayer]()
        last = max(
            i for i, each in enumerate(stack) if isinstance(each, nn.Linear | EnsembleLinear)
        )
        gain, offset = 1.0, 0.0  # The true input of the next layer is gain·x + offset.
        for i, layer in enumerate(stack):
            rewritten = _REWRITTEN.get(type(stack[i + 1])) if i + 1 < last else None
            factor = rewritten[1] if rewritten else 1.0
            if isinstance(layer, nn.Linear | EnsembleLinear):
                weight, bias = _of(layer, member)  # [inputs, outputs]
                bias = factor * (bias + offset * weight.sum(0) if offset else bias)
                if int8 and 0 < i < last and min(weight.shape) >= NARROWEST:
                    unit = isinstance(stack[i - 1], nn.Tanh)  # which is now a sigmoid, in [0, 1]
                    self._steps.append(int8_layer(layer, member, weight, factor * gain, bias, unit))
                else:
                    where = partial(buffers.get, f"product {i}") if i < last else None
                    self._steps.append(_affine(weight, bias, factor * gain, where))
                gain, offset = 1.0, 0.0
            elif isinstance(layer, nn.LayerNorm | EnsembleLayerNorm):
                scale, shift = (factor * each for each in _of(layer, member))
                self._steps.append(
                    partial(F.layer_norm, normalized_shape=scale.shape, weight=scale, bias=shift)
                )
            elif i < last and type(layer) in _REWRITTEN:
                function, _, gain, offset = _REWRITTEN[type(layer)]
                self._steps.append(partial(function, buffers))
            else:
                self._steps.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        for step in self._steps:
            flat = step(flat)
        return flat.reshape(*x.shape[:-1], flat.shape[-1])


def _mish(buffers: Buffers, y: Tensor) -> Tensor:
    """From y = −x: x·tanh(softplus x) = y − 2y / (1 + σ(y)²)."""
    s = torch.sigmoid(y, out=buffers.get("spare", *y.shape))
    return y.addcdiv_(y, torch.addcmul(_ONE, s, s, out=s), value=-2)


def _tanh(buffers: Buffers, y: Tensor) -> Tensor:
    """From y = 2x: tanh x = 2σ(y) − 1."""
    return y.sigmoid_()


def _elu(buffers: Buffers, y: Tensor) -> Tensor:
    """From y = x·log₂e: ELU x = (max(y, 0) + 2^min(y, 0)·log₂e) / log₂e − 1."""
    below = torch.clamp(y, max=0, out=buffers.get("spare", *y.shape)).exp2_()
    return y.relu_().add_(below, alpha=_LOG2_E)


# For each activation: its rewrite, the factor that its input needs, and its gain and offset.
_REWRITTEN: dict[type, tuple[Callable[[Buffers, Tensor], Tensor], float, float, float]] = {
    Mish: (_mish, -1.0, 1.0, 0.0),
    nn.Mish: (_mish, -1.0, 1.0, 0.0),
    nn.Tanh: (_tanh, 2.0, 2.0, -1.0),
    nn.ELU: (_elu, _LOG2_E, 1 / _LOG2_E, -1.0),
}


def _of(layer: Any, member: int) -> tuple[Tensor, Tensor]:
    if isinstance(layer, EnsembleLinear):
        return layer.weight[member], layer.bias[member, 0]
    if isinstance(layer, EnsembleLayerNorm):
        return layer.weight[member, 0], layer.bias[member, 0]
    return layer.weight.t(), layer.bias


def _affine(
    weight: Tensor, bias: Tensor, gain: float, where: Callable[..., Tensor] | None
) -> FrozenLayer:
    if len(bias) >= onednn.NARROWEST and onednn.has_onednn():
        packed = torch.ops.mkldnn._reorder_linear_weight((gain * weight).T.contiguous())
        return lambda x: onednn.linear(x, packed, bias)
    return lambda x: torch.addmm(
        bias, x, weight, alpha=gain, out=where(len(x), len(bias)) if where else None
    )
