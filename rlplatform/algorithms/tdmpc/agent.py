"""The update that the whole TD-MPC family shares: one step for the model, then one for its policy.

Each paper's agent is a subclass with its own networks and losses. An update never waits for the
device, and all its shapes are fixed, so it can run as one graph.

Shapes: H decisions in a window, B windows, A action, L latent, E members of the Q ensemble.
"""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc.batch import Draws, absorb, draw, share_of_draws, stack_frames
from rlplatform.algorithms.tdmpc.model import LatentModel, Shapes, as_convolved
from rlplatform.nn.adam import Adam
from rlplatform.nn.graphs import Graphs
from rlplatform.nn.layers import ema_update
from rlplatform.nn.onednn import fastest_products
from rlplatform.nn.precision import bf16_if, tf32_if
from rlplatform.rl.agent import Agent, Batch, Update

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig
    from rlplatform.algorithms.tdmpc.policy import PlanningPolicy

log = logging.getLogger(__name__)
LOSS_CAP = 1e4
LARGEST_REWARD = 5  # after scaling, with reward_scale=auto
IMAGES_AT_ONCE = 32
Metrics = dict[str, Tensor]


class ModelLoss(NamedTuple):
    loss: Tensor
    z: Tensor  # [H+1, B, L], the latents that the dynamics predict from the first observation
    priority: Tensor  # [B]
    metrics: Metrics
    target_q: Tensor | None = None  # [E, H, B], for a policy loss that needs it too


@dataclass(frozen=True)
class TwoStepUpdate(Update):
    """The policy's step can be skipped alone, and its metrics are then left out."""

    policy_applied: Tensor | bool = True
    policy_metrics: Metrics = field(default_factory=dict)
    scheduled: dict[str, float] = field(default_factory=dict)

    def read_metrics(self) -> dict[str, float]:
        metrics: Any = {**self.metrics, **(self.policy_metrics if self.policy_applied else {})}
        numbers = torch.stack(list(metrics.values())).tolist()  # in one copy from the device
        return dict(zip(metrics, numbers, strict=True)) | self.scheduled


