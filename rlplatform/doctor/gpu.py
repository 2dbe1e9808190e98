"""The check of the GPU: its driver, each card, and the operations that only a GPU has."""

import ctypes
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import torch

from rlplatform.core import devices
from rlplatform.core.errors import first_line
from rlplatform.doctor.finding import Finding
from rlplatform.nn.layers import EnsembleLinear
from rlplatform.nn.transfer import send

LIBRARY = "libcuda.so.1"
# GKE, WSL and NixOS put the driver in these, and may leave them out of the library path.
LIBRARY_FOLDERS = ("/usr/local/nvidia/lib64", "/usr/lib/wsl/lib", "/run/opengl-driver/lib")


def gpu(storage: str) -> Iterator[Finding]:
    if not (torch.cuda.is_available() or devices.has_nvidia_card()):
        mps = torch.backends.mps.is_available()
        hint = "device=mps uses Apple's GPU, and is untested." if mps else None
        yield Finding("note", "No NVIDIA GPU is visible, so runs use the CPU.", hint)
        return
    if torch.version.cuda:
        yield (found := driver(torch.version.cuda))
        if found.status == "problem":
            return
    working = []
    for index in range(torch.cuda.device_count() or 1):
        if problem := devices.cuda_problem(index):
            yield Finding("problem", f"cuda:{index} cannot be used, because {problem}")
            continue
        card = torch.cuda.get_device_properties(index)
        about = f"compute capability {card.major}.{card.minor}, {card.total_memory / 1e9:.0f} GB"
        yield Finding("ok", f"cuda:{index} is a {card.name} ({about}).")
        working.append(index)
    if working:
        yield operations(devices.choose_device(f"cuda:{working[0]}"))
        yield triton()


def driver(cuda: str) -> Finding:
    """Whether the driver's library loads, and runs the version of CUDA that torch was built for."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        remedy = "Install NVIDIA's driver. Start a container with NVIDIA's runtime, or --gpus all."
        if folder := next((x for x in LIBRARY_FOLDERS if Path(x, LIBRARY).exists()), None):
            remedy = f"Add {folder} to LD_LIBRARY_PATH."
        return Finding("problem", f"There is a GPU, but {LIBRARY} cannot be loaded.", remedy)
    library.cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    major, minor = number.value // 1000, number.value % 1000 // 10
    message = f"The driver runs CUDA up to {major}.{minor}, and torch was built for {cuda}."
    if major >= int(cuda.partition(".")[0]):
        return Finding("ok", message)
    remedy = f"Install {devices.driver_for(cuda)}, or a build of torch for CUDA {major}."
    return Finding("problem", message, remedy)


def operations(device: torch.device) -> Finding:
    """The two operations that differ most from the CPU's. An error in either is the finding."""
    grey = torch.rand(2, 1, 4, 4).expand(-1, 3, -1, -1)
    torch.testing.assert_close(send(grey, device).cpu(), grey)
    layer, x = EnsembleLinear(2, 8, 1).to(device), torch.ones(2, 4, 8, device=device)
    layer(x.requires_grad_()).sum().backward()  # Torch would give this outer product to Triton.
    torch.testing.assert_close(x.grad, layer.weight.mT.expand_as(x), rtol=1e-2, atol=1e-3)
    return Finding("ok", "A copy from pinned memory and a Q head's backward pass are right.")


def triton() -> Finding:
    try:
        import_module("triton.runtime").driver.active.get_current_target()  # This compiles C.
    except Exception as error:
        message = f"Triton does not start ({first_line(error)}). Only compile=true needs it."
        return Finding("note", message, "On Debian and Ubuntu, run: apt install g++ python3-dev")
    return Finding("ok", "Triton starts, so compile=true can use it.")
