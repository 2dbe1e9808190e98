"""The task-oriented latent dynamics model: an encoder, and heads on its latent z.

Widths: L latent, M hidden, A action, E members of the Q ensemble.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlplatform.nn.layers import EnsembleLayerNorm, EnsembleLinear, orthogonal_init
from rlplatform.nn.mish import Mish

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig, WorldModelConfig
    from rlplatform.algorithms.tdmpc.tasks import TaskContext

Shapes = Mapping[str, tuple[int, ...]]


class LatentModel(nn.Module, ABC):
    """What the planner and the update need of any paper's networks."""

    predicts_termination = False
    imitates_planner = False  # If so, replay keeps the planner's distribution for each decision.
    encoder: Encoder
    dynamics: nn.Sequential
    policy: nn.Sequential
    q: Any  # (z, a) to every member's value: [E, ...]
    state_mean: Tensor
    state_std: Tensor
    reward_scale: Tensor
    trust_region_unit: Tensor | None  # [A], the dataset's mean change of action, if plans need it

    def __init__(self, shapes: Shapes, actions: int) -> None:
        """`shapes` are those of one prepared observation, before its images are stacked.

        With several tasks, `shapes["task"]` is that of their context, which latents then end in.
        """
        super().__init__()
        self.action_size, self.context_size = actions, shapes.get("task", (0,))[0]
        self.tasks: TaskContext | None = None
        self.register_buffer("state_mean", torch.zeros(shapes.get("state", 0)))
        self.register_buffer("state_std", torch.ones(shapes.get("state", 0)))
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("trust_region_unit", None)

    def scale(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """An encoder's input: standardised states, and images from uint8 to [0, 1]."""
        scaled = {key: x.float() / 255 for key, x in observation.items() if key != "state"}
        if (state := observation.get("state")) is not None:
            if self.tasks:
                scaled["task"], state = self.tasks(state), state[..., : -self.tasks.count]
            scaled["state"] = (state - self.state_mean) / self.state_std
        return scaled

    def encode(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self.encoder(self.scale(observation))

    def next_latent(self, za: Tensor) -> Tensor:
        """d(z, a), from the two side by side."""
        z = self.dynamics(za)
        return torch.cat([z, za[..., z.shape[-1] : -self.action_size]], -1) if self.tasks else z

    def masked(self, z: Tensor, a: Tensor) -> Tensor:
        """Zero in `a` [..., A] the actions that the task of z does not have."""
        return a * self.tasks.mask(z) if self.tasks else a

    def discount(self, z: Tensor, config: TDMPCConfig) -> Any:
        """γ, as one number or else for the task of each latent: [...]."""
        return self.tasks.discount(z) if self.tasks else config.discount

    @abstractmethod
    def next(self, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """d(z, a) as [..., L], and R(z, a) as [...]."""

    @abstractmethod
    def pi(self, z: Tensor, eps: Tensor) -> Tensor:
        """The policy's action [..., A] for standard normal noise ε."""

    @abstractmethod
    def mean_action(self, z: Tensor) -> Tensor: ...

    def values(self, z: Tensor, a: Tensor) -> Tensor:
        """Each member's value [E, ...] of taking `a` at z."""
        return self.q(z, a)

    def final_values(self, z: Tensor, eps: Tensor) -> Tensor:
        """Each member's value [E, ...] of following the policy from z, with which a plan ends."""
        return self.q(z, self.pi(z, eps))

    @abstractmethod
    def value_of_pair(self, q: Tensor) -> Tensor:
        """What a plan makes of two members' values: [2, ...] to [...]."""

    def continues(self, z: Tensor) -> Tensor | None:
        """Whether the episode is thought to go on from z, if there is a head that says."""
        return None


class WorldModel(LatentModel):
    """The networks of FOWM and of the original."""

    def __init__(
        self, settings: TDMPCConfig, shapes: Shapes, actions: int, with_value: bool
    ) -> None:
        super().__init__(shapes, actions)
        config, self.policy_std = settings.model, settings.policy_std
        L, M = config.latent + self.context_size, config.hidden
        self.encoder = Encoder(shapes, partial(_encoder, config))
        self.dynamics = nn.Sequential(*_block(config, L + actions, config.latent), *_squash(config))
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

    def next(self, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        za = torch.cat([z, a], -1)
        return self.next_latent(za), self.reward(za).squeeze(-1)

    def pi(self, z: Tensor, eps: Tensor) -> Tensor:
        """μ(z) + σε, with the noise and the sum both clipped. Gradients pass the outer clip."""
        a = self.policy(z) + (self.policy_std * eps).clamp(-0.3, 0.3)
        return self.masked(z, a + (a.clamp(-1 + 1e-6, 1 - 1e-6) - a).detach())

    def mean_action(self, z: Tensor) -> Tensor:
        return self.masked(z, self.policy(z))

    def value_of_pair(self, q: Tensor) -> Tensor:
        return q.amin(0)

    def V(self, z: Tensor) -> Tensor:
        assert self.value is not None
        return self.value(z).squeeze(-1)


class Encoder(nn.Module):
    """The mean of one latent for the state and one for each camera: [..., L]."""

    def __init__(self, shapes: Shapes, make: Callable[[str, tuple[int, ...]], nn.Module]) -> None:
        super().__init__()
        shapes = dict(shapes)
        if context := shapes.pop("task", None):
            shapes["state"] = (shapes["state"][0] + context[0],)
        self.parts = nn.ModuleDict({key: make(key, shape) for key, shape in shapes.items()})

    def forward(self, x: Mapping[str, Tensor]) -> Tensor:
        latents = []
        for key, part in self.parts.items():
            if key == "state":
                latents.append(part(torch.cat([x[key], x["task"]], -1) if "task" in x else x[key]))
            else:
                images = as_convolved(x[key].flatten(0, -4))
                latents.append(part(images).unflatten(0, x[key].shape[:-3]))
        z = latents[0] if len(latents) == 1 else torch.stack(latents).mean(0)
        return torch.cat([z, x["task"]], -1) if "task" in x else z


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

    def stack(self) -> list[nn.Module]:
        return list(self.layers)

    @staticmethod
    def value(output: Tensor) -> Tensor:
        return output.squeeze(-1)


def as_convolved(x: Tensor) -> Tensor:
    """Pictures [N, C, h, w] in the layout that convolutions are fastest in. States stay."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _encoder(config: WorldModelConfig, key: str, shape: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    if key == "state":
        width = shape[0]
        for _ in range(config.encoder_layers - 1):
            layers += [nn.Linear(width, config.encoder_hidden), nn.ELU()]
            width = config.encoder_hidden
    else:
        layers, width = convolutions(shape[0] * config.frames, *shape[1:])
    return nn.Sequential(*layers, nn.Linear(width, config.latent), *_squash(config))


def _block(config: WorldModelConfig, inputs: int, outputs: int) -> list[nn.Module]:
    M = config.hidden

    def activation() -> list[nn.Module]:
        return [nn.LayerNorm(M), Mish()] if config.layer_norm else [nn.ELU()]

    hidden = [nn.Linear(inputs, M), *activation(), nn.Linear(M, M), *activation()]
    return [*hidden, nn.Linear(M, outputs)]


def _squash(config: WorldModelConfig) -> list[nn.Module]:
    return [nn.LayerNorm(config.latent), nn.Sigmoid()] if config.layer_norm else []


def convolutions(channels: int, *sides: int, last_stride: int = 2) -> tuple[list[nn.Module], int]:
    """The papers' four layers, and the features they end in. A small image gets those that fit."""
    layers: list[nn.Module] = []
    for kernel, stride in ((7, 2), (5, 2), (3, 2), (3, last_stride)):
        if min(sides) >= kernel:
            layers += [nn.Conv2d(channels, 32, kernel, stride), nn.ReLU(inplace=True)]
            channels, sides = 32, tuple((side - kernel) // stride + 1 for side in sides)
    return [*layers, nn.Flatten()], channels * sides[0] * sides[1]
