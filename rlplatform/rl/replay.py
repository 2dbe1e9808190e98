"""Prioritised replay (Schaul et al., 2016) of windows of consecutive transitions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlplatform.data.dataset import Columns
from rlplatform.rl.episode import Episode

_OBSERVATION = "observation/"


def as_rows(episode: Episode) -> Columns:
    count = len(episode)
    elapsed = np.arange(count + 1, dtype=np.int32)
    return {_OBSERVATION + key: value for key, value in episode.observations.items()} | {
        "action": np.pad(episode.actions, ((0, 1), (0, 0))).astype(np.float32),
        "reward": np.pad(episode.rewards, (0, 1)).astype(np.float32),
        "terminated": (elapsed == count - 1) & episode.terminated,
        "elapsed": elapsed,
        "remaining": count - elapsed,
    }


class Replay:
    """A ring of rows. Each holds an observation and the action and reward that followed it.

    An episode of T decisions takes T+1 rows. Rows are numbered from the run's start and never
    change, so a checkpoint stores only those that are new. `first` to `end` are still held.
    """

    def __init__(
        self, capacity: int, horizon: int, alpha: float, beta: float, frames: int = 1
    ) -> None:
        """Each image of a window comes with the `frames - 1` before it."""
        self.capacity, self.horizon, self.frames = capacity, horizon, frames
        self.alpha, self.beta = alpha, beta
        self.first = self.end = 0
        self._columns: Columns = {}
        self._priority = np.zeros(0, np.float32)  # 0 where no window starts

    def add(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            rows, largest = as_rows(episode), self._largest_priority()
            self._append(rows, np.where(rows["remaining"] > 0, largest, 0))
        # The oldest rows may have lost the earlier frames of their stack.
        oldest = np.arange(self.first, min(self.first + self.frames - 1, self.end))
        orphans = oldest[self._take("elapsed", oldest) > oldest - self.first]
        self._priority[orphans % self.capacity] = 0

    def sample(self, seed: int, batches: int, size: int) -> dict[str, Any]:
        """Draw K batches of B windows. It changes nothing, and depends only on its arguments.

        Returns:
            observations: states [K, H+1, B, S], and images [K, H+frames, B, C, h, w].
            action [K, H, B, A]; reward, terminated and mask [K, H, B]; weight and row [K, B].
            The mask is 0 past an episode's end, where its last row is repeated.
        """
        generator = np.random.default_rng(seed)
        return self._windows(*self._draw(*self._starts(), generator, (batches, size)))

    def set_priorities(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        held = rows >= self.first
        self._priority[rows[held] % self.capacity] = priorities[held]

    def statistics(self) -> dict[str, np.ndarray]:
        """The scale of the states and rewards that it holds."""
        rows = np.arange(self.first, self.end)
        reward = self._take("reward", rows)[self._take("remaining", rows) > 0].astype(np.float64)
        found = {"reward_rms": np.sqrt(np.mean(reward**2)), "reward_max": np.abs(reward).max()}
        if _OBSERVATION + "state" in self._columns:
            state = self._take(_OBSERVATION + "state", rows).astype(np.float64)
            found |= {"state_mean": state.mean(axis=0), "state_std": state.std(axis=0)}
        return found

    def state_dict(self) -> dict[str, Any]:
        """What changes, which leaves out the rows themselves."""
        priority = self._priority[np.arange(self.first, self.end) % self.capacity]
        row_bytes = sum(column[0].nbytes for column in self._columns.values())
        return {"first": self.first, "end": self.end, "priority": priority, "row_bytes": row_bytes}

    def read(self, start: int, stop: int) -> Columns:
        return {key: self._take(key, np.arange(start, stop)) for key in self._columns}

    def restore_rows(self, start: int, rows: Columns) -> None:
        """Put back what `read` gave, oldest first. `load_state_dict` comes after the last."""
        self.end = start
        self._append(rows, np.zeros(len(rows["reward"])))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self.end = state["first"], state["end"]
        self._priority[np.arange(self.first, self.end) % self.capacity] = state["priority"]

    def _largest_priority(self) -> float:
        return self._priority.max(initial=0) or 1

    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows at which a window can start, and their priorities."""
        priority = self._priority[np.arange(self.first, self.end) % self.capacity]
        starts = np.flatnonzero(priority)
        return self.first + starts, priority[starts]

    def _draw(
        self,
        rows: np.ndarray,
        priority: np.ndarray,
        generator: np.random.Generator,
        shape: tuple[int, int],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows [K, B] by priority, and their importance weights."""
        mass = priority.astype(np.float64) ** self.alpha
        cumulative = mass.cumsum()
        draws = generator.random(shape) * cumulative[-1]
        chosen = cumulative.searchsorted(draws, side="right").clip(max=len(rows) - 1)
        weight = mass[chosen] ** -self.beta  # ∝ (nP)^-β, and the constant cancels below
        return rows[chosen], (weight / weight.max(axis=1, keepdims=True)).astype(np.float32)

    def _windows(self, row: np.ndarray, weight: np.ndarray) -> dict[str, Any]:
        start, time = row[:, None], np.arange(1 - self.frames, self.horizon + 1)[:, None]
        remaining = self._take("remaining", start)  # [K, 1, B]
        with_history = start + time.clip(-self._take("elapsed", start), remaining)
        window = with_history[:, self.frames - 1 :]
        observations = {
            key.removeprefix(_OBSERVATION): self._take(key, with_history if c.ndim == 4 else window)
            for key, c in self._observation_columns().items()
        }
        return {
            "observations": observations,
            **{key: self._take(key, window[:, :-1]) for key in ("action", "reward", "terminated")},
            "mask": np.arange(self.horizon)[:, None] < remaining,
            "weight": weight,
            "row": row,
        }

    def _observation_columns(self) -> Columns:
        return {key: x for key, x in self._columns.items() if key.startswith(_OBSERVATION)}

    def _take(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._columns[key].take(rows % self.capacity, axis=0)

    def _append(self, rows: Columns, priority: np.ndarray) -> None:
        slots = np.arange(self.end, self.end + len(priority))[-self.capacity :] % self.capacity
        self.end += len(priority)
        self.first = max(self.first, self.end - self.capacity)
        if not self._columns:
            self._columns = {key: np.zeros((0, *v.shape[1:]), v.dtype) for key, v in rows.items()}
        if len(self._priority) < min(self.end, self.capacity):
            # Memory is taken as it is needed, and in place: no view of a column is ever handed out.
            size = min(self.end + self.end // 8, self.capacity)
            for column in (self._priority, *self._columns.values()):
                column.resize((size, *column.shape[1:]), refcheck=False)
        for key, values in rows.items():
            self._columns[key][slots] = values[-self.capacity :]
        self._priority[slots] = priority[-self.capacity :]
