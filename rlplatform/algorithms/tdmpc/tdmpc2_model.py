"""TD-MPC2's world model (Hansen et al., 2024).

Widths: L latent, M hidden, A action, E members of the Q ensemble.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc.model import Encoder, LatentModel, Shapes, convolutions
from rlplatform.nn.layers import EnsembleLayerNorm, EnsembleLinear, of_members
from rlplatform.nn.mish import Mish
from rlplatform.nn.two_hot import BINS, expected_value

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import WorldModelConfig

SIMPLEX = 8  # values in each of SimNorm's groups


class TDMPC2Model(LatentModel):
    has_terminated: Tensor  # with `termination=auto`: whether an episode has, in this run's data

    def __init__(
        self, config: WorldModelConfig, shapes: Shapes, actions: int, q_sees_actions: bool = True
    ) -> None:
        super().__init__(shapes, actions)
        L, M = config.latent + self.context_size, config.hidden
        self.encoder = Encoder(shapes, partial(_encoder, config))
        self.dynamics = nn.Sequential(
            *_mlp(L + actions, M, M, config.latent), nn.LayerNorm(config.latent), SimNorm()
        )
        self.reward = nn.Sequential(*_mlp(L + actions, M, M, BINS))
        self.policy = nn.Sequential(*_mlp(L, M, M, 2 * actions))
        self.q = TwoHotQEnsemble(
            config.q_count, L + actions if q_sees_actions else L, M, config.dropout
        )
        self.termination = nn.Sequential(*_mlp(L, M, M, 1)) if config.termination else None
        for layer in self.modules():
            if isinstance(layer, nn.Linear | EnsembleLinear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        for head in (self.reward, self.q.rest):
            nn.init.zeros_(head[-1].get_parameter("weight"))
        self.predicts_termination = config.termination is True
        if self.termination and config.termination == "auto":
            # The head may come into use late, and must not end every plan until it has learned.
            nn.init.constant_(self.termination[-1].get_parameter("bias"), -3)
            self.register_buffer("has_terminated", torch.tensor(False))
            self.register_load_state_dict_post_hook(_follow_terminations)

    def scale(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = super().scale(observation)
        return {key: x - 0.5 if key.startswith("image") else x for key, x in scaled.items()}

    def next(self, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        za = torch.cat([z, a], -1)
        return self.next_latent(za), expected_value(self.reward(za))

    def pi(self, z: Tensor, eps: Tensor) -> Tensor:
        return self.sample(z, eps)[0]

    def sample(self, z: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """tanh(μ + σε), and the log-probability [...] of μ + σε."""
        mean, x = self.policy(z).chunk(2, -1)
        log_std = -10 + 6 * (x.tanh() + 1)
        log_prob = -0.5 * eps.square() - log_std - 0.5 * math.log(2 * math.pi)
        return self.masked(z, (mean + log_std.exp() * eps).tanh()), self.masked(z, log_prob).sum(-1)

    def mean_action(self, z: Tensor) -> Tensor:
        return self.masked(z, self.policy(z)[..., : self.action_size].tanh())

    def value_of_pair(self, q: Tensor) -> Tensor:
        return q.mean(0)

    def continues(self, z: Tensor) -> Tensor | None:
        if self.termination is None or not self.predicts_termination:
            return None
        return self.termination(z).squeeze(-1) <= 0


def _follow_terminations(model: TDMPC2Model, incompatible_keys: object) -> None:
    model.predicts_termination = bool(model.has_terminated)


class SimNorm(nn.Module):
    """A softmax within each group of 8, which keeps a latent bounded and sparse."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, SIMPLEX)).softmax(-1).flatten(-2)


class TwoHotQEnsemble(nn.Module):
    """Every member's Q(z, a) in one pass, as [E, ...], or that of `only` some members."""

    def __init__(self, members: int, inputs: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.members, self.dropout = members, dropout
        self.first = EnsembleLinear(members, inputs, hidden, orthogonal=False)
        self.rest = nn.Sequential(
            *(EnsembleLayerNorm(members, hidden), Mish()),
            EnsembleLinear(members, hidden, hidden, orthogonal=False),
            *(EnsembleLayerNorm(members, hidden), Mish()),
            EnsembleLinear(members, hidden, BINS, orthogonal=False),
        )

    def forward(
        self, z: Tensor, a: Tensor, kept: Tensor | None = None, only: Tensor | None = None
    ) -> Tensor:
        return expected_value(self.logits(z, a, kept, only))

    def logits(
        self, z: Tensor, a: Tensor, kept: Tensor | None = None, only: Tensor | None = None
    ) -> Tensor:
        """[E, ..., bins]. There is dropout only if it is told which units are `kept`."""
        x = z if self.first.weight.shape[1] == z.shape[-1] else torch.cat([z, a], -1)  # V, or Q
        members = self.members if only is None else len(only)
        x = self.first(x.flatten(0, -2).expand(members, -1, -1), only)
        if kept is not None:
            x = x * (of_members(kept, only) / (1 - self.dropout))
        for layer in self.rest:
            x = layer(x) if isinstance(layer, Mish) else layer(x, only)
        return x.reshape(members, *z.shape[:-1], BINS)

    def stack(self) -> list[nn.Module]:
        return [self.first, *self.rest]

    value = staticmethod(expected_value)


def _mlp(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), Mish()]
    return layers[:-2]


def _encoder(config: WorldModelConfig, key: str, shape: tuple[int, ...]) -> nn.Module:
    L = config.latent
    if key == "state":
        hidden = [config.encoder_hidden] * (config.encoder_layers - 1)
        return nn.Sequential(*_mlp(shape[0], *hidden, L), nn.LayerNorm(L), SimNorm())
    layers, width = convolutions(shape[0] * config.frames, *shape[1:], last_stride=1)
    if width == L:  # as it is for the paper's 64×64 pictures
        return nn.Sequential(*layers[:-2], nn.Flatten(), SimNorm())
    return nn.Sequential(*layers, nn.Linear(width, L), nn.LayerNorm(L), SimNorm())
