"""Operators that ONNX defines in another way than torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class ResizingByProducts(TorchFunctionMode):
    """Turns antialiased bilinear resizing into two matrix products, which any runtime has."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        antialiased = function is F.interpolate and kwargs["antialias"] and kwargs["size"]
        if not antialiased or kwargs["mode"] != "bilinear" or kwargs["align_corners"]:
            return function(*args, **kwargs)
        x, size = args[0], kwargs["size"]
        height, width = (size, size) if isinstance(size, int) else size
        return _filter(x.shape[2], height).to(x.dtype) @ (
            x @ _filter(x.shape[3], width).T.to(x.dtype)
        )


def _filter(before: int, after: int) -> Tensor:
    """[after, before]: a triangle at each new pixel, as wide as the larger of the two pixels."""
    old, new = (torch.arange(side).float() + 0.5 for side in (before, after))
    scale = (old[-1] + 0.5) / after  # A tensor, since `before` may be left open.
    weights = (1 - (old - scale * new[:, None]).abs() / scale.clamp(min=1.0)).clamp(min=0.0)
    return weights / weights.sum(1, keepdim=True)


class FirstOfEquals(TorchFunctionMode):
    """Makes `topk` take the first of equal values, as ONNX does. Torch may take any."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_topk if function in (torch.topk, Tensor.topk) else function)(*args, **kwargs or {})


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