class TDMPCAgent(Agent):
    variant: ClassVar[str]  # the value of that setting which names it
    target_networks: ClassVar[tuple[str, ...]] = ("encoder", "q")
    config: TDMPCConfig
    policy: PlanningPolicy
    model: Any  # what `make_model` returned

    @classmethod
    @abstractmethod
    def make_model(cls, config: TDMPCConfig, shapes: Shapes, actions: int) -> LatentModel:
        """The networks. A head that a subclass adds to them is trained with the model's loss."""

    @abstractmethod
    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss: ...

    @abstractmethod
    def policy_loss(
        self, model_loss: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, Metrics]: ...

    def extra_losses(self, batch: Batch, latents: Tensor) -> Metrics:
        """Named numbers to add to the model's loss. `latents` are [H+1, B, L], with gradients."""
        return {}

    def __init__(self, config: TDMPCConfig, policy: PlanningPolicy) -> None:
        super().__init__(config, policy)
        self.model = policy.model
        self.targets = {
            name: deepcopy(getattr(self.model, name)).requires_grad_(False)
            for name in self.target_networks
        }
        self.target_q = self.targets["q"]
        self.model_optimizer, self.policy_optimizer = self._optimizers()
        self.cloning_optimizer = None
        if config.clone_first:
            cloned = nn.ModuleList([self.model.encoder, self.model.policy, self.model.tasks])
            trained = (p for p in cloned.parameters() if p.requires_grad)
            self.cloning_optimizer = Adam((trained, config.lr))
        self.rho = config.loss.rho ** torch.arange(config.horizon + 1, device=self.device)[:, None]
        self.applied = torch.zeros((), dtype=torch.int64, device=self.device)  # updates not skipped
        self._graphs, self._fastest_products = Graphs(), fastest_products(self.model)

    def update(self, batch: Batch, step: int, seed: int) -> TwoStepUpdate:
        batch = self._in_own_actions(batch)
        draws = share_of_draws(lambda x: self.draw(x, step, seed, True), batch, self.learners)
        with tf32_if(self.config.precision, self.device):
            if self.config.clone_first and step < self.config.offline_steps:
                return self._clone(batch, draws)
            if self._compiled:
                results = self._graphs.run(
                    self._update, batch, draws, key=self.model.predicts_termination
                )
            else:
                results = self._update(batch, draws)
        return TwoStepUpdate(**results, scheduled=self.scheduled_settings(step))

    def _in_own_actions(self, batch: Batch) -> Batch:
        """Replay holds the robot's actions, even if the model learns steps from its position."""
        if not (relative := self.policy.relative):
            return batch
        states = batch.observations["state"][:-1]
        return batch._replace(action=relative.from_actions(batch.action, states))

    @property
    def _compiled(self) -> bool:
        """Several learners wait for each other within an update, which one graph cannot do."""
        return self.config.compile and self.learners.count == 1

    def _products(self) -> AbstractContextManager[Any]:
        """How the losses' matrix products are computed. A compiler chooses its own library."""
        if self.config.precision == "bf16" or self._compiled:
            return bf16_if(self.config.precision)
        return self._fastest_products()

    def _update(self, batch: Batch, draws: Draws) -> dict[str, Any]:
        """A step whose loss or gradient is not finite is skipped, and changes nothing."""
        config = self.config
        with self._products():
            model = self._whole_model_loss(batch, draws)
        applied, norm = self.model_optimizer.minimise(
            model.loss / config.horizon, config.grad_clip, learners=self.learners
        )

        with self._products():
            loss, metrics = self.policy_loss(model, batch, draws)
        policy_applied, policy_norm = self.policy_optimizer.minimise(
            loss, config.grad_clip, only_if=applied & draws.policy_is_due, learners=self.learners
        )

        self.applied += applied
        due = applied & (self.applied % config.ema_every == 0)
        for name, target in self.targets.items():
            ema_update(target, getattr(self.model, name), config.ema_rate * due)
        metrics |= {"policy_loss": loss.detach(), "policy_grad_norm": policy_norm}
        return {
            "applied": applied,
            "metrics": model.metrics | {"loss": model.loss.detach(), "grad_norm": norm},
            "priorities": model.priority,
            "policy_applied": policy_applied,
            "policy_metrics": metrics,
        }

    def _clone(self, batch: Batch, draws: Draws) -> TwoStepUpdate:
        """MoDem's first phase (Hansen et al., 2023): a step for the encoder and policy alone."""
        assert self.cloning_optimizer
        with self._products():
            _, action = self._first_decision(batch, draws)
            loss = (action - batch.action[0]).square().mean()
        applied, norm = self.cloning_optimizer.minimise(
            loss, self.config.grad_clip, learners=self.learners
        )
        if "encoder" in self.targets:  # Or the dynamics would first learn untrained latents.
            ema_update(self.targets["encoder"], self.model.encoder, 1.0)
        metrics = {"cloning_loss": loss.detach(), "loss": loss.detach(), "grad_norm": norm}
        return TwoStepUpdate(metrics, applied=applied)

    def _first_decision(self, batch: Batch, draws: Draws) -> tuple[dict[str, Tensor], Tensor]:
        """Each window's first observation s, and the policy's mean action μ(h(s)) as [B, A]."""
        first = {key: x[0] for key, x in stack_frames(batch, draws.offsets).items()}
        return first, self.model.mean_action(self.model.encode(first))

    def _whole_model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        """With the extra losses, and with latents through which the policy sends no gradient."""
        batch = absorb(batch, draws.absorbing_actions)
        model = self.model_loss(batch, draws)
        loss, metrics = model.loss, dict(model.metrics)
        for name, term in self.extra_losses(batch, model.z).items():
            if term.ndim or f"{name}_loss" in metrics:
                raise ValueError(
                    f"extra_losses gave {name!r} with the shape {list(term.shape)}. Give a single "
                    f"number, as .mean() does, under a name that is not in {list(model.metrics)}."
                )
            loss, metrics[f"{name}_loss"] = loss + term, term.detach()
        return model._replace(loss=loss, z=model.z.detach(), metrics=metrics)

    def scheduled_settings(self, step: int) -> dict[str, float]:
        """The settings of the losses that follow a schedule. They are logged with the metrics."""
        return {}

    def draw(self, batch: Batch, step: int, seed: int, training: bool) -> Draws:
        return draw(self.config, batch, seed, augment=training)

    @torch.no_grad()
    def held_out_losses(self, batch: Batch, step: int, seed: int) -> dict[str, float]:
        """What an update would minimise, with no shift of the images and no dropout."""
        batch = self._in_own_actions(batch)
        draws = self.draw(batch, step, seed, training=False)
        if self.config.clone_first and not self.config._is_past_warmup(step):
            error = self.policy._action_error(*self._first_decision(batch, draws), batch.action[0])
            return dict.fromkeys(("action_error", "loss"), float(error))
        model = self._whole_model_loss(batch, draws)
        first = {key: x[0] for key, x in batch.observations.items()}
        action = self.model.mean_action(model.z[0])
        metrics = model.metrics | {
            "loss": model.loss,
            "policy_loss": self.policy_loss(model, batch, draws)[0],
            "action_error": self.policy._action_error(first, action, batch.action[0]),
        }
        return {name: float(value) for name, value in metrics.items()}

    def calibrate(self, statistics: Mapping[str, Any]) -> None:
        if self.config.model.normalize_states and "state_mean" in statistics:
            size = len(self.model.state_mean)  # The task, which may follow, is not standardised.
            self.model.state_mean.copy_(torch.tensor(statistics["state_mean"][:size]))
            # A value that has not moved yet may move later, so it is not blown up.
            std = np.where(statistics["state_std"] > 1e-4, statistics["state_std"], 1)
            self.model.state_std.copy_(torch.tensor(std[:size]))
        if self.config.planner.trust_region:
            self.model.trust_region_unit.copy_(torch.tensor(statistics["action_change"]))
        scale = self.config.reward_scale
        if scale == "auto":
            unit = max(statistics["reward_rms"], statistics["reward_max"] / LARGEST_REWARD)
            scale = 1 / (unit or 1)
        elif scale == "return_range":
            scale = 1000 / statistics["return_range"]
        self.model.reward_scale.fill_(scale)

    def observe_rewards(self, rewards: np.ndarray) -> None:
        """A bonus that the warm-up never met can dwarf the rewards that set the scale."""
        if self.config.reward_scale == "auto":
            largest = float(np.abs(rewards).max())
            scaled = largest * float(self.model.reward_scale)
            if scaled > 5 * LARGEST_REWARD:
                self.rescale_rewards(LARGEST_REWARD / scaled)
                log.info("A reward of size %.4g lowers reward_scale to fit it.", largest)

    @torch.no_grad()
    def rescale_rewards(self, factor: float) -> None:
        """Change the unit of reward, and with it the last layer of each head that predicts one."""
        model = self.model
        model.reward_scale *= factor
        for head in filter(None, (model.reward, model.q.layers, self.target_q.layers, model.value)):
            for parameter in head[-1].parameters():
                parameter.mul_(factor)

    def state_dict(self) -> dict[str, Any]:
        state = {
            **{f"target_{name}": target.state_dict() for name, target in self.targets.items()},
            "model_optimizer": self.model_optimizer.state,
            "policy_optimizer": self.policy_optimizer.state,
            "applied": int(self.applied),
        }
        if self.cloning_optimizer:
            state["cloning_optimizer"] = self.cloning_optimizer.state
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, target in self.targets.items():
            target.load_state_dict(state[f"target_{name}"])
        self.model_optimizer.restore(state["model_optimizer"])
        self.policy_optimizer.restore(state["policy_optimizer"])
        self.applied.fill_(state["applied"])
        if self.cloning_optimizer:
            self.cloning_optimizer.restore(state["cloning_optimizer"])

    def _optimizers(self) -> tuple[Adam, Adam]:
        rest, policy = self._parameters_outside("policy"), self.model.policy.parameters()
        return Adam((rest, self.config.lr)), Adam((policy, self.config.lr))

    def _parameters_outside(self, *networks: str) -> list[nn.Parameter]:
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        return [p for name, p in named if name.partition(".")[0] not in networks]

    # The parts from which each paper's losses are made.

    def masked_mean(self, x: Tensor, mask: Tensor) -> Tensor:
        """The mean of `x` where `mask` holds, even if the learners' masks hold unequally often."""
        return (x * mask).sum() / self.learners.mean(mask.sum())

    def _encode(self, batch: Batch, draws: Draws, *encoders: nn.Module) -> list[Tensor]:
        """The unrolled latents [H+1, B, L], then each encoder's of the next observations [H, B, L].

        On a CPU, images go a few at a time, so that the layers work in the cache. A compiled graph
        takes them all at once, as it would have a copy of each encoder for each piece.
        """
        observations = stack_frames(batch, draws.offsets)
        later = {key: x[1:].flatten(0, 1) for key, x in observations.items()}
        count = batch.reward.numel()
        cut = later.keys() - {"state"} and self.device.type == "cpu" and not self._compiled
        size, pieces = IMAGES_AT_ONCE if cut else count, []
        with torch.no_grad():
            for start in range(0, count, size):
                piece = {key: as_convolved(x[start : start + size]) for key, x in later.items()}
                scaled = self.model.scale(piece)
                pieces.append([encoder(scaled) for encoder in encoders])
        encoded = [torch.cat(z).unflatten(0, batch.reward.shape) for z in zip(*pieces, strict=True)]

        latents = [self.model.encode({key: x[0] for key, x in observations.items()})]
        for a in batch.action:
            latents.append(self.model.next_latent(torch.cat([latents[-1], a], -1)))
        return [torch.stack(latents), *encoded]

    def _td_target(self, batch: Batch, z_next: Tensor, next_value: Tensor) -> Tensor:
        """y = r + γ·V(s′) as [H, B]. A termination has no next value, and a time limit has one."""
        reward = batch.reward * self.model.reward_scale
        return reward + self.model.discount(z_next, self.config) * ~batch.terminated * next_value

    def _consistency_error(self, batch: Batch, z: Tensor, target: Tensor) -> Tensor:
        """[H, B]. An observation that was not recorded is no target."""
        error = (z[1:] - target)[..., : self.config.model.latent].square().mean(-1)
        return error if batch.unseen is None else error * (batch.unseen.cumsum(0) == 0)

    def _squared_errors(
        self, batch: Batch, z: Tensor, z_target: Tensor, q: Tensor, y: Tensor
    ) -> Metrics:
        """The errors of the dynamics, the reward and Q, each [H, B]."""
        consistency = self._consistency_error(batch, z, z_target)
        reward = self.model.reward(torch.cat([z[:-1], batch.action], -1)).squeeze(-1)
        return {
            "consistency": consistency,
            "reward": (reward - batch.reward * self.model.reward_scale).square(),
            "q": (q - y).square().sum(0),
        }

    def _sum_over_time(self, batch: Batch, terms: Metrics) -> Metrics:
        """Σₜ ρᵗ·term, from [H, B] to [B]."""
        return {name: (self.rho[:-1] * batch.mask * x).sum(0) for name, x in terms.items()}

    def _combine(self, batch: Batch, terms: Metrics, z: Tensor, q: Tensor, y: Tensor) -> ModelLoss:
        """Weigh the terms [B] into one loss. A window's priority is the error of q [E, H, B]."""
        weights = self.config.loss
        total = (
            weights.consistency * terms["consistency"]
            + weights.reward * terms["reward"]
            + weights.value * (terms["q"] + terms.get("value", 0))
            + terms.get("termination", 0)
        )
        error = (self.rho[:-1] * batch.mask * (q.detach() - y).abs().sum(0)).sum(0)
        metrics = {"q": self.masked_mean(q.detach().mean(0), batch.mask)}
        metrics |= {f"{name}_loss": term.detach().mean() for name, term in terms.items()}
        return ModelLoss(
            (batch.weight * total).mean(), z, error.clamp(max=LOSS_CAP) + 1e-6, metrics
        )


def min_of(pair: Tensor, q: Tensor) -> Tensor:
    """Q⁻: the minimum of two members of [E, ...]."""
    return torch.minimum(*q.index_select(0, pair))
