"""Making compiled.pt2: the same call as machine code, compiled ahead of time by AOTInductor."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlplatform.core.errors import InputError
from rlplatform.export import program
from rlplatform.nn.portable import Call

_OPTIONS = {
    "fallback_random": True,  # Noise comes from torch's generator, as it does in model.pt2.
    "size_asserts": False,
    "aot_inductor.check_lowerbound": False,  # Or its check of inputs would refuse a batch of one.
}


def require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except Exception:
        raise InputError(
            "--compiled needs a C++ compiler, and there is none. Install g++ or clang++, or name "
            "one in the variable CXX."
        ) from None


def to_bytes(model: nn.Module, call: Call) -> bytes:
    from torch._inductor import aoti_compile_and_package

    options: dict[str, Any] = _OPTIONS | {"cpp.threads": torch.get_num_threads()}
    package = io.BytesIO()
    aoti_compile_and_package(
        program.trace(model, call), package_path=package, inductor_configs=options
    )
    return package.getvalue()


def from_bytes(data: bytes) -> Callable[..., Any]:
    from torch._inductor import aoti_load_package

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "compiled.pt2")).write_bytes(data)
        return aoti_load_package(file)
