"""The two sides of a fit: the columns, slices and cameras that settings name, and the target."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces, image_axes
from rlplatform.data import stats as roles
from rlplatform.data.dataset import Columns
from rlplatform.data.stats import DatasetStats, named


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
        return self.name + f"[{':'.join(ends)}]" * any(ends)


Sources = tuple[Source, ...]


def joined(sources: Sources, columns: Columns) -> np.ndarray:
    """[T, n], for as many rows as all the sources have."""
    rows = min(len(columns[source.name]) for source in sources)
    return np.concatenate([source.take(columns[source.name][:rows]) for source in sources], 1)


@dataclass(frozen=True)
class Target:
    """What a dataset has to fit."""

    name: str
    spaces: Spaces
    stored: bool  # They are a trained model's, so its inputs, crops and sizes are settled.
    rates: tuple[float, ...] = ()  # steps a second, by each of the ways that it says so
    action_repeat: int | None = None  # None without an environment
    whole: Spaces | None = None  # the environment's own, if a stored model has less


def as_input(survey: DatasetStats, name: str, sources: Sources) -> Input:
    """What the sources hold, as an input called `name`."""
    path = () if name in ("observation", "observations") else (name,)
    if name.startswith("observations/"):  # a key of one of Minari's nested observations
        path = (name.removeprefix("observations/"),)
    first = sources[0].name
    if camera := survey.cameras.get(first):
        return Input(
            path, "image", camera.shape, "uint8", image_axes(camera.shape, "uint8") or "", 0, 255
        )
    if sources != (Source(first),):
        return Input(path, "state", (len(extremes(survey, sources)[0]),), "float32")
    if ends := survey.dataset.categories.get(first):
        return Input(path, "category", (), "int64", low=ends[0], high=ends[1])
    return Input(path, "state", survey.columns[first].shape or (1,), "float32")


def find_sources(survey: DatasetStats, texts: Iterable[str], key: str) -> Sources:
    dataset, sources = survey.dataset, []
    names = list(dict.fromkeys([*survey.columns, *dataset.cameras, *dataset.declared]))
    for text in texts:
        part = re.fullmatch(r"(.+)\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]", text.strip())
        name = named(part[1] if part else text, names, key)
        if name not in survey.columns and name not in survey.cameras:
            survey.refuse_faults([name])
        ends = [None if end is None else int(end) for end in part.groups()[1:]] if part else []
        sources.append(Source(name, *ends))
        if name in survey.cameras:
            continue
        size = math.prod(survey.columns[name].shape)
        if not range(size)[slice(*ends or [None])] or any(abs(end or 0) > size for end in ends):
            raise InputError(f"{key} is {text}, and {name} has {size} value(s). Slice within them.")
    if any(each.name in survey.cameras for each in sources) and sources != [Source(name)]:
        raise InputError(f"{key} slices or joins a camera. Give it alone, and use dataset.crop.")
    return tuple(sources)


def find_scalar(
    survey: DatasetStats, given: str | None, key: str, usual: Sequence[str]
) -> str | None:
    names = {*survey.columns, *survey.dataset.declared}
    text = given or next((name for name in usual if name in names), None)
    if text is None or not (key or text in survey.columns):
        return None
    (source,) = find_sources(survey, [text], key)
    column = survey.columns.get(source.name)
    if column and math.prod(column.shape) == 1:
        return source.name
    if key:
        raise InputError(f"{key} needs one number a frame, and {text} has more. Name another.")
    return None


def extremes(survey: DatasetStats, sources: Sources) -> np.ndarray:
    """[2, n]: the least and the greatest of each element."""
    columns = {s.name: survey.columns[s.name] for s in sources}
    return joined(sources, {name: np.stack([c.low, c.high]) for name, c in columns.items()})


def contents(survey: DatasetStats) -> str:
    found = survey.columns | survey.cameras
    shown = (name for name in found if name not in roles.BOOKKEEPING)
    return ", ".join(f"{name} {list(found[name].shape)}" for name in shown) or "no columns"
