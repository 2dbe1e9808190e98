"""`variant="tdmpc2"`: the losses of Hansen et al. (2024), in the update that all variants share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.tdmpc.agent import (
    LOSS_CAP,
    Agent,
    ModelLoss,
    Update,
    masked_mean,
    min_of,
)
from rlplatform.algorithms.tdmpc.batch import Batch, Draws
from rlplatform.algorithms.tdmpc.tdmpc2_model import WorldModel2
from rlplatform.nn.adam import Adam
from rlplatform.nn.two_hot import cross_entropy, expected_value

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

ENCODER_RATE = 0.3  # of `lr`
SCALE_RATE = 0.01


class Agent2(Agent):
    model: WorldModel2
    followed = ("q",)

    def __init__(self, config: TDMPCConfig, model: WorldModel2) -> None:
        super().__init__(config, model)
        self.q_scale = torch.ones((), device=self.device)  # S

    def _optimizers(self) -> tuple[Adam, Adam]:
        model, lr = self.model, self.config.lr
        encoder = model.encoder.parameters(), ENCODER_RATE * lr
        rest = self._parameters_outside("policy", "encoder"), lr
        return Adam(encoder, rest), Adam((model.policy.parameters(), lr), eps=1e-5)

    def _update(self, batch: Batch, draws: Draws) -> Update:
        update = super()._update(batch, draws)
        self.q_scale.copy_(update.policy_metrics["q_scale"].where(update.applied, self.q_scale))
        return update

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        model, config, a = self.model, self.config, batch.action
        reward, seen = batch.reward * model.reward_scale, batch.seen(draws.offsets)
        eps, pair, kept = draws.model

        with torch.no_grad():
            (z_next,) = self._encode_later(seen, model.encoder)
            bootstrap = min_of(pair, self.target_q(z_next, self._pi(z_next, eps)))
            y = reward + config.discount * ~batch.terminated * bootstrap

        z = self._unroll(seen, a)
        q = model.q.logits(z[:-1], a, kept)  # [E, H, B, bins]
        terms = {  # each [H, B]
            "consistency": self._consistency(z, z_next, batch),
            "reward": cross_entropy(model.reward(torch.cat([z[:-1], a], -1)), reward),
            "q": cross_entropy(q, y).mean(0),
        }
        decay = self.rho[:-1] * batch.mask
        windows = {name: (decay * term).sum(0) for name, term in terms.items()}  # each [B]
        if model.termination is not None:
            logit, label = model.termination(z[1:]).squeeze(-1), batch.terminated.float()
            error = F.binary_cross_entropy_with_logits(logit, label, reduction="none")
            windows["termination"] = (batch.mask * error).sum(0)
        total = (
            config.loss.consistency * windows["consistency"]
            + config.loss.reward * windows["reward"]
            + config.loss.value * windows["q"]
            + windows.get("termination", 0)
        )
        # The bins would hide an infinite reward, which has to skip the update. Adding 0·y would
        # not do: the compiler drops it.
        total = total.masked_fill(~(batch.mask * y).sum(0).isfinite(), torch.nan)
        values = expected_value(q.detach())
        priority = (decay * (values - y).abs().sum(0)).sum(0).clamp(max=LOSS_CAP) + 1e-6
        metrics = {"q": masked_mean(values.mean(0), batch.mask)}
        metrics |= {f"{name}_loss": window.detach().mean() for name, window in windows.items()}
        return ModelLoss((batch.weight * total).mean(), z.detach(), priority, metrics)

    def policy_loss(
        self, fit: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, dict[str, Tensor]]:
        model, acting, (eps, pair, kept) = self.model, batch.acting(), draws.policy
        assert eps is not None
        action, log_prob = model.sample(fit.z, eps)
        q = model.q(fit.z, action, kept).index_select(0, pair).mean(0)  # [H+1, B]
        scale = moved_scale(self.q_scale, q[0].detach()) if q.requires_grad else self.q_scale
        gain = q / scale - self.config.loss.entropy * model.action_size * log_prob
        metrics = {"entropy": masked_mean(-log_prob.detach(), acting), "q_scale": scale}
        return -(self.rho * acting * gain).mean(), metrics

    def rescale_rewards(self, factor: float) -> bool:
        """Its bins reach 22,000 as they are, and cannot be rescaled."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"q_scale": self.q_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.q_scale.copy_(state["q_scale"])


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
