"""Random numbers that do not depend on how a batch is divided among ranks."""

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
