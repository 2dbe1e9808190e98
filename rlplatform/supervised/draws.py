"""Random numbers that do not depend on how a batch is divided among ranks."""

from collections.abc import Callable

import torch
from torch import Tensor


class ShardedNoise:
    """Each call draws for all `total` examples, and returns the rows that `part` picks."""

    def __init__(
        self, seed: int, total: int, device: torch.device, part: Tensor | slice = slice(None)
    ) -> None:
        self._total, self._part = total, part
        self._source = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self._total, *shape, **self._source)[self._part]  # type: ignore[call-overload]

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self._total, *shape, **self._source)[self._part]  # type: ignore[call-overload]

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, (self._total, *shape), **self._source)[self._part]  # type: ignore[call-overload]

    def dropout(self, rate: float) -> Callable[[Tensor], Tensor]:
        """Dropout for tensors [B, ...], at a cost that does not grow with the ranks.

        One long mask is drawn for each size of tensor. An example takes a random stretch of it.
        """
        masks: dict[int, Tensor] = {}

        def drop(x: Tensor) -> Tensor:
            size = x[0].numel()
            starts = max(size, 4096)
            if size not in masks:
                masks[size] = (torch.rand(starts + size, **self._source) >= rate) / (1 - rate)  # type: ignore[call-overload]
            stretches = masks[size].to(x.dtype).unfold(0, size, 1)
            return x * stretches.index_select(0, self.integers(starts)).view(x.shape)

        return drop
