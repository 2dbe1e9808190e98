"""The task-oriented latent dynamics model: an encoder, and heads on its latent z.

Widths: L latent, M hidden, A action, E members of the Q ensemble.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rlplatform.nn.layers import EnsembleLayerNorm, EnsembleLinear, orthogonal_init

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import ModelConfig

Shapes = Mapping[str, tuple[int, ...]]


class WorldModel(nn.Module):
    state_mean: Tensor
    state_std: Tensor
    reward_scale: Tensor

    def __init__(self, config: ModelConfig, shapes: Shapes, actions: int, with_value: bool) -> None:
        """`shapes` are those of one prepared observation, before its images are stacked."""
        super().__init__()
        L, M = config.latent, config.hidden
        self.action_size = actions
        self.encoder = Encoder(config, shapes)
        self.dynamics = nn.Sequential(*_block(config, L + actions, L), *_squash(config))
        self.reward = nn.Sequential(*_block(config, L + actions, 1))
        self.policy = nn.Sequential(*_block(config, L, actions), nn.Tanh())
        self.q = QEnsemble(config.q_count, L + actions, M)
        self.value = None
        if with_value:
            self.value = nn.Sequential(
                *(nn.Linear(L, M), nn.LayerNorm(M), nn.Tanh()),
                *(nn.Linear(M, M), nn.ELU(), nn.Linear(M, 1)),
            )
        self.apply(orthogonal_init)
        for head in (self.reward, self.q.layers):
            nn.init.zeros_(head[-1].get_parameter("weight"))
        self.register_buffer("state_mean", torch.zeros(shapes.get("state", 0)))
        self.register_buffer("state_std", torch.ones(shapes.get("state", 0)))
        self.register_buffer("reward_scale", torch.ones(()))

    def scale(self, seen: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """An encoder's input: standardised states, and images from uint8 to [0, 1]."""
        return {
            key: (x - self.state_mean) / self.state_std if key == "state" else x.float() / 255
            for key, x in seen.items()
        }

    def encode(self, seen: Mapping[str, Tensor]) -> Tensor:
        return self.encoder(self.scale(seen))

    def next(self, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """d(z, a) as [..., L], and R(z, a) as [...]."""
        za = torch.cat([z, a], -1)
        return self.dynamics(za), self.reward(za).squeeze(-1)

    def pi(self, z: Tensor, noise: Tensor) -> Tensor:
        """μ(z) plus `noise`, which is σε, both clipped. Gradients pass the outer clip."""
        a = self.policy(z) + noise.clamp(-0.3, 0.3)
        return a + (a.clamp(-1 + 1e-6, 1 - 1e-6) - a).detach()

    def V(self, z: Tensor) -> Tensor:
        assert self.value is not None
        return self.value(z).squeeze(-1)


class Encoder(nn.Module):
    """The mean of one latent for the state and one for each camera: [..., L]."""

    def __init__(self, config: ModelConfig, shapes: Shapes) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        for key, shape in shapes.items():
            if key == "state":
                width = config.encoder_hidden
                layers = [nn.Linear(shape[0], width), nn.ELU()]
            else:
                layers, width = _convolutions(shape[0] * config.frames, *shape[1:])
            self.parts[key] = nn.Sequential(
                *layers, nn.Linear(width, config.latent), *_squash(config)
            )

    def forward(self, x: Mapping[str, Tensor]) -> Tensor:
        latents = []
        for key, part in self.parts.items():
            if key == "state":
                latents.append(part(x[key]))
            else:
                images = x[key].flatten(0, -4).contiguous(memory_format=torch.channels_last)
                latents.append(part(images).unflatten(0, x[key].shape[:-3]))
        return latents[0] if len(latents) == 1 else torch.stack(latents).mean(0)


class QEnsemble(nn.Module):
    """Every member's Q(z, a) in one pass: [E, ...]."""

    def __init__(self, members: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.members = members
        self.layers = nn.Sequential(
            EnsembleLinear(members, inputs, hidden),
            EnsembleLayerNorm(members, hidden),
            nn.Tanh(),
            EnsembleLinear(members, hidden, hidden),
            nn.ELU(),
            EnsembleLinear(members, hidden, 1),
        )

    def forward(self, z: Tensor, a: Tensor) -> Tensor:
        za = torch.cat([z, a], -1).flatten(0, -2).expand(self.members, -1, -1)
        return self.layers(za).reshape(self.members, *z.shape[:-1])


def _block(config: ModelConfig, inputs: int, outputs: int) -> list[nn.Module]:
    M = config.hidden

    def activation() -> list[nn.Module]:
        return [nn.LayerNorm(M), nn.Mish()] if config.layer_norm else [nn.ELU()]

    hidden = [nn.Linear(inputs, M), *activation(), nn.Linear(M, M), *activation()]
    return [*hidden, nn.Linear(M, outputs)]


def _squash(config: ModelConfig) -> list[nn.Module]:
    return [nn.LayerNorm(config.latent), nn.Sigmoid()] if config.layer_norm else []


def _convolutions(channels: int, height: int, width: int) -> tuple[list[nn.Module], int]:
    """The papers' four layers, and the features they end in. A small image gets those that fit."""
    layers: list[nn.Module] = []
    for kernel in (7, 5, 3, 3):
        if min(height, width) >= kernel:
            layers += [nn.Conv2d(channels, 32, kernel, stride=2), nn.ReLU(inplace=True)]
            channels, height, width = 32, (height - kernel) // 2 + 1, (width - kernel) // 2 + 1
    return [*layers, nn.Flatten()], channels * height * width
