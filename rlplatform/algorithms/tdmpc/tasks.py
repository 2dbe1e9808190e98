"""What the networks are told about the task, when one agent learns several (Hansen et al., 2024).

A task's context is its learned embedding, the mask of the actions that it uses, and its discount.
The encoder appends it to the latent, and the dynamics pass it on unchanged. Every head therefore
sees it, and the planner and the losses need no argument for the task.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.core.spaces import Spaces
from rlplatform.nn.growing import widen, with_means
from rlplatform.nn.prepare import prepared_shapes

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig
    from rlplatform.algorithms.tdmpc.policy import PlanningPolicy


class TaskContext(nn.Module):
    masks: Tensor  # [T, A]
    discounts: Tensor  # [T, 1]

    def __init__(self, config: TDMPCConfig, spaces: Spaces) -> None:
        super().__init__()
        self.count, self.actions = spaces.task_slots, spaces.action_size
        self.width = config.model.task_embedding + self.actions + 1
        # The paper starts them near 0. Far apart, they tell the tasks apart from the first update.
        start = torch.randn(self.count, config.model.task_embedding)
        self.embeddings = nn.Parameter(F.normalize(start, dim=1))
        self.register_buffer("masks", torch.zeros(self.count, self.actions), persistent=False)
        self.register_buffer("discounts", torch.zeros(self.count, 1), persistent=False)
        for task in spaces.tasks:
            self.masks[task.index, : task.spaces.action_size] = 1
            self.discounts[task.index] = config._discount_for(task.decisions)

    def forward(self, state: Tensor) -> Tensor:
        """The contexts [..., width] of prepared states, which end in their task as one-hot."""
        table = torch.cat([_within_norm_1(self.embeddings), self.masks, self.discounts], 1)
        return (state[..., -self.count :, None] * table).sum(-2)  # A product could be in bf16.

    def mask(self, z: Tensor) -> Tensor:
        return z[..., -self.actions - 1 : -1].detach()

    def discount(self, z: Tensor) -> Tensor:
        return z[..., -1].detach()


def adapt_weights(
    weights: dict[str, Tensor], stored: Spaces, policy: PlanningPolicy
) -> dict[str, Tensor]:
    """Add the mean embedding for each new task, and zero weights for new states and actions.

    The networks then compute for the stored tasks what they did before.
    """
    weights, key = dict(weights), "model.tasks.embeddings"
    known = [task.index for task in stored.tasks]
    grown = with_means(_within_norm_1(weights[key]), known, policy.spaces.task_slots)
    weights[key] = torch.cat([weights[key], grown[stored.task_slots :]])  # Old ones stay unscaled.

    def layouts(spaces: Spaces, key: str) -> list[list[int]]:
        """What may lie side by side along an axis of that tensor."""
        S, A = prepared_shapes(spaces, None)["state"][0] - spaces.task_slots, spaces.action_size
        context, L = [policy.config.model.task_embedding, A, 1], policy.config.model.latent
        if key.startswith("model.encoder."):
            return [[S, *context]]
        if key.startswith("model.policy."):
            return [[L, *context], [A], [A, A]]  # TD-MPC2's gives μ and then log σ.
        return [[L, *context], [L, *context, A], [S], [A]]

    for key, own in policy.state_dict().items():
        fill = 1 if key in ("model.state_std", "model.trust_region_unit") else 0
        for old, new in zip(layouts(stored, key), layouts(policy.spaces, key), strict=True):
            sizes = zip(weights.get(key, own).shape, own.shape, strict=False)
            for axis, (before, after) in enumerate(sizes):
                if sum(old) == before != after == sum(new):
                    weights[key] = widen(weights[key], axis, old, new, fill)
    return weights


def _within_norm_1(embeddings: Tensor) -> Tensor:
    return embeddings / embeddings.norm(dim=1, keepdim=True).clamp(min=1.0)
