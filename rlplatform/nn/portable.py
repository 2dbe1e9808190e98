"""How a model can describe its own exported call. Without this, `forward` is exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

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
