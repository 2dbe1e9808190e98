"""What every head is given, and what it has to do.

B is the batch, T the history, H the chunk's length, and A the width of a scaled action.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from rlplatform.supervised.draws import ShardedNoise

LEVELS = 100  # of diffusion's noise. Every denoiser takes its time in these units.


class Sizes(NamedTuple):
    history: int
    state: int  # It is 0 if there are only cameras.
    maps: tuple[tuple[int, int, int], ...]  # each camera's [C, h, w]
    chunk: int
    action: int


class Seen(NamedTuple):
    state: Tensor  # [B, T, S], scaled. If there are several tasks, it ends in the task as one-hot.
    maps: list[Tensor]  # each camera's features, [B, T, C, h, w]. Frozen ones have h = w = 1.


class Head(nn.Module, ABC):
    noise_size = 0  # the standard normal draws that `sample` takes for one chunk

    @abstractmethod
    def loss(self, seen: Seen, chunk: Tensor, real: Tensor, draws: ShardedNoise) -> Tensor:
        """[B], for chunks [B, H, A]. `real` [B, H] is False where an episode's end is padded."""

    @abstractmethod
    def sample(self, seen: Seen, noise: Tensor) -> Tensor:
        """A chunk [B, H, A], which depends on nothing random but `noise` [B, noise_size]."""
