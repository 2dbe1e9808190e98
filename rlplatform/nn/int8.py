"""An affine layer on a CPU, with weights and inputs in 8 bits and sums in 32."""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

_packed: WeakKeyDictionary[nn.Module, dict[int, tuple[Tensor, Tensor, Any]]] = WeakKeyDictionary()


def int8_layer(
    layer: nn.Module, member: int, weight: Tensor, gain: float, bias: Tensor, unit: bool
) -> Callable[[Tensor], Tensor]:
    """Return x ↦ gain·x·weight + bias. It is repacked only when that `member` of `layer` changes.

    Weights have a scale for each output. Inputs have one scale for each call, which is fixed if
    `unit` says that they lie in [0, 1]. They get 7 bits, or CPUs without VNNI would overflow.
    """
    known, operators = _packed.setdefault(layer, {}), torch.ops.quantized
    if not (member in known and all(map(torch.equal, known[member][:2], (weight, bias)))):
        rows = (gain * weight).T.contiguous()
        scales = rows.abs().amax(1).double().clamp(min=1e-12) / 127
        zeros = torch.zeros_like(scales, dtype=torch.int64)
        with warnings.catch_warnings(action="ignore"):  # Torch has deprecated these types.
            whole = torch.quantize_per_channel(rows, scales, zeros, 0, torch.qint8)
        known[member] = weight.clone(), bias, operators.linear_prepack(whole, bias)
    packed = known[member][2]
    if unit and torch.backends.quantized.engine in ("x86", "fbgemm"):
        with_scale = operators.linear_with_input_q_dq_qweight_dq_output_fp32
        return lambda x: with_scale(x, 1 / 127, 0, packed)
    return lambda x: operators.linear_dynamic(x, packed, True)


def has_int8() -> bool:
    try:
        for unit in (False, True):
            int8_layer(nn.Identity(), 0, torch.eye(4), 1, torch.ones(4), unit)(torch.eye(4))
    except (AttributeError, RuntimeError):
        return False
    return True
