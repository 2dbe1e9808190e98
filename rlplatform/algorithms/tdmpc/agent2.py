"""`variant="tdmpc2"`: the losses of Hansen et al. (2024), in the update that all variants share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.tdmpc.agent import LOSS_CAP, Agent, Batch, masked_mean
from rlplatform.algorithms.tdmpc.model2 import WorldModel2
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
        encoder = list(model.encoder.parameters())
        rest = [p for p in self.model_parameters if not any(p is each for each in encoder)]
        self.model_optimizer = torch.optim.Adam(rest, config.lr, fused=True)
        self.model_optimizer.add_param_group({"params": encoder, "lr": ENCODER_RATE * config.lr})
        self.policy_optimizer.param_groups[0]["eps"] = 1e-5
        self.q_scale = torch.ones((), device=self.device)  # S
        self._dropout = torch.Generator(self.device)

    def update(self, batch: Batch, step: int, seed: int) -> tuple[Tensor | None, dict[str, float]]:
        self._dropout.manual_seed(seed + 1)  # With the same seed, it would repeat the other draws.
        return super().update(batch, step, seed)

    def model_loss(
        self, batch: Batch, expectile: float, training: bool = True
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        model, config, a = self.model, self.config, batch.action
        reward = batch.reward * model.reward_scale
        seen = self._stack_and_shift(batch.observations, training)

        with torch.no_grad():
            (z_next,) = self._encode_later(seen, model.encoder)
            bootstrap = self._min_of_two(self.target_q(z_next, self._pi(z_next)))
            y = reward + config.discount * ~batch.terminated * bootstrap

        z = self._unroll(seen, a)
        q = model.q.logits(z[:-1], a, self._dropout if training else None)  # [E, H, B, bins]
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
        # The bins would hide an infinite reward, which has to skip the update.
        total = total + 0 * (batch.mask * y).sum(0)
        values = expected_value(q.detach())
        priority = (decay * (values - y).abs().sum(0)).sum(0).clamp(max=LOSS_CAP) + 1e-6
        metrics = {"q": masked_mean(values.mean(0), batch.mask)}
        metrics |= {f"{name}_loss": window.detach().mean() for name, window in windows.items()}
        return (batch.weight * total).mean(), z, priority, metrics

    def policy_loss(self, z: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        model, training = self.model, torch.is_grad_enabled()
        action, log_prob = model.sample(z, self._eps(z))
        first, second = self._pair(model.q.members)
        q = model.q(z, action, self._dropout if training else None)
        q = (q[first] + q[second]) / 2  # [H+1, B]
        if training:
            self.q_scale = moved_scale(self.q_scale, q[0].detach())
        gain = q / self.q_scale - self.config.loss.entropy * model.action_size * log_prob
        acting = self._acting(batch)
        metrics = {"entropy": masked_mean(-log_prob.detach(), acting), "q_scale": self.q_scale}
        return -(self.rho * acting * gain).mean(), metrics

    def rescale_rewards(self, factor: float) -> bool:
        """Its bins reach 22,000 as they are, and cannot be rescaled."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"q_scale": self.q_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.q_scale = state["q_scale"].to(self.device)


def moved_scale(scale: Tensor, q: Tensor) -> Tensor:
    """S, a little nearer to the spread of `q` [B] from its 5th to its 95th percentile."""
    low, high = q.quantile(torch.tensor([0.05, 0.95], device=q.device))
    moved = scale.lerp((high - low).clamp(min=1), SCALE_RATE)
    return torch.where(moved.isfinite(), moved, scale)
