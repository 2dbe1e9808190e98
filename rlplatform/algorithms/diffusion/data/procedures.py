"""Annotated videos, whichever layout they were read from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["niv", "crosstask", "coin", "own", "synthetic"]
MOST_NAMES = 20_000  # of steps, and of tasks


class Step(NamedTuple):
    start: float  # in seconds
    end: float
    action: int


@dataclass(frozen=True)
class AnnotatedVideo:
    name: str
    task: int
    steps: list[Step]
    test: bool = False  # The dataset's own split says so.
    file: Path | None = None  # of its features or its frames, if it is there
    windows: list[list[Step]] | None = None  # from a window file, in place of `steps`
    in_minutes: list[Step] | None = None  # `steps`, if a spreadsheet has made 1:23 into 1:23:00


@dataclass(frozen=True)
class Procedures:
    kind: Kind
    tasks: list[str]
    actions: list[str]
    videos: list[AnnotatedVideo] = field(repr=False)
    features: Path | None = None  # the folder in which they were looked for
    embeddings: Path | None = None
