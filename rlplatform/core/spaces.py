"""What an agent sees and does, described without Gymnasium so that a stored model needs none."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from rlplatform.core.errors import InputError, brief, suggest

_SMALLEST_SIDE = 8  # A smaller array is a table of numbers, whatever its type.
USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))  # of pictures, from black to white
Range = tuple[float, float]


@dataclass(frozen=True)
class Input:
    """One array of an observation."""

    path: tuple[str | int, ...]  # its keys and indices in a nested observation, if any
    kind: Literal["state", "category", "image"]
    shape: tuple[int, ...]
    dtype: str
    axes: str = ""  # of an image, from k (stacked frames), c, h and w
    low: float = 0  # an image's black, or the first category
    high: float = 0  # an image's white, or the last category
    crop: tuple[int, int, int, int] | None = None  # the top, left, height and width that are kept
    size: tuple[int, int] | None = None  # the height and width after cropping and resizing

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path)) or "observation"

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """An image's channels, over all stacked frames, and its height and width."""
        size = {"k": 1, "c": 1} | dict(zip(self.axes.split(), self.shape, strict=True))
        return size["k"] * size["c"], size["h"], size["w"]

    @property
    def holds_crop(self) -> bool:
        top, left, height, width = self.crop or (0, 0, 0, 0)
        return top + height <= self.picture_shape[1] and left + width <= self.picture_shape[2]

    def pick(self, observation: Any) -> Any:
        """This input's array, from a nested observation or from a flat dict of names."""
        if isinstance(observation, Mapping) and self.name in observation:
            return observation[self.name]
        try:
            for key in self.path:
                observation = _member(observation, key)
        except (LookupError, TypeError):
            raise InputError(
                f"The observation has no {self.name!r}. Give every key of the observation space."
            ) from None
        return observation


@dataclass(frozen=True)
class Position:
    """The values of an observation that say where the arm is, in the units of its actions."""

    state: Input
    indices: tuple[int, ...]
    guessed: bool = False

    def read(self, observation: Any) -> np.ndarray:
        return np.asarray(self.state.pick(observation), float).ravel()[list(self.indices)]


def _member(group: Any, key: str | int) -> Any:
    """A dataset has one name, such as `arm/0`, for what an environment nests."""
    if isinstance(key, int) or (isinstance(group, Mapping) and key in group):
        return group[key]
    for part in key.split("/"):
        group = group[int(part) if isinstance(group, tuple | list) and part.isdecimal() else part]
    return group


@dataclass(frozen=True)
class Task:
    """One of the several tasks that an agent learns."""

    name: str
    spaces: "Spaces"  # its own, which the agent sees padded
    action_repeat: int
    decisions: int | None  # in an episode that reaches its time limit, if it has one
    index: int  # where its 1 is in the one-hot input. It keeps that in runs that start from this.


@dataclass(frozen=True)
class Spaces:
    inputs: tuple[Input, ...]
    action_shape: tuple[int, ...]
    action_dtype: str
    action_low: tuple[float, ...]  # flattened
    action_high: tuple[float, ...]
    # For a model that was trained on a dataset alone:
    relative: bool = False  # Its action range is mapped onto the range of any environment.
    pace: tuple[float | None, int] | None = None  # the dataset's fps, and its stride
    # The bounds that an environment declares for each state, flattened. They are not stored.
    limits: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    tasks: tuple[Task, ...] = ()  # If there are any, these are the spaces that they share.
    # Without tasks: the decisions in an episode that reaches its time limit, if it has one.
    decisions: int | None = field(default=None, compare=False)

    def of_task(self, position: int) -> "Spaces":
        """The spaces of that task's environment. Without tasks, there is only one."""
        return self.tasks[position].spaces if self.tasks else self

    def with_own(self, position: int, own: "Spaces") -> "Spaces":
        """The spaces whose `of_task(position)` is `own`."""
        if not self.tasks:
            return own
        tasks = list(self.tasks)
        tasks[position] = replace(tasks[position], spaces=own)
        return replace(self, tasks=tuple(tasks))

    @property
    def task_slots(self) -> int:
        """The width of the one-hot input, which also has places for an earlier run's tasks."""
        return next(int(x.high) + 1 for x in self.inputs if x.name == "task") if self.tasks else 0

    @property
    def action_size(self) -> int:
        return len(self.action_low)

    @property
    def choices(self) -> int:
        """How many discrete actions there are, or 0 if they are continuous."""
        whole = np.dtype(self.action_dtype).kind in "iu"
        return int(self.action_high[0] - self.action_low[0]) + 1 if whole else 0

    def state_dict(self) -> dict[str, Any]:
        state = asdict(replace(self, limits={}, tasks=()))
        del state["limits"], state["tasks"]
        if not self.decisions:
            del state["decisions"]
        if self.tasks:
            state["tasks"] = [vars(x) | {"spaces": x.spaces.state_dict()} for x in self.tasks]
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        inputs = tuple(Input(**each) for each in state["inputs"])
        tasks = tuple(
            Task(**{"index": index} | each | {"spaces": cls.from_state_dict(each["spaces"])})
            for index, each in enumerate(state.get("tasks", ()))
        )
        return cls(**{**state, "inputs": inputs, "tasks": tasks})

    def __str__(self) -> str:
        inputs = ", ".join(f"{each.name} {list(each.shape)}" for each in self.inputs)
        low, high = rounded(self.action_low), rounded(self.action_high)
        return f"{inputs}, with actions from {low} to {high}"


