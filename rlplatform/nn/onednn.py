"""Wide matrix products on a CPU through oneDNN, a library that comes with torch.

Torch's own products use MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it there,
and is then up to twice as fast. The results differ only in their rounding.
"""

from collections.abc import Callable, Sequence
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
    return has_onednn() and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")


class _ProductsInOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.baddbmm) and not kwargs and _is_ordinary(args):
            if func is F.linear and _suits(*args):
                return _linear_with_gradient(*args)
            if func is torch.baddbmm and _is_ensemble(*args):
                biases, xs, weights = args[0][:, 0], args[1], args[2].mT
                if _suits(xs[0], weights[0], biases[0]):
                    return torch.stack(list(map(_linear_with_gradient, xs, weights, biases)))
        return func(*args, **kwargs or {})


def _is_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are dense float32, and no part of torch expects to see its own product."""
    if (
        torch.compiler.is_compiling()
        or not torch.backends.mkldnn.enabled
        or torch.is_autocast_enabled("cpu")
        or torch._C._len_torch_dispatch_stack()  # as when a graph is traced
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        # Activation checkpointing computes a layer again later, and would mix the two products up.
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    ):
        return False
    return all(
        type(x) in (Tensor, nn.Parameter)
        and (x.is_cpu, x.dtype, x.layout, x.is_nested)
        == (True, torch.float32, torch.strided, False)
        for x in tensors
        if x is not None
    )


def _is_ensemble(biases: Tensor, xs: Tensor, weights: Tensor) -> bool:
    """Whether they are [E, 1, outputs], [E, N, inputs] and [E, inputs, outputs]."""
    return xs.ndim == 3 and len(xs) == len(weights) > 0 and biases.shape[:-1] == (len(xs), 1)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    layer = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return layer and x.numel() * len(weight) >= SMALLEST


def _linear_with_gradient(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is given only whole matrices or their transposes, and no other view."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    rows = _Product.apply(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias)
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], len(weight))


class _Product(torch.autograd.Function):
    """y = x·Wᵀ + b, for x [N, inputs] and W [outputs, inputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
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
