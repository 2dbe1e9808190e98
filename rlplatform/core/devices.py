"""Turning the `device` setting into a torch device that works."""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from rlplatform.core.errors import InputError

log = logging.getLogger(__name__)
DEVICE_FILES, PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")
OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA


def named_device(setting: str) -> torch.device:
    """Return the device without checking that it exists, since it may be on another node."""
    if setting == "auto":
        setting = _automatic()
    kind, _, index = setting.partition(":")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def choose_device(setting: str) -> torch.device:
    """Return the device, once it is known that this process can compute on it."""
    device = named_device(setting)
    if device.type == "cuda":
        if problem := cuda_problem(device.index or 0):
            raise InputError(f"device is {setting}, but {problem} Or set device=cpu.")
        avoid_triton()
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("device is mps, but this machine has none. Use device=auto or device=cpu.")
    return device


def cuda_problem(index: int = 0) -> str | None:
    """Why torch cannot use this CUDA device, and what to do about it. None if it can."""
    build, cuda = f"torch {torch.__version__}", torch.version.cuda
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA. Install a CUDA build of torch."
    with warnings.catch_warnings(action="ignore"):  # Torch warns of the same faults.
        # Unlike this call, `device_count` also counts the cards whose driver is too old.
        if not torch.cuda.is_available():
            if not has_nvidia_card():
                return f"{build} sees no CUDA device here. Check CUDA_VISIBLE_DEVICES."
            driver = driver_for(str(cuda))
            return (
                f"{build} cannot start CUDA {cuda} on this machine's GPU. That needs {driver}, "
                "with libcuda.so.1 on the library path. `rlplatform doctor` says which is missing."
            )
        if index >= (count := torch.cuda.device_count()):
            return f"{build} sees {count} CUDA device(s) here. Use cuda:{count - 1} at most."
        major, minor = torch.cuda.get_device_capability(index)
    if cuda and not has_kernels(torch.cuda.get_arch_list(), major, minor):
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name(index)}, whose compute "
            f"capability is {major}.{minor}. Install a build of torch for that card: one for CUDA "
            "12.6 if it is older than Turing (7.5), and the newest otherwise."
        )
    return None


def driver_for(cuda: str) -> str:
    oldest = OLDEST_DRIVERS.get(cuda.partition(".")[0])
    return f"NVIDIA's driver {oldest} or later" if oldest else "a recent driver"


def has_kernels(architectures: Sequence[str], major: int, minor: int) -> bool:
    """Machine code (`sm_80`) runs within its generation, and PTX (`compute_80`) in later ones."""
    for each in architectures:
        kind, _, number = each.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def has_nvidia_card() -> bool:
    """Whether this process has been given a card, whether or not torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    given = any(os.access(file, os.R_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))
    return (
        given or any(map(_lacks_a_driver, PCI_DEVICES.glob("*"))) or torch.cuda.device_count() > 0
    )


def _lacks_a_driver(pci: Path) -> bool:
    """Whether this is a card of NVIDIA's with no driver of theirs, and so with no device file."""
    with suppress(OSError):
        vendor, kind = ((pci / name).read_text().strip() for name in ("vendor", "class"))
        is_a_card = vendor == "0x10de" and kind.startswith("0x03")
        return is_a_card and (pci / "driver").resolve().name != "nvidia"
    return False


def avoid_triton() -> None:
    """Keep uncompiled code on torch's own kernels.

    Torch 2.13 and later give an outer product in `bmm` to Triton, which needs a C compiler. The
    backward pass of a Q ensemble has such a product. `torch.compile` still uses Triton.
    """
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False


def _automatic() -> str:
    if not (problem := cuda_problem()):
        return "cuda"
    if has_nvidia_card():
        _warn_once(problem)
    return "cpu"


@cache
def _warn_once(problem: str) -> None:
    log.warning("This machine has a GPU, and device=auto uses the CPU instead, because %s", problem)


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
