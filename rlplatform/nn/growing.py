"""Making room in trained weights for more inputs, outputs or tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor


def widen(x: Tensor, axis: int, old: Sequence[int], new: Sequence[int], fill: float = 0) -> Tensor:
    """Along `axis`, x has parts of the `old` sizes. Fill each up to its `new` size."""
    parts = []
    for part, size in zip(x.movedim(axis, 0).split(list(old)), new, strict=True):
        parts += [part, part.new_full((size - len(part), *part.shape[1:]), fill)]
    return torch.cat(parts).movedim(0, axis)


def with_means(table: Tensor, known: Sequence[int], rows: int) -> Tensor:
    """`table`, filled up to so many `rows` with the mean of those that are `known`."""
    return torch.cat([table, table[list(known)].mean(0).expand(rows - len(table), -1)])
