"""Labelled frames, and which of their classes is the success."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlplatform.algorithms.classifier.config import LabelledConfig
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data.stats import named

_SUCCESS = r"success(ful|es)?|succeeded|positives?|pos|yes|true|done|good"
_NOT = r"(not|no|non|un)[ _-]?"
Classes = tuple[tuple[str, ...], int]  # their names, and the position of the success


@dataclass(frozen=True)
class Examples:
    """N frames, with each episode's together and in order."""

    fingerprint: str
    cameras: tuple[Input, ...]  # each with its `size`
    frames: tuple[Path, ...]  # the cache's entry for each camera
    classes: tuple[str, ...]
    success: int
    label: np.ndarray  # [N], the class's position in `classes`
    episode: np.ndarray  # [N]
    frame: np.ndarray  # [N], within the episode
    files: tuple[str, ...] = ()  # of pictures, which have no order in time

    def caption(self, example: int) -> str:
        place = f"episode {self.episode[example]}, frame {self.frame[example]}"
        return self.files[example] if self.files else place


def in_order(
    found: tuple[str, ...],
    label: np.ndarray,
    known: Classes | None,
    settings: LabelledConfig,
    numbers: bool,
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """The classes, the success among them, and the labels by their positions."""
    if not known:
        return found, _success(found, settings.success, numbers), label
    if unknown := [name for name in found if name not in known[0]]:
        raise InputError(
            f"The data has the class {unknown[0]}, and the model knows {', '.join(known[0])}. "
            "Label it with those."
        )
    return *known, np.array([known[0].index(name) for name in found])[label]


def _success(classes: Sequence[str], given: str | None, numbers: bool) -> int:
    """A wrong guess would have an agent paid for failure, so names have to be plain."""
    if given is not None:
        flag = {"true": "1", "false": "0"}.get(given.lower()) if numbers else None
        return classes.index(named(flag or given, classes, "dataset.success"))
    if numbers or all(name.isdecimal() for name in classes):
        return len(classes) - 1
    names = [re.sub(r"^[\d\W_]+", "", name.lower()) for name in classes]
    plain = [
        position
        for position, name in enumerate(names)
        if re.fullmatch(_SUCCESS, name)
        or any(re.fullmatch(_NOT + re.escape(name), x) for x in names)
    ]
    if len(plain) != 1:
        raise InputError(
            f"Which of {', '.join(classes)} is the success? Say so, as in "
            f"dataset.success={classes[0]}."
        )
    return plain[0]
