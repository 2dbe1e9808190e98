"""Training noise: Gaussian as in PDPP, or masked by the true steps as in ActionDiffusion."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.supervised.draws import ShardedNoise


def normalise(table: Tensor, how: str) -> Tensor:
    """Normalise the step embeddings [A, D]. Constant entries become 0."""
    if how == "minmax":
        low, high = table.min(), table.max()
        centre, spread = (high + low) / 2, (high - low) / 2
    else:
        centre, spread = table.mean(0), table.std(0, correction=0)
    return torch.where(spread > 1e-6 * table.abs().max(), (table - centre) / spread, 0)


@dataclass(frozen=True)
class Gaussian:
    sizes: Sizes

    def __call__(self, actions: Tensor, draws: ShardedNoise) -> Tensor:
        """ε [B, T, A], for the plans `actions` [B, T]."""
        return draws.normal(self.sizes.horizon, self.sizes.actions)

    def prior(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation [T, A] that sampling starts from, given the training plans."""
        shape = self.sizes.horizon, self.sizes.actions
        return torch.zeros(shape), torch.ones(shape)


@dataclass(frozen=True)
class Additive(Gaussian):
    """Not in the paper: it adds A evenly spaced entries of a step's embedding to the Gaussian."""

    embeddings: Tensor
    multi: bool

    def __call__(self, actions: Tensor, draws: ShardedNoise) -> Tensor:
        return super().__call__(actions, draws) + self._mask(actions)

    def prior(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        total = squares = torch.zeros((), dtype=torch.float64)
        for some in actions.split(1024):
            mask = self._mask(some.to(self.embeddings.device)).cpu().double()
            total, squares = total + mask.sum(0), squares + mask.square().sum(0)
        mean = total / len(actions)
        return mean.float(), (1 + squares / len(actions) - mean**2).sqrt().float()

    def _mask(self, actions: Tensor) -> Tensor:
        count, width = self.embeddings.shape
        columns = torch.arange(count, device=actions.device) * width // count
        mask = self.embeddings[:, columns][actions]
        return mask.cumsum(1) if self.multi else mask


@dataclass(frozen=True)
class Released(Gaussian):
    """The noise of ActionDiffusion's released code, whose mask overwrites the Gaussian.

    Only the action columns are computed. That code has one rule for COIN and one for the other
    datasets. Here, COIN's rule applies whenever there are more steps than embedding entries.
    """

    embeddings: Tensor
    multi: bool

    def __call__(self, actions: Tensor, draws: ShardedNoise) -> Tensor:
        horizon, count, tasks, observation = self.sizes
        embedded, width = self.embeddings[actions], self.embeddings.shape[1]
        if self.multi and count <= width:  # No Gaussian noise is left.
            return embedded.gather(2, draws.integers(width, horizon, count)).cumsum(1)

        if count > width:
            offset = draws.integers(count - width, horizon, 1)
        else:  # The mask may land anywhere in the row, and the projection erases most of those.
            positions = max(1, tasks + count + observation - width)
            offset = draws.integers(positions, horizon, 1) - tasks
        entry = torch.arange(count, device=actions.device) - offset
        covered = (entry >= 0) & (entry < width)
        mask = embedded.gather(2, entry.clamp(0, width - 1))
        noise = torch.where(covered, mask, super().__call__(actions, draws))
        if self.multi:
            for row in range(1, horizon):
                noise[:, row] += covered[:, row] * noise[:, row - 1]
        return noise
