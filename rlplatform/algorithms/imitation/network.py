"""The network that is trained: backbones, coordinates and a head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.imitation.act import ACTHead
from rlplatform.algorithms.imitation.condition import Condition
from rlplatform.algorithms.imitation.coordinates import Coordinates
from rlplatform.algorithms.imitation.diffusion import DiffusionHead
from rlplatform.algorithms.imitation.flow import FlowHead, RegressionHead
from rlplatform.algorithms.imitation.head import Head, Seen, Sizes
from rlplatform.algorithms.imitation.mlp import ResidualMLP
from rlplatform.algorithms.imitation.unet import UNet
from rlplatform.nn.backbones import Pretrained, SmallCNN, fold_batch_norms
from rlplatform.nn.layers import feature_scales
from rlplatform.supervised.draws import ShardedNoise

if TYPE_CHECKING:
    from rlplatform.algorithms.imitation.config import ImitationModelConfig


def make_head(config: ImitationModelConfig, sizes: Sizes) -> Head:
    if config.head == "act":
        return ACTHead(sizes, config.act)
    condition = Condition(sizes, config.keypoints)
    denoiser: nn.Module
    if config.denoiser == "unet":
        denoiser = UNet(sizes.action, condition.size, config.unet)
    else:
        denoiser = ResidualMLP(sizes, condition.size, config.mlp.hidden, config.mlp.blocks)
    if config.head == "diffusion":
        return DiffusionHead(condition, denoiser, sizes, config.sampling_steps)
    if config.head == "mse":
        return RegressionHead(condition, denoiser, sizes)
    return FlowHead(condition, denoiser, sizes, config.sampling_steps)


class TrainedCameras(nn.Module):
    """Each camera's pictures [N, C, h, w] to a feature map."""

    def __init__(
        self,
        make: Callable[[], Pretrained | SmallCNN],
        shapes: Sequence[Sequence[int]],
        share: bool,
    ) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(make() for _ in (shapes[:1] if share else shapes))
        fold_batch_norms(self.backbones)
        maps = self([torch.zeros(1, *shape) for shape in shapes])
        self.shapes = tuple(tuple(each.shape[1:]) for each in maps)
        # Freeze the parameters that go unused, or DDP would wait for their gradients forever.
        if total := [each.sum() for each in maps if each.requires_grad]:
            torch.stack(total).sum().backward()
            for parameter in self.parameters():
                parameter.requires_grad_(parameter.grad is not None)
            self.zero_grad()

    def forward(self, cameras: Sequence[Tensor]) -> list[Tensor]:
        return [
            self.backbones[number % len(self.backbones)].feature_map(x.expand(-1, 3, -1, -1))  # type: ignore[operator]
            for number, x in enumerate(cameras)
        ]


class FrozenCameras(nn.Module):
    """Each camera's features [N, F] from a frozen backbone, standardised, as a map of one cell."""

    mean: Tensor
    std: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self._widths, self.shapes = list(widths), tuple((width, 1, 1) for width in widths)
        self.register_buffer("mean", torch.zeros(sum(widths)))
        self.register_buffer("std", torch.ones(sum(widths)))

    def fit(self, cameras: Sequence[Tensor]) -> None:
        self.mean, self.std = feature_scales(torch.cat(list(cameras), 1))

    def forward(self, cameras: Sequence[Tensor]) -> list[Tensor]:
        x = (torch.cat(list(cameras), 1) - self.mean) / self.std
        return list(x[:, :, None, None].split(self._widths, 1))


class Network(nn.Module):
    """States are [B, T, S], each camera is [B, T, ...], and the task's number is [B]."""

    def __init__(
        self,
        config: ImitationModelConfig,
        coordinates: Coordinates,
        cameras: TrainedCameras | FrozenCameras,
        tasks: int,
    ) -> None:
        """`tasks` is 0 unless there are several to tell apart."""
        super().__init__()
        self.coordinates, self.cameras, self._tasks = coordinates, cameras, tasks
        history, state = coordinates.states.centre.shape
        chunk, action = coordinates.chunks.centre.shape
        self.head = make_head(config, Sizes(history, state + tasks, cameras.shapes, chunk, action))

    def forward(
        self,
        states: Tensor,
        cameras: Sequence[Tensor],
        task: Tensor,
        chunks: Tensor,
        real: Tensor,
        draws: ShardedNoise,
    ) -> Tensor:
        """The loss [B] on recorded chunks [B, H, A], of which the `real` [B, H] are not padding."""
        encoded = self.coordinates.encode_chunks(chunks, states)
        return self.head.loss(self._see(states, cameras, task), encoded, real, draws)

    def sample(
        self, states: Tensor, cameras: Sequence[Tensor], task: Tensor, noise: Tensor
    ) -> Tensor:
        """A chunk [B, H, A], in the dataset's units."""
        encoded = self.head.sample(self._see(states, cameras, task), noise)
        return self.coordinates.decode_chunks(encoded, states)

    def _see(self, states: Tensor, cameras: Sequence[Tensor], task: Tensor) -> Seen:
        state, history = self.coordinates.encode_states(states), states.shape[1]
        if self._tasks:
            one_hot = F.one_hot(task, self._tasks).to(state.dtype)
            state = torch.cat([state, one_hot[:, None].expand(-1, history, -1)], 2)
        maps = self.cameras([x.flatten(0, 1) for x in cameras]) if cameras else []
        return Seen(state, [x.unflatten(0, (-1, history)) for x in maps])
