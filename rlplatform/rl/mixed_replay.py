"""Replay of a dataset beside the episodes that a run collects."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rlplatform.rl.priorities import Part, Priorities
from rlplatform.rl.replay import Replay, Writes

if TYPE_CHECKING:
    from rlplatform.rl.transitions import Transitions

_BLOCK = 16_384  # rows


class MixedReplay(Replay):
    """The dataset's N rows are numbered -N to -1. They stay on disk, and are never dropped."""

    def __init__(self, transitions: "Transitions", balanced: bool, *settings: Any) -> None:
        """Unless it is `balanced`, the two parts are one buffer, with one scale of priorities."""
        super().__init__(*settings)
        self._balanced, self._return_range = balanced, transitions.return_range
        self._stored = transitions.load()
        self._size = len(self._stored["remaining"])
        self._stored |= self._blank_extras(self._size)
        self._stored |= dict.fromkeys(("back", "forward"), np.zeros(self._size, np.int64))
        self._stored["corrected"] = np.zeros(self._size, bool)
        self._trained_on = self._stored["remaining"] > 0
        held_out = np.zeros(self._size, bool)
        for start, stop in transitions.held_out:
            held_out[start:stop] = True
        self._held_out = np.flatnonzero(held_out & self._trained_on) - self._size
        self._trained_on[held_out] = False
        weights = None
        if len(set(transitions.weights)) > 1:
            weights = np.repeat(transitions.weights, np.add(transitions.lengths, 1))
            weights /= weights[self._trained_on].mean()  # Collected episodes keep their share.
        self._stored_priority = Priorities(self._size, self._priority.alpha, weights)
        self._stored_priority.reserve(self._size)
        self._stored_priority[np.arange(self._size)] = self._trained_on

    def sample_held_out(self, seed: int, size: int, within: range | None = None) -> dict[str, Any]:
        """One batch, drawn uniformly."""
        row = np.random.default_rng(seed).choice(self._held_out_rows(within), (1, size))
        return self._windows(row, np.ones(row.shape, np.float32))

    def held_out_stretches(
        self, seed: int, count: int, length: int, within: range | None = None
    ) -> dict[str, Any]:
        """Consecutive decisions [length, count]. The mask is False past an episode's end."""
        first = np.random.default_rng(seed).choice(self._held_out_rows(within), count)
        time, remaining = np.arange(length)[:, None], self._take("remaining", first)
        rows = first + np.minimum(time, remaining - 1)
        observations = {
            key.removeprefix("observation/"): self._take(key, rows)
            for key in self._observation_columns()
        }
        actions = self._take("action", rows)
        return {"observations": observations, "action": actions, "mask": time < remaining}

    def write(self, writes: Writes) -> None:
        for key, (rows, values) in writes.items():
            column = self._stored_priority if key == "priority" else self._stored[key]
            column[rows[rows < 0]] = values[rows < 0]
        super().write(writes)

    def statistics(self) -> dict[str, Any]:
        """The scale of the dataset's states, actions and rewards, without the held-out episodes."""
        count = np.count_nonzero(self._trained_on)
        found = {
            "return_range": self._return_range,
            "reward_rms": np.sqrt(sum((x**2).sum() for x in self._blocks("reward")) / count),
            "reward_max": max(np.abs(x).max(initial=0) for x in self._blocks("reward")),
            "action_change": self._action_change(),
        }
        if (key := "observation/state") in self._stored:
            mean = sum(x.sum(0) for x in self._blocks(key)) / count
            variance = sum(((x - mean) ** 2).sum(0) for x in self._blocks(key)) / count
            found |= {"state_mean": mean, "state_std": np.sqrt(variance)}
        return found

    def state_dict(self) -> dict[str, Any]:
        extras = {f"dataset_{key}": self._stored[key].copy() for key in self._extra_shapes}
        priority = self._stored_priority[np.arange(self._size)]
        return super().state_dict() | extras | {"dataset_priority": priority}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stored_priority[np.arange(self._size)] = state["dataset_priority"]
        for key in self._extra_shapes:
            self._stored[key][:] = state[f"dataset_{key}"]

    def _dataset(self) -> list[Part]:
        return [(self._stored_priority, range(-self._size, 0))]

    def _held_out_rows(self, within: range | None) -> np.ndarray:
        """`within` counts from the dataset's first row, and picks out one task."""
        rows = within or range(self._size)
        start, stop = self._held_out.searchsorted([rows.start - self._size, rows.stop - self._size])
        return self._held_out[start:stop]

    def _action_change(self) -> np.ndarray:
        """The mean size [A] of an action's change from one decision to the next."""
        followed = self._trained_on & (self._stored["remaining"] > 1)
        rows, total = (
            np.flatnonzero(followed) - self._size,
            np.zeros(self._stored["action"].shape[1]),
        )
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            total += np.abs(self._take("action", block + 1) - self._take("action", block)).sum(0)
        return total / len(rows) if len(rows) else total + 2

    def _unweighted(self, rows: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """The datasets' weights are meant, so the loss must not undo them."""
        if (weights := self._stored_priority.weights) is None:
            return mass
        return mass / np.where(rows < 0, weights[np.minimum(rows, -1)], 1)

    def _largest_priority(self) -> float:
        if self._balanced:
            return super()._largest_priority()
        return max(self._priority.largest, self._stored_priority.largest)

    def _blocks(self, key: str) -> Iterator[np.ndarray]:
        for start in range(0, self._size, _BLOCK):
            block = slice(start, start + _BLOCK)
            yield self._stored[key][block][self._trained_on[block]].astype(np.float64)

    def _observation_columns(self) -> dict[str, np.ndarray]:
        return {key: x for key, x in self._stored.items() if key.startswith("observation/")}

    def _take(self, key: str, rows: np.ndarray) -> np.ndarray:
        stored, column = rows < 0, self._stored[key]
        if stored.all():
            return column.take(rows, axis=0)
        values = np.empty((*rows.shape, *column.shape[1:]), column.dtype)
        values[stored] = column.take(rows[stored], axis=0)
        values[~stored] = super()._take(key, rows[~stored])
        return values
