"""The values that a sweep may give each setting."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from rlplatform.config.text import untyped
from rlplatform.core.errors import InputError, brief, suggest

KINDS = ("grid", "choice", "uniform", "log_uniform", "integer")
MOST_VALUES = 10_000
_FORMS = (
    "Write {grid: [A, B]}, {choice: [A, B]}, {uniform: [LOW, HIGH]}, {log_uniform: [LOW, HIGH]} "
    "or {integer: [LOW, HIGH]}."
)


@dataclass(frozen=True)
class Dimension:
    kind: str
    values: list[Any]  # the options, or a range's two ends, which are both included

    @property
    def listed(self) -> bool:
        return self.kind in ("grid", "choice")

    def draw(self, random: Random) -> Any:
        """From `random()` alone, the one method whose stream Python promises to keep."""
        share, low, high = random.random(), self.values[0], self.values[-1]
        if self.listed:
            return self.values[int(share * len(self.values))]
        if self.kind == "integer":
            return low + int(share * (high - low + 1))
        if self.kind == "uniform":
            return self.within(low + share * (high - low))
        return self.within(low * (high / low) ** share)

    def perturb(self, value: Any, random: Random) -> Any:
        """PBT's: a fresh draw one time in four; or a fifth more or less, or the next option."""
        if random.random() < 0.25:
            return self.draw(random)
        sign = 1 if random.random() < 0.5 else -1
        if self.listed:
            return self.values[min(max(self.values.index(value) + sign, 0), len(self.values) - 1)]
        if self.kind == "integer":
            return self.within(value + sign * max(1, round(abs(value) / 5)))
        return self.within(value * (1 + sign / 5))

    def within(self, value: float) -> float:
        """Six digits are plenty, and can be read."""
        value = value if self.kind == "integer" else float(f"{value:.6g}")
        return min(max(value, self.values[0]), self.values[1])


Space = dict[str, Dimension]


def read_space(tree: Any) -> Space:
    """Options stay as they were typed, for the setting to give them its type."""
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
                raise InputError(f"space: {key} has {' and '.join(map(str, value))}. {_FORMS}")
            yield key, _dimension(key, kinds[0], *value.values())
        elif value:
            yield from _walk(value, f"{key}.")
        else:
            raise InputError(f"space: {key} is empty. {_FORMS}")


def _kind(word: Any) -> str:
    bare = re.sub(r"[-_ ]", "", str(word).lower())
    return next((kind for kind in KINDS if kind.replace("_", "") == bare), "")


def misspelt_kind(key: str) -> str:
    """For the message about an unknown key, whose last part may be meant as a kind."""
    return f"{suggest(key.rpartition('.')[2], KINDS)} {_FORMS}"


def _dimension(key: str, kind: str, values: Any) -> Dimension:
    if isinstance(values, Mapping) and kind not in KINDS[:2]:
        ends = [values.get("low", values.get("min")), values.get("high", values.get("max"))]
        values = ends if len(values) == 2 else values
    elif isinstance(values, range) and len(values) <= MOST_VALUES:
        values = list(values)
    elif hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple) or not values:
        raise InputError(
            f"space: {key} is {brief(untyped(values))}. {_FORMS} One fixed value goes under `set`."
        )
    if len(values) > MOST_VALUES:
        raise InputError(f"space: {key} has over {MOST_VALUES} values, the limit. Give a range.")
    if kind in KINDS[:2]:
        return Dimension(kind, list(values))
    ends = untyped(values)
    numbers = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
    if len(ends) != 2 or not numbers or not 0 < ends[1] - ends[0] < math.inf:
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
