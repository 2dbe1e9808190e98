"""FOWM (Feng et al., 2023), which never asks Q about an action that is not in its data.

V learns an expectile of Q, Q bootstraps from V, and the policy imitates the data's better actions.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlplatform.algorithms.tdmpc.agent import Metrics, ModelLoss, TDMPCAgent, min_of
from rlplatform.algorithms.tdmpc.batch import Draws, draw
from rlplatform.algorithms.tdmpc.model import Shapes, WorldModel
from rlplatform.core.schedule import value_at
from rlplatform.nn.transfer import send
from rlplatform.rl.agent import Batch

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig


class FOWMAgent(TDMPCAgent):
    variant = "fowm"

    @classmethod
    def make_model(cls, config: TDMPCConfig, shapes: Shapes, actions: int) -> WorldModel:
        return WorldModel(config, shapes, actions, with_value=True)

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        model, a = self.model, batch.action
        z, z_target, z_next = self._encode(batch, draws, self.targets["encoder"], model.encoder)
        with torch.no_grad():
            y = self._td_target(batch, z_next, model.V(z_next))

        q = model.q(z[:-1], a)  # [E, H, B]
        terms = self._squared_errors(batch, z, z_target, q, y)
        target_q, v = self.target_q(z[:-1].detach(), a), model.V(z[:-1])
        u = min_of(draws.model.pair, target_q) - v
        assert draws.expectile is not None
        terms["value"] = torch.where(u > 0, *draws.expectile) * u.square()

        loss = self._combine(batch, self._sum_over_time(batch, terms), z, q, y)
        loss.metrics["value"] = self.masked_mean(v.detach(), batch.mask)
        loss = loss._replace(target_q=target_q)
        if weight := self.config.loss.policy:
            # Sparse rewards alone leave the latent without what the policy needs to know.
            loss = loss._replace(loss=loss.loss + weight * self.policy_loss(loss, batch, draws)[0])
        return loss

    def policy_loss(
        self, model_loss: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, Metrics]:
        """Advantage-weighted regression."""
        model, z, a = self.model, model_loss.z[:-1], batch.action
        assert model_loss.target_q is not None
        with torch.no_grad():
            advantage = min_of(draws.policy.pair, model_loss.target_q) - model.V(z)
            weight = (self.config.loss.advantage_scale * advantage).exp().clamp(max=100)
        log_prob = -0.5 * ((model.policy(z) - a).square() + math.log(2 * math.pi)).sum(-1)
        loss = -(self.rho[:-1] * batch.mask * weight * log_prob).mean()
        return loss, {"advantage": self.masked_mean(advantage, batch.mask)}

    def scheduled_settings(self, step: int) -> dict[str, float]:
        return {"expectile": value_at(self.config.loss.expectile, step)}

    def draw(self, batch: Batch, step: int, seed: int, training: bool) -> Draws:
        kappa = self.scheduled_settings(step)["expectile"]
        draws = draw(self.config, batch, seed, augment=training, policy_noise=False)
        return draws._replace(expectile=send(torch.tensor([kappa, 1.0 - kappa]), self.device))
