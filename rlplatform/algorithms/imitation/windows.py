"""Training examples: the observations up to one frame, and the actions from it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rlplatform.storage import cache
from rlplatform.storage.parts import Parts
from rlplatform.supervised.trainer import ExampleBatch


@dataclass(frozen=True)
class Demonstrations:
    """Where the episodes are cached, end to end. Each rank maps the arrays itself."""

    table: Path  # the cache's entry of states and actions
    cameras: tuple[Parts, ...]  # pictures, or a frozen backbone's features
    # For each episode:
    numbers: np.ndarray  # the dataset's own
    lengths: np.ndarray
    tasks: np.ndarray
    weights: np.ndarray  # of each of its frames
    held_out: np.ndarray
    imitated: np.ndarray | None = None  # For each row, whether a person acted. By default, all.


class Windows:
    """A window is named by its present row. Beyond its episode's ends, the end row is repeated."""

    def __init__(self, data: Demonstrations, history: int, chunk: int) -> None:
        self._data, self._table = data, cache.load(data.table)
        self._cameras = [each.load() for each in data.cameras]
        self._past, self._future = np.arange(1 - history, 1), np.arange(chunk)
        self.stops = np.cumsum(data.lengths)
        self.starts = self.stops - data.lengths
        # Training draws from stretches: whole episodes, or the corrections within them.
        edges = np.r_[0, self.stops]
        if data.imitated is not None:
            edges = np.union1d(edges, np.flatnonzero(np.diff(data.imitated)) + 1)
        episodes = self.episodes_of(edges[:-1])
        used = ~data.held_out[episodes] & (data.weights[episodes] > 0)
        if data.imitated is not None:
            used &= data.imitated[edges[:-1]]
        self._ends, self._lengths = edges[1:][used], np.diff(edges)[used]
        self._weights = data.weights[episodes][used]
        self._mass = np.cumsum(self._weights * self._lengths)
        self.can_train = bool(used.any())

    def training_rows(self, quantiles: np.ndarray) -> np.ndarray:
        """The rows at these places, from 0 to 1, among the weighted frames for training."""
        mass = quantiles * self._mass[-1]
        place = self._mass.searchsorted(mass, side="right").clip(max=len(self._mass) - 1)
        from_end = np.ceil((self._mass[place] - mass) / self._weights[place]).astype(int)
        return self._ends[place] - from_end.clip(1, self._lengths[place])

    def rows_of(self, episodes: Sequence[int], every: int) -> np.ndarray:
        return np.concatenate([np.arange(self.starts[e], self.stops[e], every) for e in episodes])

    def episodes_of(self, rows: np.ndarray) -> np.ndarray:
        return self.stops.searchsorted(rows, side="right")

    def previous_actions(self, rows: np.ndarray) -> np.ndarray:
        return self._table["action"][np.maximum(rows - 1, self.starts[self.episodes_of(rows)])]

    def batch(self, rows: np.ndarray, cameras: bool = True) -> ExampleBatch:
        """States [B, T, S], cameras [B, T, ...], `task` [B], chunks [B, H, A], `real` [B, H]."""
        episodes = self.episodes_of(rows)
        first, last = self.starts[episodes, None], self.stops[episodes, None] - 1
        past, future = np.maximum(rows[:, None] + self._past, first), rows[:, None] + self._future
        states = self._table.get("state")
        arrays = {
            "states": np.zeros((*past.shape, 0), np.float32) if states is None else states[past],
            "task": self._data.tasks[episodes],
            "chunks": self._table["action"][np.minimum(future, last)],
            "real": future <= last,
        }
        for number, camera in enumerate(self._cameras if cameras else ()):
            arrays[f"camera{number}"] = camera[past.ravel()].reshape(*past.shape, *camera.shape[1:])
        return {key: torch.from_numpy(np.asarray(x)) for key, x in arrays.items()}


def cameras_in(batch: ExampleBatch) -> list[torch.Tensor]:
    return [x for key, x in batch.items() if key.startswith("camera")]
