"""A denoiser of your own: `rlplatform run diffusion model.denoiser=examples.denoiser:Attending`."""

import torch
from torch import Tensor, nn


class Attending(nn.Module):
    """A transformer over the plan's rows and one token that holds the condition."""

    def __init__(
        self, horizon: int, actions: int, tasks: int, observation: int, width: int = 64
    ) -> None:
        super().__init__()
        self.read, self.write = nn.Linear(actions, width), nn.Linear(width, actions)
        self.known = nn.Linear(tasks + 2 * observation + 1, width)
        self.position = nn.Parameter(torch.randn(horizon, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True)
                for _ in range(2)
            )
        )

    def forward(
        self, x: Tensor, level: Tensor, task: Tensor, start: Tensor, goal: Tensor
    ) -> Tensor:
        """The clean plan [B, T, A], from the noisy one, its level [B] and the condition."""
        known = self.known(torch.cat([task, start, goal, level[:, None].log1p()], 1))
        tokens = torch.cat([known[:, None], self.read(x) + self.position], 1)
        return self.write(self.layers(tokens)[:, 1:])
