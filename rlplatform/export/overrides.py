"""Temporary overrides of torch functions, which make a model exportable to ONNX and checkable."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class RecordNoise(TorchFunctionMode):
    """Records what `torch.randn` and `torch.randn_like` draw."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.randn, torch.randn_like):
            self.draws.append(result.clone())
        return result

    def array(self, batch: int) -> Tensor:
        """All draws as one array [B, N], each flattened and in the order that they were made."""
        flat = (draw.reshape(batch, draw.numel() // batch).float() for draw in self.draws)
        return torch.cat([torch.zeros(batch, 0), *flat], 1)


class ReplayNoise(TorchFunctionMode):
    """Makes those two functions return successive columns of such an array."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._noise, self._used = noise, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn_like:
            like = args[0] if args else kwargs["input"]
            return self._next(like.shape).to(kwargs.get("dtype") or like.dtype)
        if func is torch.randn:
            shape = args[0] if args and isinstance(args[0], list | tuple) else args
            return self._next(shape or kwargs["size"]).to(kwargs.get("dtype") or torch.float32)
        return func(*args, **kwargs)

    def _next(self, shape: Any) -> Tensor:
        start, self._used = self._used, self._used + math.prod(shape[1:])
        return self._noise[:, start : self._used].reshape(*shape)


class MatmulResize(TorchFunctionMode):
    """Turns antialiased bilinear resizing into two matrix products, which any runtime has."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        antialiased = func is F.interpolate and kwargs["antialias"] and kwargs["size"]
        if not antialiased or kwargs["mode"] != "bilinear" or kwargs["align_corners"]:
            return func(*args, **kwargs)
        x, size = args[0], kwargs["size"]
        height, width = (size, size) if isinstance(size, int) else size
        x = x @ _filter(x.shape[3], width).T.to(x.dtype)
        return _filter(x.shape[2], height).to(x.dtype) @ x


def _filter(before: int, after: int) -> Tensor:
    """Weights [after, before]: a triangle at each new pixel, as wide as the larger pixel size."""
    old, new = (torch.arange(side).float() + 0.5 for side in (before, after))
    scale = (old[-1] + 0.5) / after  # This stays a tensor, since `before` may be symbolic.
    weights = (1 - (old - scale * new[:, None]).abs() / scale.clamp(min=1.0)).clamp(min=0.0)
    return weights / weights.sum(1, keepdim=True)


class StableTopK(TorchFunctionMode):
    """Makes `topk` take the first of equal values, as ONNX does. Torch may take any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
