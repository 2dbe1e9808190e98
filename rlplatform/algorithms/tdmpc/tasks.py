"""What the networks are told about the task, when one agent learns several (Hansen et al., 2024).

A task's context is its learned embedding, the mask of the actions that it uses, and its discount.
The encoder appends it to the latent, and the dynamics pass it on unchanged. Every head therefore
sees it, and the planner and the losses need no argument for the task.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.core.spaces import Task

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig


class TaskContext(nn.Module):
    masks: Tensor  # [T, A]
    discounts: Tensor  # [T, 1]

    def __init__(self, config: TDMPCConfig, tasks: Sequence[Task], actions: int) -> None:
        super().__init__()
        self.count, self.actions = len(tasks), actions
        self.width = config.model.task_embedding + actions + 1
        # The paper starts them near 0. Far apart, they tell the tasks apart from the first update.
        start = torch.randn(self.count, config.model.task_embedding)
        self.embeddings = nn.Parameter(F.normalize(start, dim=1))
        masks = [[float(i < task.spaces.action_size) for i in range(actions)] for task in tasks]
        discounts = [[_discount(config, task)] for task in tasks]
        self.register_buffer("masks", torch.tensor(masks), persistent=False)
        self.register_buffer("discounts", torch.tensor(discounts), persistent=False)

    def forward(self, state: Tensor) -> Tensor:
        """The contexts [..., width] of prepared states, which end in their task as one-hot."""
        embeddings = self.embeddings / self.embeddings.norm(dim=1, keepdim=True).clamp(min=1.0)
        table = torch.cat([embeddings, self.masks, self.discounts], 1)
        return (state[..., -self.count :, None] * table).sum(-2)  # A product could be in bf16.

    def mask(self, z: Tensor) -> Tensor:
        return z[..., -self.actions - 1 : -1].detach()

    def discount(self, z: Tensor) -> Tensor:
        return z[..., -1].detach()


def _discount(config: TDMPCConfig, task: Task) -> float:
    if config.discount != "auto":
        return config.discount
    return min(max(1 - 5 / task.decisions, 0.95), 0.995) if task.decisions else 0.995
