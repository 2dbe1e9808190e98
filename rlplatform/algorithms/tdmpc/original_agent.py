"""TD-MPC (Hansen et al., 2022): Q bootstraps from itself, and the policy maximises it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlplatform.algorithms.tdmpc.agent import LOSS_CAP, Metrics, ModelLoss, TDMPCAgent, min_of
from rlplatform.algorithms.tdmpc.batch import Draws, can_act
from rlplatform.algorithms.tdmpc.model import Shapes, WorldModel
from rlplatform.rl.agent import Batch

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig


class OriginalAgent(TDMPCAgent):
    variant = "original"

    @classmethod
    def make_model(cls, config: TDMPCConfig, shapes: Shapes, actions: int) -> WorldModel:
        return WorldModel(config, shapes, actions, with_value=False)

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        model, (eps, pair, _) = self.model, draws.model
        z, z_target, z_next = self._encode(batch, draws, self.targets["encoder"], model.encoder)
        with torch.no_grad():
            q_next = min_of(pair, self.target_q(z_next, model.pi(z_next, eps)))
            y = self._td_target(batch, z_next, q_next)

        q = model.q(z[:-1], batch.action)  # [E, H, B]
        terms = self._sum_over_time(batch, self._squared_errors(batch, z, z_target, q, y))
        # The cap must not hide an infinity, which has to skip the update.
        terms = {k: torch.where(x.isinf(), x, x.clamp(max=LOSS_CAP)) for k, x in terms.items()}
        return self._combine(batch, terms, z, q, y)

    def policy_loss(
        self, model_loss: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, Metrics]:
        z, (eps, pair, _) = model_loss.z, draws.policy
        q = min_of(pair, self.model.q(z, self.model.pi(z, eps)))  # [H+1, B]
        return -(self.rho * can_act(batch) * q).mean(1).sum(), {}
