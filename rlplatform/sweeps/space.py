"""The values that a sweep may give each setting."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from rlplatform.config.text import untyped
from rlplatform.core.errors import InputError, brief

LISTED = ("grid", "choice")
KINDS = (*LISTED, "uniform", "log_uniform", "integer")
MAX_VALUES = 10_000
FORMS = (
    "Write {grid: [A, B]}, {choice: [A, B]}, {uniform: [LOW, HIGH]}, {log_uniform: [LOW, HIGH]} "
    "or {integer: [LOW, HIGH]}."
)


@dataclass(frozen=True)
class Dimension:
    kind: str
    values: list[Any]  # the options, or a range's two ends, which are both included

    @property
    def listed(self) -> bool:
        return self.kind in LISTED

    @property
    def size(self) -> float:
        if self.kind == "integer":
            return self.values[1] - self.values[0] + 1
        return len(self.values) if self.listed else math.inf

    def draw(self, random: Random) -> Any:
        """Uses only `random()`, the one method whose sequence Python promises never to change."""
        share, low, high = random.random(), self.values[0], self.values[-1]
        if self.listed:
            return self.values[int(share * len(self.values))]
        if self.kind == "integer":
            return low + int(share * (high - low + 1))
        if self.kind == "uniform":
            return self.clip(low + share * (high - low))
        return self.clip(low * (high / low) ** share)

    def perturb(self, value: Any, random: Random) -> Any:
        """For PBT: move by a fifth or to the next option, or one time in four, draw afresh."""
        if random.random() < 0.25:
            return self.draw(random)
        sign = 1 if random.random() < 0.5 else -1
        if self.listed:
            return self.values[min(max(self.values.index(value) + sign, 0), len(self.values) - 1)]
        if self.kind == "integer":
            return self.clip(value + sign * max(1, round(abs(value) / 5)))
        return self.clip(value * (1 + sign / 5))

    def clip(self, value: float) -> float:
        """Keep a value inside the range, rounded to six digits so that it is easy to read."""
        value = value if self.kind == "integer" else float(f"{value:.6g}")
        return min(max(value, self.values[0]), self.values[1])


Space = dict[str, Dimension]


def read_space(tree: Any) -> Space:
    """Options stay as they were written. They get the type of their setting later."""
    if untyped(tree) is None:
        return {}
    if not isinstance(tree, Mapping):
        raise InputError(f"space is {brief(untyped(tree))}. Give lines such as `lr: [1e-4, 1e-3]`.")
    space: Space = {}
    for key, dimension in _walk(tree, ""):
        if key in space:
            raise InputError(f"space: {key} is given twice. Keep one of the two.")
        space[key] = dimension
    return space


def _walk(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Dimension]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping):
            yield key, _dimension(key, "grid", value)
        elif kinds := [_kind(each) for each in value if _kind(each)]:
            if len(value) > 1:
                raise InputError(f"space: {key} has {' and '.join(map(str, value))}. {FORMS}")
            yield key, _dimension(key, kinds[0], *value.values())
        elif value:
            yield from _walk(value, f"{key}.")
        else:
            raise InputError(f"space: {key} is empty. {FORMS}")


def _kind(word: Any) -> str:
    bare = re.sub(r"[-_ ]", "", str(word).lower())
    return next((kind for kind in KINDS if kind.replace("_", "") == bare), "")


def is_range(ends: Any) -> bool:
    """Whether it is a list of two finite numbers, the lower one first."""
    numbers = isinstance(ends, list) and all(type(end) in (int, float) for end in ends)
    return numbers and len(ends) == 2 and 0 < ends[1] - ends[0] < math.inf


def _dimension(key: str, kind: str, values: Any) -> Dimension:
    if isinstance(values, Mapping) and kind not in LISTED:
        ends = [values.get("low", values.get("min")), values.get("high", values.get("max"))]
        values = ends if len(values) == 2 else values
    elif isinstance(values, range):
        values = list(values[: MAX_VALUES + 1])
    elif hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple) or not values:
        raise InputError(
            f"space: {key} is {brief(untyped(values))}. {FORMS} One fixed value goes under `set`."
        )
    if len(values) > MAX_VALUES:
        raise InputError(f"space: {key} has over {MAX_VALUES} values, the limit. Give a range.")
    if kind in LISTED:
        return Dimension(kind, list(values))
    if not is_range(ends := untyped(values)):
        raise InputError(
            f"space: {key} is {kind} in {brief(ends)}. Give [LOW, HIGH], in that order."
        )
    if kind == "log_uniform" and ends[0] <= 0:
        raise InputError(
            f"space: {key} is log_uniform from {ends[0]}. Start above 0, or use uniform."
        )
    if kind == "integer" and any(end != int(end) for end in ends):
        raise InputError(f"space: {key} is integer in {ends}. Give whole numbers, or use uniform.")
    return Dimension(kind, list(map(int if kind == "integer" else float, ends)))
