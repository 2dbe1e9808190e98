"""`planner.score` for large plans on a CPU: the same sums, with nothing computed twice."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.model import LatentModel
from rlplatform.nn.frozen import Buffers, Frozen

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

# The smallest plan, in candidates × hidden units, for which this is faster. Below that, Python's
# overhead outweighs the work. A compiled plan has no such overhead, so it wins at larger sizes too.
SMALLEST = 2**14
TOGETHER = 32  # smaller plans that are scored in one turn


def is_worthwhile(config: TDMPCConfig, plans: int = 1) -> bool:
    candidates = config.planner.samples + config.planner.policy_samples
    compiled = config.compile and plans == 1  # Compiled plans take turns, however many there are.
    return plans * candidates * config.model.hidden >= SMALLEST * (8 if compiled else 1)


class Scorer:
    """Scores the rounds of one plan. Environments take turns, so that each fits in the cache."""

    def __init__(
        self, model: LatentModel, config: TDMPCConfig, int8: bool, together: int = 1
    ) -> None:
        self._together = together
        self.config, self.model, buffers = config, copy(model), Buffers()
        self.model._modules = dict(model._modules)  # The copy has its methods, on frozen heads.
        heads = ["dynamics", "reward", "policy"]
        if model.predicts_termination:
            heads.append("termination")
        for name in heads:
            setattr(self.model, name, Frozen(getattr(model, name), buffers, int8))
        self.model.q = _Members(model.q, buffers, int8)
        self._from_policy: dict[int, planner.LatentRollout] = {}

    def __call__(self, z: Tensor, actions: Tensor, noise: Tensor, pair: Tensor) -> Tensor:
        turns = zip(*(x.split(self._together) for x in (z, actions, noise, pair)), strict=True)
        return torch.cat([self._score(index, *turn) for index, turn in enumerate(turns)])

    def _score(self, index: int, z: Tensor, actions: Tensor, noise: Tensor, pair: Tensor) -> Tensor:
        model, config, N = self.model, self.config, self.config.planner.samples
        if known := self._from_policy.get(index):  # The policy's sequences never change.
            drawn = planner.roll_out(model, config, z, actions[:, :, :N])
            rollout = planner.LatentRollout(
                *(torch.cat(x, 1) for x in zip(drawn, known, strict=True))
            )
        else:
            rollout = planner.roll_out(model, config, z, actions)
            self._from_policy[index] = planner.LatentRollout(*(x[:, N:] for x in rollout))
        if self._together == 1 and not config.planner.uncertainty:  # It needs only the pair.
            model.q.asked, pair = pair[0].tolist(), torch.tensor([[0, 1]])
        return planner.add_final_value(model, config, rollout, actions.shape[1], noise, pair)


class _Members(nn.Module):
    def __init__(self, q: Any, buffers: Buffers, int8: bool) -> None:
        super().__init__()
        self._each = [Frozen(q.stack(), buffers, int8, member) for member in range(q.members)]
        self._value, self.asked = q.value, list(range(q.members))

    def forward(self, z: Tensor, a: Tensor) -> Tensor:
        za = torch.cat([z, a], -1)
        return self._value(torch.stack([self._each[member](za) for member in self.asked]))
