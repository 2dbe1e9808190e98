"""What a built-in model tells `rlplatform export` about itself. Other models need none of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

# Whether a graph is being recorded, which cannot branch on values or on the size of the batch.
exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # since torch 2.7


@dataclass(frozen=True)
class Call:
    """The one call that an exported model has.

    An input is named after its argument, or as `argument/key` if that is a dict.
    """

    arguments: Mapping[str, Any]  # examples, by name and in order
    traced: Callable[..., Any]  # what is recorded
    source: Callable[..., Any]  # what it has to equal, in terms of the model's public members
    outputs: tuple[str, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by input
    any_resolution: Collection[str] = ()  # inputs [B, h, w, 3]
    about: Mapping[str, Any] = field(default_factory=dict)  # for model.json


class Portable(nn.Module, ABC):
    @abstractmethod
    def _exported_call(self) -> Call: ...
