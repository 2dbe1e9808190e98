"""From the `device` setting to a device that is really there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlplatform.errors import InputError


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = setting.partition(":")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device is {setting}, but torch {torch.__version__} sees {count} CUDA devices here. "
            "Use device=auto or device=cpu, or check the driver and torch's build."
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("device is mps, but this machine has none. Use device=auto or device=cpu.")
    return torch.device(kind, int(index)) if index else torch.device(kind)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
