"""All that the policy has seen as one vector, on which a denoiser is conditioned."""

import torch
from torch import Tensor, nn

from rlplatform.algorithms.imitation.head import Seen, Sizes


class SpatialSoftmax(nn.Module):
    """A map [N, C, h, w] to the expected places [N, 2K] of K points (Levine et al., 2016)."""

    places: Tensor

    def __init__(self, channels: int, height: int, width: int, points: int) -> None:
        super().__init__()
        self.scores = nn.Conv2d(channels, points, 1)
        y, x = torch.meshgrid(
            torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij"
        )
        self.register_buffer("places", torch.stack([x, y], 2).flatten(0, 1), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        weights = self.scores(maps).flatten(2).float().softmax(2)
        # Mixed precision would round a matrix product, and a place needs more than 8 bits.
        return (weights[..., None] * self.places).sum(2).flatten(1)


class Condition(nn.Module):
    def __init__(self, sizes: Sizes, keypoints: int) -> None:
        super().__init__()
        self.cameras = nn.ModuleList(_readout(*shape, keypoints) for shape in sizes.maps)
        self.size = sizes.history * (sizes.state + 2 * keypoints * len(sizes.maps))

    def forward(self, seen: Seen) -> Tensor:
        """[B, size]: each observation's state and cameras, the oldest first."""
        features = [
            readout(maps.flatten(0, 1)).unflatten(0, maps.shape[:2])
            for readout, maps in zip(self.cameras, seen.maps, strict=True)
        ]
        return torch.cat([seen.state, *features], 2).flatten(1)


def _readout(channels: int, height: int, width: int, keypoints: int) -> nn.Module:
    size = 2 * keypoints
    if height * width == 1:  # It has no places to tell apart.
        return nn.Sequential(nn.Flatten(), nn.Linear(channels, size), nn.LayerNorm(size))
    points = SpatialSoftmax(channels, height, width, keypoints)
    return nn.Sequential(points, nn.Linear(size, size), nn.ReLU())
