"""Priorities in a sum tree, so that drawing a row or changing its priority costs O(log n)."""

from collections.abc import Sequence

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.rl.ring import enlarged

FAN_OUT = 16  # A wide tree keeps siblings together in memory, and has few levels to update.
_BISECTION = (8, 4, 2, 1)  # the steps of a binary search among a node's children
MOST_SCANNED = 2**18  # rows


class _Level:
    """N nodes, each a row that describes its children. The lowest level's children are slots."""

    def __init__(self) -> None:
        self.mass = np.zeros((0, FAN_OUT))  # the sum of priority^α below each child
        self.before = np.zeros((0, FAN_OUT + 1))  # the mass of its earlier siblings, then the total
        self.largest = np.zeros((0, FAN_OUT), np.float32)  # the largest priority below each child

    def grow(self, nodes: int) -> None:
        self.mass = enlarged(self.mass, nodes)
        self.before = enlarged(self.before, nodes)
        self.largest = enlarged(self.largest, nodes)


class Priorities:
    """One for each row of a ring, and 0 where nothing may be drawn.

    A sum is always added up afresh from its children, and never adjusted by a difference. So the
    tree depends only on the priorities, and a resumed run draws as an uninterrupted one does.
    """

    def __init__(self, capacity: int, alpha: float, weights: np.ndarray | None = None) -> None:
        """A row's mass is its priority^α, times its entry in `weights` if those are given."""
        self.capacity, self.alpha, self.weights = capacity, alpha, weights
        self._levels = [_Level()]  # from the leaves to the root
        self.reserve(1)

    @property
    def total(self) -> float:
        return self._levels[-1].before[0, -1]

    @property
    def largest(self) -> float:
        return self._levels[-1].largest.max()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._levels[0].largest.take(rows % self.capacity)

    def __setitem__(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        if len(slots := rows % self.capacity):
            leaves = self._levels[0]
            leaves.largest.reshape(-1)[slots] = values
            priority = leaves.largest.take(slots).astype(np.float64)
            mass = np.where(priority == 0, 0, priority**self.alpha)
            if self.weights is not None:
                mass *= self.weights[slots]
            leaves.mass.reshape(-1)[slots] = mass
            self._add_up(np.sort(slots))

    def mass(self, rows: np.ndarray) -> np.ndarray:
        return self._levels[0].mass.take(rows % self.capacity)

    def reserve(self, slots: int) -> None:
        """Take the memory for that many slots, which is never less than before."""
        if slots <= self._levels[0].mass.size:
            return
        nodes, depth = slots, 0
        while depth == 0 or nodes > 1:
            nodes = -(-nodes // FAN_OUT)
            if depth == len(self._levels):
                self._levels.append(_Level())
            self._levels[depth].grow(nodes)
            depth += 1
        self._add_up(np.zeros(1, int))  # The old root is the first child of any new level.

    def find(self, target: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows in which the mass from row `first` on passes each target, and by how much."""
        skipped = self._mass_before(first % self.capacity)
        until_wrap = self.total - skipped
        target = np.where(target < until_wrap, target + skipped, target - until_wrap)
        node = np.zeros(len(target), int)
        for level in reversed(self._levels):
            at = node * (FAN_OUT + 1)  # where the node starts in `before`, which `take` flattens
            # Rounding must not carry a target past the last child that has any mass.
            target = np.minimum(target, level.before.take(at + FAN_OUT) * (1 - 2**-52))
            for step in _BISECTION:
                at += step * (level.before.take(at + step) <= target)
            target -= level.before.take(at)
            node = at - node  # the child's number in its level
        return first + (node - first) % self.capacity, target

    def _mass_before(self, slot: int) -> float:
        mass = 0.0
        for level in self._levels:
            slot, child = divmod(slot, FAN_OUT)
            mass += level.before[slot, child]
        return mass

    def _add_up(self, changed: np.ndarray) -> None:
        """Bring the ancestors of these slots, which are in order, up to date."""
        for level, above in zip(self._levels, [*self._levels[1:], None], strict=True):
            parents = changed // FAN_OUT
            changed = parents[np.append(True, parents[1:] != parents[:-1])]
            sums = level.mass.take(changed, axis=0).cumsum(1)
            level.before[changed, 1:] = sums
            if above:
                above.mass.reshape(-1)[changed] = sums[:, -1]
                above.largest.reshape(-1)[changed] = level.largest.take(changed, axis=0).max(1)


Part = tuple[Priorities, range]  # and the rows that it holds


def draw(parts: Sequence[Part], uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and their masses, that numbers in [0, 1) choose from the parts laid end to end."""
    if not (total := sum(priorities.total for priorities, _ in parts)):
        raise InputError(
            "Replay holds no window to learn from, because each episode's earlier frames are "
            "dropped before its next ones arrive. Raise replay.capacity, or lower envs_per_worker."
        )
    if not np.isfinite(total):
        return scan(parts, uniform)
    target = uniform * total
    rows, mass, into = np.zeros(target.shape, int), np.zeros_like(target), np.zeros_like(target)
    parts = [part for part in parts if part[0].total]
    for number, (priorities, held) in enumerate(parts, 1):
        here = (target >= 0) & ((target < priorities.total) | (number == len(parts)))
        rows[here], into[here] = priorities.find(target[here], held.start)
        mass[here] = priorities.mass(rows[here])
        target -= priorities.total
    # Stored runs drew by `scan`, which rounds differently. It decides the rare draw that falls
    # within rounding of a row's edge, unless there are so many rows that it would be slow.
    count = sum(len(held) for _, held in parts)
    rounding = (count + 1000) * 2**-52 * total
    if count <= MOST_SCANNED and np.minimum(into, mass - into).min() <= rounding:
        return scan(parts, uniform)
    return rows, mass


def scan(parts: Sequence[Part], uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What `draw` means, in O(n)."""
    spans = [(priorities, np.arange(held.start, held.stop)) for priorities, held in parts]
    rows = np.concatenate([span for _, span in spans])
    mass = np.concatenate([priorities.mass(span) for priorities, span in spans])
    rows, mass = rows[mass != 0], mass[mass != 0]
    cumulative = mass.cumsum()
    chosen = cumulative.searchsorted(uniform * cumulative[-1], side="right").clip(max=len(rows) - 1)
    return rows[chosen], mass[chosen]
