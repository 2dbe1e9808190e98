"""Windows as tensors, and the order in which training visits them."""

from functools import lru_cache

import numpy as np
import torch

from rlplatform.algorithms.diffusion.planner import SECONDS
from rlplatform.algorithms.diffusion.setup import PlannerData
from rlplatform.core.seeding import derive_seed
from rlplatform.nn.layers import feature_scales


class Observations:
    """Reads windows' starts and goals [B, O]. They are features, or one-hot steps for an oracle."""

    def __init__(self, data: PlannerData) -> None:
        table, windows = data.table, data.windows
        ends = windows.actions[:, 0], windows.actions[:, -1]
        self._table = table.open() if table else None
        self._rows = windows.rows(table.lengths) if table else ends
        self._width = data.sizes.observation

    def __call__(self, indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        start, goal = (self._read(rows[indices]) for rows in self._rows)
        return start, goal

    def moments(self, indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and deviation [O] to standardise by. The three seconds share them."""
        x = torch.cat(self(evenly_spaced(indices, 2048))).reshape(-1, self._width // SECONDS)
        mean, std = feature_scales(x)
        return mean.repeat(SECONDS), std.repeat(SECONDS)

    def _read(self, rows: np.ndarray) -> torch.Tensor:
        if self._table is None:
            return torch.zeros(len(rows), self._width).scatter_(1, torch.tensor(rows)[:, None], 1)
        return torch.from_numpy(self._table[rows]).flatten(1)


def evenly_spaced(indices: np.ndarray, most: int | None) -> np.ndarray:
    count = min(len(indices), most or len(indices))
    return indices[np.arange(count) * len(indices) // max(count, 1)]


def batch_indices(step: int, size: int, count: int, seed: int) -> np.ndarray:
    """The examples of one update. Each epoch is reshuffled, and a batch may span two epochs."""
    epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
    return np.concatenate([_order(seed, n, count)[places[epochs == n]] for n in np.unique(epochs)])


@lru_cache(4)
def _order(seed: int, number: int, count: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "pass", number)).permutation(count)
