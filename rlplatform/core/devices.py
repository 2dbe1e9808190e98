"""Turning the `device` setting into a torch device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlplatform.core.errors import InputError


def named_device(setting: str) -> torch.device:
    """Return the device without checking that it exists, since it may be on another node."""
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = setting.partition(":")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def choose_device(setting: str) -> torch.device:
    kind = (device := named_device(setting)).type
    if kind == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device is {setting}, but torch {torch.__version__} sees {count} CUDA devices here. "
            "Use device=auto or device=cpu, or check the driver and torch's build."
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("device is mps, but this machine has none. Use device=auto or device=cpu.")
    return device


def gpu_share(gpus: float, count: int) -> float:
    """An equal share for each of `count` workers, rounded down to Ray's smallest unit."""
    return math.floor(1e4 * gpus / count) / 1e4


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
