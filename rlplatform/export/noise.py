"""A model's normal draws as one array [B, N]: each draw flattened, side by side and in order."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Noted(TorchFunctionMode):
    """Keeps what `torch.randn` and `torch.randn_like` draw."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.randn, torch.randn_like):
            self.draws.append(result.clone())
        return result

    def array(self, batch: int) -> Tensor:
        flat = (draw.reshape(batch, draw.numel() // batch).float() for draw in self.draws)
        return torch.cat([torch.zeros(batch, 0), *flat], 1)


class Supplied(TorchFunctionMode):
    """Answers those two functions from such an array."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._noise, self._used = noise, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.randn_like:
            like = args[0] if args else kwargs["input"]
            return self._next(like.shape).to(kwargs.get("dtype") or like.dtype)
        if function is torch.randn:
            shape = args[0] if args and isinstance(args[0], list | tuple) else args
            return self._next(shape or kwargs["size"]).to(kwargs.get("dtype") or torch.float32)
        return function(*args, **kwargs)

    def _next(self, shape: Any) -> Tensor:
        start, self._used = self._used, self._used + math.prod(shape[1:])
        return self._noise[:, start : self._used].reshape(*shape)
