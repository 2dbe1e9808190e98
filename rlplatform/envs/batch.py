"""The interface through which a collector steps environments, whether one or a thousand."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

# Each input of the spaces by its name, as an array or as a tensor on the simulator's device.
Observations = dict[str, Any]  # each [N, ...]


class Steps(NamedTuple):
    """One step of N environments. Its arrays are the caller's, and no later step changes them."""

    observations: Observations  # what the actions led to, which is the final one where it ended
    reward: list[float]
    terminated: list[bool]
    truncated: list[bool]
    success: Sequence[bool | None]  # None if the environment does not say
    executed_action: Sequence[np.ndarray | None]  # likewise
    corrected: Sequence[bool | None]  # likewise; whether a person chose that action
    # True where the step ignored its action, and `observations` has a new episode's first.
    only_reset: Sequence[bool]
    # The first observations of the episodes that began at once, in the rows of those that ended.
    restarted: Observations | None = None
    final_unseen: bool = False  # The simulator gave no final observation for those that ended.


class EnvBatch(Protocol):
    size: int

    def reset(self, seed: int) -> Observations:
        """Start all afresh. What follows depends only on `seed` and on the actions."""

    def step(self, commands: Tensor) -> Steps:
        """Take actions [N, ...] in the environment's own units, from any device."""

    @property
    def frame_rate(self) -> float | None:
        """The steps per second of a video, or None if it cannot be drawn."""

    def render(self) -> np.ndarray:
        """A picture [h, w, 3] of the first environment."""

    def close(self) -> None: ...