def find_task(name: str, names: Sequence[str]) -> int:
    """The position of a task among those of a run."""
    if not names:
        raise InputError(f"This run has no env.tasks, so it has no {brief(name)}. Name no task.")
    if (name := unicodedata.normalize("NFC", str(name))) not in names:
        hint = suggest(name, names)
        raise InputError(f"There is no task {brief(name)}.{hint} Choose from {', '.join(names)}.")
    return names.index(name)


def find_position(text: str, inputs: Iterable[Input], size: int, key: str) -> Position:
    """The `size` values that the setting `key` names, as `KEY` or `KEY[FROM:TO]`."""
    states = {each.name: each for each in inputs if each.kind == "state"}
    part = re.fullmatch(r"(.+)\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]", text.strip())
    if (name := part[1] if part else text) not in states:
        raise InputError(
            f"{key} is {brief(text)}, and the observation has no such state."
            f"{suggest(name, states)} Choose from: {', '.join(states) or 'nothing'}."
        )
    ends = [None if end is None else int(end) for end in part.groups()[1:]] if part else [None]
    indices = tuple(range(int(np.prod(states[name].shape)))[slice(*ends)])
    if len(indices) != size:
        raise InputError(
            f"{key} is {text}, which has {len(indices)} value(s), and an action has {size}. "
            f"Give a slice of that length, such as {name}[0:{size}]."
        )
    return Position(states[name], indices)


def far_outside(position: np.ndarray, low: np.ndarray, high: np.ndarray) -> int | None:
    """The first joint that is beyond its range by over a quarter of the widest joint's range."""
    beyond = np.abs(position - position.clip(low, high)) > (high - low).max() / 4
    return int(beyond.argmax()) if beyond.any() else None


def rounded(values: Iterable[float]) -> str:
    """Numbers for a message. A long run of one value is written once."""
    words = [f"{value:.5g}" for value in values]
    if len(words) > 4 and len(set(words)) == 1:
        return f"[{words[0]}] × {len(words)}"
    return f"[{', '.join(words)}]"


def to_unit_range(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map actions from [low, high] to [-1, 1]. A dimension that cannot vary becomes 0."""
    return ((2 * actions - low - high) / np.where(high > low, high - low, np.inf)).clip(-1, 1)


def image_axes(shape: tuple[int, ...], dtype: str) -> str | None:
    """How an image's axes are ordered, or None if the array is not an image.

    This is the one rule for environments and for datasets of every format.
    """
    layouts = {3: ["h w c", "c h w"], 4: ["k h w c", "k c h w"]}
    if dtype == "uint8":
        layouts[2] = ["h w"]
    fitting = []
    for axes in layouts.get(len(shape), []):
        size = dict(zip(axes.split(), shape, strict=True))
        if min(size["h"], size["w"]) >= _SMALLEST_SIDE:
            fitting.append((size.get("c", 1), axes))
    return min(fitting)[1] if fitting else None


def declared_range(dtype: str, low: float, high: float) -> Range | None:
    """An image's black and white, from the bounds of its space. None if they are not finite."""
    if dtype == "uint8":
        return 0, high if high == 1 else 255
    return (low, high) if 0 < high - low < 1e30 else None


def looks_like_a_picture(shape: tuple[int, ...], dtype: str) -> bool:
    """Whether a state could be a picture that `image_axes` cannot recognise."""
    sides = sum(side >= _SMALLEST_SIDE for side in shape)
    return sides >= 2 or math.prod(shape) >= (256 if dtype == "uint8" else 4096)
