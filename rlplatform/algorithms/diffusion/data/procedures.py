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
    test: bool = False  # True if a public dataset lists it in its test split
    file: Path | None = None  # its features or its video, if that file exists
    windows: list[list[Step]] | None = None  # read from a window file, and used instead of `steps`
    in_minutes: list[Step] | None = None  # `steps`, assuming a spreadsheet turned 1:23 into 1:23:00


@dataclass(frozen=True)
class Procedures:
    kind: Kind
    tasks: list[str]
    actions: list[str]
    videos: list[AnnotatedVideo] = field(repr=False)
    features: Path | None = None  # the folder that was searched for features
    embeddings: Path | None = None
