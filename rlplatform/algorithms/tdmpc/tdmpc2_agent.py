"""TD-MPC2 (Hansen et al., 2024): two-hot rewards and values, and a policy that keeps entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.tdmpc.agent import Metrics, ModelLoss, TDMPCAgent
from rlplatform.algorithms.tdmpc.batch import Draws, can_act, draw
from rlplatform.algorithms.tdmpc.model import Shapes
from rlplatform.algorithms.tdmpc.tdmpc2_model import TDMPC2Model
from rlplatform.nn.adam import Adam
from rlplatform.nn.two_hot import cross_entropy, expected_value
from rlplatform.rl.agent import Batch

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig
    from rlplatform.algorithms.tdmpc.policy import PlanningPolicy

ENCODER_RATE = 0.3  # as a share of `lr`
SCALE_RATE = 0.01


class TDMPC2Agent(TDMPCAgent):
    variant = "tdmpc2"
    target_networks = ("q",)

    @classmethod
    def make_model(cls, config: TDMPCConfig, shapes: Shapes, actions: int) -> TDMPC2Model:
        return TDMPC2Model(config.model, shapes, actions)

    def __init__(self, config: TDMPCConfig, policy: PlanningPolicy) -> None:
        super().__init__(config, policy)
        self.q_scale = torch.ones((), device=self.device)  # S

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        model, (eps, pair, kept) = self.model, draws.model
        z, z_next = self._encode(batch, draws, model.encoder)
        with torch.no_grad():
            q_next = self.target_q(z_next, model.pi(z_next, eps), only=pair).amin(0)
            y = self._td_target(batch, z_next, q_next)
        return self._two_hot_loss(batch, z, z_next, model.q.logits(z[:-1], batch.action, kept), y)

    def _two_hot_loss(
        self, batch: Batch, z: Tensor, z_next: Tensor, q: Tensor, y: Tensor
    ) -> ModelLoss:
        """The model's loss, given the logits q [E, H, B, bins] and their target y [H, B]."""
        model, a, reward = self.model, batch.action, batch.reward * self.model.reward_scale
        terms = {  # each [H, B]
            "consistency": self._consistency_error(batch, z, z_next),
            "reward": cross_entropy(model.reward(torch.cat([z[:-1], a], -1)), reward),
            "q": cross_entropy(q, y).mean(0),
        }
        terms = self._sum_over_time(batch, terms)
        if model.predicts_termination:
            logit, label = model.termination(z[1:]).squeeze(-1), batch.terminated.float()
            error = F.binary_cross_entropy_with_logits(logit, label, reduction="none")
            terms["termination"] = (batch.mask * error).sum(0)
        loss = self._combine(batch, terms, z, expected_value(q.detach()), y)
        # The bins would hide an infinite reward, which has to skip the update. Adding 0·y would
        # not do, because the compiler drops it.
        finite = (batch.mask * (y + reward)).sum(0).isfinite().all()
        return loss._replace(loss=loss.loss.masked_fill(~finite, torch.nan))

    def policy_loss(
        self, model_loss: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, Metrics]:
        model, z, acting, (eps, pair, kept) = self.model, model_loss.z, can_act(batch), draws.policy
        action, log_prob = model.sample(z, eps)
        q = model.q(z, action, kept, only=pair).mean(0)  # [H+1, B]
        scale = self.q_scale
        if q.requires_grad:
            scale = moved_scale(scale, self.learners.gather(q[0]))
        size = model.tasks.mask(z).sum(-1) if model.tasks else model.action_size
        gain = q / scale - self.config.loss.entropy * size * log_prob
        metrics = {"entropy": self.masked_mean(-log_prob.detach(), acting), "q_scale": scale}
        return -(self.rho * acting * gain).mean(), metrics

    def draw(self, batch: Batch, step: int, seed: int, training: bool) -> Draws:
        dropout = self.config.model.dropout if training else 0
        return draw(self.config, batch, seed, augment=training, dropout=dropout)

    def observe_rewards(self, rewards: np.ndarray) -> None:
        """The scale stays, because the bins reach 22,000 as they are and cannot be rescaled."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"q_scale": self.q_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.q_scale.copy_(state["q_scale"])

    def _optimizers(self) -> tuple[Adam, Adam]:
        model, lr = self.model, self.config.lr
        encoder = model.encoder.parameters(), ENCODER_RATE * lr
        rest = self._parameters_outside("policy", "encoder"), lr
        return Adam(encoder, rest), Adam((model.policy.parameters(), lr), eps=1e-5)

    def _update(self, batch: Batch, draws: Draws) -> dict[str, Any]:
        update = super()._update(batch, draws)
        moved = update["policy_metrics"]["q_scale"]
        self.q_scale.copy_(moved.where(update["applied"] & draws.policy_is_due, self.q_scale))
        return update


def moved_scale(scale: Tensor, q: Tensor) -> Tensor:
    """S, a little nearer to the spread of `q` [B] from its 5th to its 95th percentile."""
    ranked = q.sort().values
    low, high = _quantile(ranked, 0.05), _quantile(ranked, 0.95)
    moved = scale.lerp((high - low).clamp(min=1), SCALE_RATE)
    return torch.where(moved.isfinite(), moved, scale)


def _quantile(ranked: Tensor, share: float) -> Tensor:
    """Equals torch's own, which would copy `share` from the host in the middle of a graph."""
    below, rest = divmod(float(np.float32(share) * np.float32(len(ranked) - 1)), 1)
    return ranked[int(below)].lerp(ranked[min(int(below) + 1, len(ranked) - 1)], rest)
