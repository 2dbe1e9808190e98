"""Flow matching (Lipman et al., 2023), and the plain regression that it is compared with."""

import torch
from torch import Tensor, nn

from rlplatform.algorithms.imitation.head import LEVELS, Head, Seen, Sizes
from rlplatform.supervised.draws import ShardedNoise


class FlowHead(Head):
    """It learns the velocity along the straight line from noise, at t = 0, to a chunk, at t = 1."""

    def __init__(self, condition: nn.Module, denoiser: nn.Module, sizes: Sizes, steps: int) -> None:
        super().__init__()
        self.condition, self.denoiser, self._steps = condition, denoiser, steps
        self._shape, self.noise_size = (sizes.chunk, sizes.action), sizes.chunk * sizes.action

    def loss(self, seen: Seen, chunk: Tensor, real: Tensor, draws: ShardedNoise) -> Tensor:
        t, noise = draws.uniform(), draws.normal(*self._shape)
        x = torch.lerp(noise, chunk, t[:, None, None])
        velocity = self.denoiser(x, LEVELS * t, self.condition(seen))
        return (velocity - (chunk - noise)).square().mean((1, 2))

    def sample(self, seen: Seen, noise: Tensor) -> Tensor:
        x, condition = noise.unflatten(1, self._shape), self.condition(seen)
        for step in range(self._steps):  # Euler's method
            time = torch.full_like(noise[:, 0], LEVELS * step / self._steps)
            x = x + self.denoiser(x, time, condition) / self._steps
        return x


class RegressionHead(Head):
    """It learns the mean chunk, which is a poor one wherever the demonstrations differ."""

    def __init__(self, condition: nn.Module, denoiser: nn.Module, sizes: Sizes) -> None:
        super().__init__()
        self.condition, self.denoiser = condition, denoiser
        self._shape = sizes.chunk, sizes.action

    def loss(self, seen: Seen, chunk: Tensor, real: Tensor, draws: ShardedNoise) -> Tensor:
        return (self._predict(seen) - chunk).square().mean((1, 2))

    def sample(self, seen: Seen, noise: Tensor) -> Tensor:
        return self._predict(seen)

    def _predict(self, seen: Seen) -> Tensor:
        x = seen.state.new_zeros(seen.state.shape[0], *self._shape)
        return self.denoiser(x, x[:, 0, 0], self.condition(seen))
