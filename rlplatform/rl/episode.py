"""One episode of experience."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Episode:
    """T decisions, and the T+1 observations around them."""

    observations: dict[str, np.ndarray]  # each [T+1, ...]
    actions: np.ndarray  # [T, A], in [-1, 1]
    rewards: np.ndarray  # [T], summed over a repeated action
    terminated: bool  # False if it was cut short, so that its last state still has a value

    def __len__(self) -> int:
        return len(self.actions)
