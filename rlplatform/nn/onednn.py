"""Wide matrix products on a CPU through oneDNN, a library that comes with torch.

Torch's own products use MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it there,
and is then up to twice as fast. The results differ only in their rounding.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

NARROWEST = 256  # In a model with no layer this wide, choosing a library costs more than it saves.
SMALLEST = 2**23  # multiplications in a product that is worth the detour


@cache
def has_onednn() -> bool:
    """Whether oneDNN's product is available, with AVX-512."""
    known = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return known and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with no gradient. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def fastest_products(model: nn.Module) -> Callable[[], AbstractContextManager[Any]]:
    """What to compute this model's loss within. Its gradients then use the same library."""
    weights = [x for x in model.parameters() if x.is_cpu and x.ndim > 1]
    wide = any(sorted(x.shape)[-2] >= NARROWEST for x in weights)
    return _ProductsInOneDnn if wide and _outruns_mkl() else nullcontext


def _outruns_mkl() -> bool:
    return has_onednn() and torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")


class _ProductsInOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return _linear_with_gradient(*args)
        if func is torch.baddbmm and not kwargs and args[0].shape[:-1] == (len(args[1]), 1):
            biases, xs, weights = args[0][:, 0], args[1], args[2].mT  # those of an ensemble
            if _suits(xs[0], weights[0], biases[0]):
                return torch.stack(list(map(_linear_with_gradient, xs, weights, biases)))
        return func(*args, **kwargs or {})


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    plain = not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
    layer = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    large = x.numel() * len(weight) >= SMALLEST
    return plain and layer and large and x.is_cpu and x.dtype == weight.dtype == torch.float32


def _linear_with_gradient(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is given only whole matrices or their transposes, and no other view."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    rows = _Product.apply(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias)
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], len(weight))


class _Product(torch.autograd.Function):
    """y = x·Wᵀ + b, for x [N, inputs] and W [outputs, inputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _Product.apply(gradient, weight.T, None) if for_x else None,
            _Product.apply(gradient.T, x.T, None) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
