"""Copies to a device that the host does not wait for."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def send(x: Tensor, device: torch.device) -> Tensor:
    return pin(x).to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def pin(x: Tensor) -> Tensor:
    """A copy in pinned memory. `pin_memory` keeps the strides, and so fails on an expanded view."""
    return x.contiguous().pin_memory()


class Upload:
    """Nested arrays [batches, ...] for a device. On CUDA, the copy overlaps with running work."""

    def __init__(self, arrays: Any, device: torch.device) -> None:
        self._held, self._device = arrays, device
        if device.type == "cuda":
            with torch.cuda.stream(stream := _copying(device)):
                self._held = tree_map(lambda x: _pinned(x).to(device, non_blocking=True), arrays)
            self._copied = stream.record_event()

    def batch(self, k: int) -> Any:
        if self._device.type != "cuda":
            # Copy, since Ray's arrays are read-only and memory alignment can change the last bit.
            return tree_map(lambda x: torch.tensor(x[k], device=self._device), self._held)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_event(self._copied)
        for x in tree_leaves(self._held):
            x.record_stream(computing)  # Or its memory could go to the next copy while in use.
        return tree_map(lambda x: x[k].clone(), self._held)  # Compiled kernels assume alignment.


@cache
def _copying(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned(array: np.ndarray) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned
