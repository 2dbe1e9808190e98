"""BMPC (Wang et al., 2025): the policy imitates the planner, and so learns to act without it.

Replay keeps the planner's Gaussian for each decision, which the paper calls the expert. Old ones
are brought up to date lazily, by planning again for a small part of some batches.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.agent import Metrics, ModelLoss, TwoStepUpdate
from rlplatform.algorithms.tdmpc.batch import Draws, can_act, stack_frames
from rlplatform.algorithms.tdmpc.bmpc_model import BMPCModel, no_action
from rlplatform.algorithms.tdmpc.model import Shapes
from rlplatform.algorithms.tdmpc.scorer import Scorer
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent, moved_scale
from rlplatform.core.schedule import value_at
from rlplatform.core.seeding import derive_seed
from rlplatform.nn.transfer import send
from rlplatform.rl.agent import Batch

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

RECORDED_LOG_STD = -1.0  # of an expert that is only a recorded action
REANALYSIS_LOG_STD = -2.0  # the policy's lowest log σ in those plans, so that they look further


class BMPCAgent(TDMPC2Agent):
    variant = "bmpc"

    @classmethod
    def make_model(cls, config: TDMPCConfig, shapes: Shapes, actions: int) -> BMPCModel:
        return BMPCModel(config.model, shapes, actions)

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        """V's target is R(z, a) + γ·V̄(d(z, a)) for a ~ π(z), all inside the model."""
        model, (eps, pair, kept) = self.model, draws.model
        z, z_next = self._encode(batch, draws, model.encoder)
        with torch.no_grad():
            seen = torch.cat([z[:1], z_next[:-1]])
            y = self._backup(self.target_q, seen, model.pi(seen, eps), pair)
        v = model.q.logits(z[:-1], no_action(z[:-1]), kept)
        return self._two_hot_loss(batch, z, z_next, v, y)

    def policy_loss(
        self, model_loss: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, Metrics]:
        """KL(π ‖ expert) / S, less a little entropy."""
        model, z, acting = self.model, model_loss.z[:-1], batch.mask & can_act(batch)[:-1]
        assert draws.policy.eps is not None
        mean, log_std = model.gaussian(z)
        size = model.tasks.mask(z).sum(-1) if model.tasks else model.action_size
        kl = kl_divergence(mean, log_std, *self._experts(batch))
        kl = model.masked(z, kl).sum(-1) / size  # [H, B]
        scale = self.q_scale
        if kl.requires_grad:
            scale = moved_scale(scale, self.learners.gather(kl[0]))
        log_prob = -0.5 * draws.policy.eps[:-1].square() - log_std - 0.5 * math.log(2 * math.pi)
        entropy = -model.masked(z, log_prob).sum(-1)
        loss = kl / scale - self.config.loss.entropy * size * entropy
        loss = (self.rho[:-1] * acting * loss).mean()
        if weight := self.config.loss.policy_value:
            action = (mean[0] + log_std[0].exp() * draws.policy.eps[0]).clamp(-1.0, 1.0)
            value = self._backup(model.q, z[0], model.masked(z[0], action), draws.policy.pair)
            loss = loss - weight * value.mean() / self.learners.gather(value).std().clamp(min=1)
        metrics = {"kl": kl.detach(), "entropy": entropy.detach()}
        metrics = {name: self.masked_mean(x, acting) for name, x in metrics.items()}
        return loss, metrics | {"q_scale": scale}

    def _experts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """μ and log σ, each [H, B, A]. Where replay has none, it holds zeros, which are N(0, 1).

        That suits random actions. A dataset's actions, or a robot's in real time, were meant, so
        they stand in for the expert until they are reanalysed.
        """
        assert batch.extras is not None
        config, (mean, log_std) = self.config, batch.extras["expert"].unbind(2)
        if not (config.dataset.path or config.env._has_datasets or config.env.realtime):
            return mean, log_std
        planned = batch.extras["expert"].flatten(2).any(2, keepdim=True)
        return mean.where(planned, batch.action), log_std.where(planned, RECORDED_LOG_STD)

    def _backup(self, critics: nn.Module, z: Tensor, a: Tensor, pair: Tensor) -> Tensor:
        """R(z, a) + γ·V(d(z, a)), where V is the mean of a pair of these critics."""
        imagined, reward = self.model.next(z, a)
        value = critics(imagined, no_action(imagined)).index_select(0, pair).mean(0)
        if (continues := self.model.continues(imagined)) is not None:
            value = value * continues
        return reward + self.model.discount(z, self.config) * value

    def draw(self, batch: Batch, step: int, seed: int, training: bool) -> Draws:
        due = send(torch.tensor(not self._is_warming_up), self.device)
        return super().draw(batch, step, seed, training)._replace(policy_is_due=due)

    def update(self, batch: Batch, step: int, seed: int) -> TwoStepUpdate:
        settings = self.config.reanalysis
        if self._is_warming_up or not settings.windows or (self.updates + 1) % settings.every:
            return super().update(batch, step, seed)
        assert batch.extras is not None
        fresh = self._reanalyse(batch, step, derive_seed(seed, "reanalysis"))
        expert = torch.where(fresh.isnan().any(2, keepdim=True), batch.extras["expert"], fresh)
        update = super().update(batch._replace(extras={"expert": expert}), step, seed)
        return replace(update, extras={"expert": fresh})

    @property
    def _is_warming_up(self) -> bool:
        """Whether these are the updates that random actions earned, with no plan to imitate."""
        config = self.config
        earned = config.utd * config._warmup / config.steps_per_decision
        return config._acts_at_random(0) and self.updates < earned

    @torch.no_grad()
    def _reanalyse(self, batch: Batch, step: int, seed: int) -> Tensor:
        """New experts [H, B, 2, A] for the whole batch's first windows, and NaN for the others."""
        config, model, (H, B, A) = self.config, self.model, batch.action.shape
        fresh = torch.full((H, B, 2, A), torch.nan, device=self.device)
        windows, first = min(config.reanalysis.windows, config.batch_size), self.learners.rank * B
        size = sum(map(math.prod, planner.noise_shapes(config, H, A).values()))
        noise = torch.randn(windows, H, size, generator=torch.Generator().manual_seed(seed))
        noise = send(noise[first : first + B].transpose(0, 1).flatten(0, 1), self.device)
        if not (own := len(noise) // H):
            return fresh

        cut = batch._replace(observations={k: x[:, :own] for k, x in batch.observations.items()})
        z = model.encode({key: x[:-1].flatten(0, 1) for key, x in stack_frames(cut, {}).items()})
        min_std = send(torch.tensor(value_at(config.planner.min_std, step)), self.device)
        if (scorer := self.policy._scorer(z)) or not self._compiled:
            experts = self._plan_again(z, min_std, noise, scorer)
        else:
            experts = self._graphs.run(
                self._plan_again, z, min_std, noise, key=model.predicts_termination
            )
        fresh[:, :own] = experts.unflatten(0, (H, own))
        return fresh

    def _plan_again(
        self, z: Tensor, min_std: Tensor, noise: Tensor, scorer: Scorer | None = None
    ) -> Tensor:
        model, config = self.model, self.config
        mean = z.new_zeros(len(z), config.horizon, model.action_size)
        wider = partial(model.pi, lowest=REANALYSIS_LOG_STD)
        return planner.plan(model, config, z, mean, min_std, noise, False, scorer, wider).expert


def kl_divergence(mean: Tensor, log_std: Tensor, other: Tensor, other_log_std: Tensor) -> Tensor:
    """KL(N(μ, σ) ‖ N(μ′, σ′)) for each dimension."""
    spread = (2 * log_std).exp() + (mean - other).square()
    return other_log_std - log_std + spread / (2 * (2 * other_log_std).exp()) - 0.5
