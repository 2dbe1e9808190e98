"""The columns, slices and cameras that settings name, and the model that they have to fit."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces
from rlplatform.data.dataset import Columns
from rlplatform.data.stats import BOOKKEEPING, DatasetStats, named


@dataclass(frozen=True)
class Source:
    """A column or a camera, or a slice of a column."""

    name: str
    start: int | None = None
    stop: int | None = None

    def take(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), -1)[:, self.start : self.stop]

    def __str__(self) -> str:
        ends = ["" if end is None else str(end) for end in (self.start, self.stop)]
        return f"{self.name}[{':'.join(ends)}]" if any(ends) else self.name


Sources = tuple[Source, ...]


def joined(sources: Sources, columns: Columns) -> np.ndarray:
    """Join the sources into one [T, n] array, with as many rows as the shortest has."""
    rows = min(len(columns[source.name]) for source in sources)
    return np.concatenate([source.take(columns[source.name][:rows]) for source in sources], 1)


@dataclass(frozen=True)
class Target:
    """What a dataset has to fit."""

    name: str
    spaces: Spaces
    stored: bool  # The spaces are a trained model's, so inputs, crops and sizes cannot change.
    rates: tuple[float, ...] = ()  # the steps per second that the environment declares
    action_repeat: int | None = None  # None without an environment
    whole: Spaces | None = None  # the environment's own spaces, if a stored model uses part


def as_input(stats: DatasetStats, name: str, sources: Sources) -> Input:
    """What the sources hold, as an input called `name`."""
    path = () if name in ("observation", "observations") else (name,)
    if name.startswith("observations/"):  # a key of one of Minari's nested observations
        path = (name.removeprefix("observations/"),)
    first = sources[0].name
    if first in stats.cameras:
        return replace(stats.picture(first), path=path)
    if sources != (Source(first),):
        return Input(path, "state", (len(extremes(stats, sources)[0]),), "float32")
    if ends := stats.dataset.categories.get(first):
        return Input(path, "category", (), "int64", low=ends[0], high=ends[1])
    return Input(path, "state", stats.columns[first].shape or (1,), "float32")


def find_sources(stats: DatasetStats, texts: Iterable[str], key: str) -> Sources:
    dataset, sources = stats.dataset, []
    names = list(dict.fromkeys([*stats.columns, *dataset.cameras, *dataset.declared]))
    for text in texts:
        part = re.fullmatch(r"(.+)\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]", text.strip())
        name = named(part[1] if part else text, names, key)
        if name not in stats.columns and name not in stats.cameras:
            stats.refuse_faults([name])
        ends = [None if end is None else int(end) for end in part.groups()[1:]] if part else []
        sources.append(Source(name, *ends))
        if name in stats.cameras:
            continue
        size = math.prod(stats.columns[name].shape)
        if not range(size)[slice(*ends or [None])] or any(abs(end or 0) > size for end in ends):
            raise InputError(f"{key} is {text}, and {name} has {size} value(s). Slice within them.")
    if any(each.name in stats.cameras for each in sources) and sources != [Source(name)]:
        raise InputError(f"{key} slices or joins a camera. Give it alone, and use dataset.crop.")
    return tuple(sources)


def find_scalar(
    stats: DatasetStats, given: str | None, key: str, usual: Sequence[str]
) -> str | None:
    names = {*stats.columns, *stats.dataset.declared}
    text = given or next((name for name in usual if name in names), None)
    if text is None or not (key or text in stats.columns):
        return None
    (source,) = find_sources(stats, [text], key)
    column = stats.columns.get(source.name)
    if column and math.prod(column.shape) == 1:
        return source.name
    if key:
        raise InputError(f"{key} needs one number a frame, and {text} has more. Name another.")
    return None


def extremes(stats: DatasetStats, sources: Sources) -> np.ndarray:
    """[2, n]: the least and the greatest of each element."""
    columns = {s.name: stats.columns[s.name] for s in sources}
    return joined(sources, {name: np.stack([c.low, c.high]) for name, c in columns.items()})


def contents(stats: DatasetStats) -> str:
    found = stats.columns | stats.cameras
    shown = (name for name in found if name not in BOOKKEEPING)
    return ", ".join(f"{name} {list(found[name].shape)}" for name in shown) or "no columns"
