"""Lower-precision matrix products. Weights and all other operations stay in float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

NARROWEST = 64  # Narrower layers gain nothing from fewer bits.


@contextmanager
def tf32_if(precision: str, device: torch.device) -> Iterator[None]:
    """Kernels read this setting at launch, so it must be set around a graph and not inside it."""
    if precision != "tf32" or device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def bf16_if(precision: str) -> AbstractContextManager[Any]:
    return _WideProductsInBf16() if precision == "bf16" else nullcontext()


class _WideProductsInBf16(TorchFunctionMode):
    """Unlike autocast, this keeps narrow heads exact, so that different plans do not tie."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight = {F.linear: 1, torch.baddbmm: 2}.get(func)
        if func is F.conv2d or (weight and min(args[weight].shape[-2:]) >= NARROWEST):
            halved = (x.bfloat16() if isinstance(x, Tensor) else x for x in args)
            return func(*halved, **kwargs or {}).float()
        return func(*args, **kwargs or {})
