"""Windows as tensors, and the order in which training meets them."""

from functools import lru_cache

import numpy as np
import torch

from rlplatform.algorithms.diffusion.planner import SECONDS
from rlplatform.algorithms.diffusion.setup import PlannerData
from rlplatform.core.seeding import derive_seed
from rlplatform.nn.layers import feature_scales


class Observations:
    """Windows' starts and goals [B, O]. Only those of an oracle come from the labels."""

    def __init__(self, data: PlannerData) -> None:
        table, windows = data.table, data.windows
        ends = windows.actions[:, 0], windows.actions[:, -1]
        self._table = table.open() if table else None
        self._rows = windows.rows(table.lengths) if table else ends
        self._width = data.sizes.observation

    def __call__(self, chosen: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        start, goal = (self._read(rows[chosen]) for rows in self._rows)
        return start, goal

    def moments(self, chosen: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and deviation [O] to standardise by, which an observation's seconds share."""
        x = torch.cat(self(evenly(chosen, 2048))).reshape(-1, self._width // SECONDS)
        mean, std = feature_scales(x)
        return mean.repeat(SECONDS), std.repeat(SECONDS)

    def _read(self, rows: np.ndarray) -> torch.Tensor:
        if self._table is None:
            return torch.zeros(len(rows), self._width).scatter_(1, torch.tensor(rows)[:, None], 1)
        return torch.from_numpy(self._table[rows]).flatten(1)


def evenly(chosen: np.ndarray, most: int | None) -> np.ndarray:
    count = min(len(chosen), most or len(chosen))
    return chosen[np.arange(count) * len(chosen) // max(count, 1)]


def batch_of(step: int, size: int, count: int, seed: int) -> np.ndarray:
    """Which of `count` examples an update takes. Each pass is shuffled anew, and a batch that
    reaches the end of one runs on into the next."""
    passes, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
    return np.concatenate([_order(seed, n, count)[places[passes == n]] for n in np.unique(passes)])


@lru_cache(4)
def _order(seed: int, number: int, count: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "pass", number)).permutation(count)
