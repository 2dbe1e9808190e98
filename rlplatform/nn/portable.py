"""How a model can describe its own exported call. Without this, `forward` is exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

# True while a graph is traced, when code cannot branch on values or on the batch size.
exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # since torch 2.7


@dataclass(frozen=True)
class Call:
    """The one call that an exported model has.

    An input is named after its argument, or as `argument/key` if that is a dict.
    """

    arguments: Mapping[str, Any]  # examples, by name and in order
    traced: Callable[..., Any]  # the function that is exported
    source: Callable[..., Any]  # the model's public call, which the export is checked against
    outputs: tuple[str, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by input
    any_resolution: Collection[str] = ()  # picture inputs [B, h, w, 3] of any height and width
    about: Mapping[str, Any] = field(default_factory=dict)  # for model.json


class Portable(nn.Module, ABC):
    @abstractmethod
    def _exported_call(self) -> Call: ...


def finite_rows(first: Tensor, *others: Tensor) -> Tensor:
    """Which rows [B] are free of NaN and infinity in every one of these batches."""
    finite = torch.ones(first.shape[0], dtype=torch.bool, device=first.device)
    for x in (first, *others):
        if x.is_floating_point():
            finite = finite & x.isfinite().reshape(x.shape[0], -1).all(1).to(first.device)
    return finite


def fail_unless(valid: Tensor, output: Tensor, message: str) -> Tensor:
    """Make an export raise an error, and return no `output` [B, ...], if a row is not `valid`."""
    torch._assert_async(valid.all(), message)
    # ONNX has no assertions, but its runtime refuses to read a row beyond the last.
    rows = torch.arange(output.shape[0], device=output.device)
    return output.index_select(0, torch.where(valid, rows, output.shape[0]))
