"""A stored dataset in any format. Opening one finds its episodes, but does not read them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlplatform.core.errors import printable
from rlplatform.core.spaces import Range, image_axes
from rlplatform.data.config import format_ranges

Columns = dict[str, np.ndarray]


class Unreadable(Exception):
    """A file is missing or damaged. `cause` completes a sentence that starts with its name."""

    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"{file} {cause}")
        self.file, self.cause = file, cause


@dataclass(frozen=True)
class Problem:
    file: Path
    cause: str
    episodes: tuple[int, ...] = ()  # empty if it concerns every episode
    column: str | None = None  # the one column or camera that it concerns, if there is one
    blocking: bool = False  # whether it makes those episodes, or that column, unusable


@dataclass(frozen=True)
class Clip:
    """What one camera saw in one episode."""

    files: tuple[Path, ...]
    count: int  # one for each frame, and perhaps one more for what followed the last action
    decode: Callable[[], Iterator[np.ndarray]]  # the pictures as they are stored, in order
    codec: str
    place: str = ""  # where it lies in a file that episodes share
    warnings: tuple[str, ...] = ()  # problems with its first file that do not stop its use


@dataclass(frozen=True)
class RecordedEpisode:
    """Frame t is an observation, the action then taken, and that action's outcome.

    A column of observations has one more row if the format keeps the final observation. `read`,
    `clip` and a clip's `decode` raise `Unreadable`.
    """

    index: int  # the dataset's own
    frames: int
    files: tuple[Path, ...]  # that hold its columns
    read: Callable[[], Columns]  # every column of numbers, without the cameras
    clip: Callable[[str], Clip]
    start: int = 0  # its first row, in a format where its number depends on how a file is cut
    task: str | None = None  # what was being done, in the dataset's words
    weight: float = 1.0  # how likely each of its frames is to be drawn, beside other episodes'
    by_policy: bool = False  # It is known that a policy acted, wherever no person took over.


@dataclass
class Dataset:
    root: Path
    format: str
    metadata: Path  # the file that declares the values below
    episodes: list[RecordedEpisode] = field(default_factory=list)  # those present, by index
    cameras: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    fps: float | None = None
    tasks: list[str] = field(default_factory=list)
    joints: dict[str, list[str]] = field(default_factory=dict)  # the names of a column's values
    states: list[str] | None = None  # the columns observed by default, if the format says which
    masks: dict[str, list[int]] = field(default_factory=dict)  # named sets of episodes
    declared: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)  # shape, dtype
    declared_std: dict[str, float] = field(default_factory=dict)  # of a camera, from 0 to 1
    action_bounds: tuple[list[float], list[float]] | None = None
    discrete: bool = False
    categories: dict[str, tuple[int, int]] = field(default_factory=dict)  # the first and the last
    ranges: dict[str, Range] = field(default_factory=dict)  # of a camera, as the metadata has it
    given_ranges: dict[str, Range] = field(default_factory=dict)  # from dataset.picture_range
    own_channels: set[str] = field(default_factory=set)  # cameras that are not to be made RGB


def is_camera(name: str, shape: tuple[int, ...], dtype: str) -> bool:
    """Whether a column holds pictures. One that is no observation does only if it is uint8."""
    observed = not name.startswith(("action", "info", "next"))
    return bool(image_axes(shape, dtype)) and (observed or dtype == "uint8")


def rows_differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Which rows differ by more than storing them in the coarser of the two types would explain."""
    types = [np.finfo(each.dtype) for each in (one, other) if each.dtype.kind == "f"]
    relative = max([1e-5, *(float(each.eps) for each in types)])
    absolute = 1e-7 if relative > 1e-5 else 1e-8
    close = np.isclose(one, other, relative, absolute, equal_nan=True)
    return ~close.all(tuple(range(1, close.ndim)))


def describe(problems: Iterable[Problem], root: Path) -> list[str]:
    """A sentence for each cause, with its files and episodes. The blocking ones come first."""
    groups = defaultdict(list)
    for problem in problems:
        groups[not problem.blocking, problem.column, problem.cause].append(problem)
    sentences = []
    for (_, column, cause), group in sorted(groups.items(), key=lambda item: item[0][0]):
        files = list(dict.fromkeys(_relative(problem.file, root) for problem in group))
        others = files[1:] if len(files) <= 3 else [files[1], f"{len(files) - 2} more files"]
        episodes = sorted({index for problem in group for index in problem.episodes})
        subject = ", ".join(filter(None, [name_episodes(episodes) if episodes else "", column]))
        sentence = f"{subject}: {files[0]} {cause}." if subject else f"{files[0]} {cause}."
        sentences.append(sentence + (f" The same for {' and '.join(others)}." if others else ""))
    return list(map(printable, sentences))


def name_episodes(indices: Sequence[int]) -> str:
    noun = "episode" if len(indices) == 1 else "episodes"
    return f"{noun} {as_ranges(indices, most=12)}"


def as_ranges(indices: Iterable[int], most: int | None = None) -> str:
    """Write indices as `0-3,7`, the form that `dataset.episodes` and `dataset.exclude` take."""
    words = format_ranges((index, index) for index in indices)
    return ",".join(words[:most]) + (",..." if most and len(words) > most else "")


def _relative(file: Path, root: Path) -> str:
    return str(file.relative_to(root) if file != root and file.is_relative_to(root) else file)
