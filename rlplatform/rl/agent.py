"""The learning half of an agent: it is given batches from replay, and updates its policy.

Shapes: a batch has B windows of H decisions, time first, and an action has A values.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves_with_path

from rlplatform.core.means import as_numbers
from rlplatform.nn.learners import ALONE, Learners
from rlplatform.rl.policy import Policy, evaluating


class Batch(NamedTuple):
    observations: dict[str, Tensor]  # state [H+1, B, S]; images [H+frames, B, C, h, w] of uint8
    action: Tensor  # [H, B, A], in [-1, 1]
    reward: Tensor  # [H, B]
    terminated: Tensor  # [H, B] of bool. A time limit is not a termination.
    mask: Tensor  # [H, B] of bool, False past the episode's last transition
    weight: Tensor  # [B], the importance weights of prioritised replay
    unseen: Tensor | None = None  # [H, B] of bool: a termination with no next observation on record
    extras: dict[str, Tensor] | None = None  # each [H, B, ...], if the policy declares any


@dataclass(frozen=True)
class Update:
    """What one update reports. Its tensors are read later, so a GPU need not have finished."""

    metrics: Mapping[str, Tensor | float]  # logged as `train/NAME`
    priorities: Tensor | None = None  # [B], the windows' new priorities in replay
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # [H, B, ...] to store, unless NaN
    applied: Tensor | bool = True  # False if the agent skipped it, and then the rest is ignored

    def read_metrics(self) -> dict[str, float]:
        return as_numbers(self.metrics, "Agent.update")


class Agent(ABC):
    """A subclass supplies `update`. Its modules, optimisers and tensors are saved with the run."""

    learners: Learners = ALONE  # Within `update`, these are the processes that share the batch.

    def __init__(self, config: Any, policy: Policy) -> None:
        self.config, self.policy, self.device = config, policy, policy.device
        self.updates = 0  # made so far, which the learner counts

    @abstractmethod
    def update(self, batch: Batch, step: int, seed: int) -> Update:
        """Learn from one batch, at the run's `step`. Each update gets a `seed` of its own."""

    def calibrate(self, statistics: Mapping[str, Any]) -> None:  # noqa: B027
        """Called once, before the first update, with the scale of the states and rewards."""

    def observe_rewards(self, rewards: np.ndarray) -> None:  # noqa: B027
        """Called after that with the rewards of each round, before they are learned from."""

    @torch.no_grad()
    def held_out_losses(self, batch: Batch, step: int, seed: int) -> dict[str, float]:
        """Figures for a batch that is never trained on. They are logged as `eval/NAME`."""
        policy, B = self.policy, batch.action.shape[1]
        first = {key: x[-len(batch.action) - 1] for key, x in batch.observations.items()}
        state = torch.zeros(B, policy.state_size, device=self.device)
        noise = torch.randn(B, policy.noise_size, device=self.device)
        with evaluating(policy):
            action = policy.decide(first, state, noise, explore=False).action
        return {"action_error": policy._action_error(first, action, batch.action[0]).item()}

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to go on, apart from the policy."""
        return {
            name: part if isinstance(part, Tensor) else part.state_dict()
            for name, part in self._parts().items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            saved = state[name]
            if isinstance(part, Tensor):
                part.data = saved.to(part.device)
                continue
            # The learning rate follows the config, which may have changed, unless it is scheduled.
            if isinstance(part, torch.optim.Optimizer) and "initial_lr" not in part.param_groups[0]:
                saved = saved | {"param_groups": part.state_dict()["param_groups"]}
            part.load_state_dict(saved)

    def _parts(self) -> dict[str, Any]:
        """The attributes to save. Lists and dicts of them are searched too."""
        of_policy = {id(x) for x in (*self.policy.modules(), *self.policy.parameters())}
        leaves = tree_leaves_with_path(vars(self))
        return {
            "/".join(str(getattr(key, "key", key)) for key in path): part
            for path, part in leaves
            if (isinstance(part, Tensor) or hasattr(part, "load_state_dict"))
            and id(part) not in of_policy
        }
