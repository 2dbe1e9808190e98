"""The learning half of the agent: one update of the model, then one of its policy.

`variant="fowm"` learns V by expectile regression and the policy by advantage-weighted regression
(Feng et al., 2023). `variant="original"` bootstraps from Q and has the policy maximise it (Hansen
et al., 2022). `agent2.py` has TD-MPC2's losses.

An update never waits for the device, and all its shapes are fixed, so it can run as one graph.
"""

from __future__ import annotations

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc.batch import Batch, Draws, draw
from rlplatform.algorithms.tdmpc.model import LatentModel, as_convolved
from rlplatform.nn.adam import Adam
from rlplatform.nn.graphs import Graphs
from rlplatform.nn.layers import ema_update
from rlplatform.nn.precision import bf16_if, tf32_if

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

LOSS_CAP = 1e4
PICTURES_AT_ONCE = 32


class ModelLoss(NamedTuple):
    """How well the model fits a batch."""

    loss: Tensor
    z: Tensor  # [H+1, B, L], unrolled and detached
    priority: Tensor  # [B]
    metrics: dict[str, Tensor]
    target_q: Tensor | None = None  # [E, H, B], which FOWM's policy loss needs too


class Update(NamedTuple):
    """An update's results, which the device may still be computing."""

    applied: Tensor  # False if a loss or a gradient was not finite. Then nothing has changed.
    policy_applied: Tensor
    priority: Tensor
    metrics: dict[str, Tensor]
    policy_metrics: dict[str, Tensor]

    def read(self) -> tuple[Tensor | None, dict[str, float]]:
        """The windows' new priorities [B] and the metrics, unless it was skipped."""
        if not self.applied:
            return None, {}
        metrics = self.metrics | (self.policy_metrics if self.policy_applied else {})
        numbers = torch.stack(list(metrics.values())).tolist()
        return self.priority, dict(zip(metrics, numbers, strict=True))


class Agent:
    model: Any  # the variant's
    followed: tuple[str, ...] = ("encoder", "q")  # the networks that have a target

    def __init__(self, config: TDMPCConfig, model: LatentModel) -> None:
        self.config, self.model = config, model
        self.fowm = config.variant == "fowm"
        self.targets = {n: deepcopy(getattr(model, n)).requires_grad_(False) for n in self.followed}
        self.target_q = self.targets["q"]
        self.model_optimizer, self.policy_optimizer = self._optimizers()
        self.device = model.reward_scale.device
        self.rho = config.loss.rho ** torch.arange(config.horizon + 1, device=self.device)[:, None]
        self.applied = torch.zeros((), dtype=torch.int64, device=self.device)  # updates not skipped
        self._graphs = Graphs()

    def update(self, batch: Batch, step: int, seed: int) -> Update:
        draws = draw(self.config, batch, step, seed, training=True)
        with tf32_if(self.config.precision, self.device):
            if self.config.compile:
                return self._graphs.run(self._update, batch, draws)
            return self._update(batch, draws)

    def _update(self, batch: Batch, draws: Draws) -> Update:
        config = self.config
        with bf16_if(config.precision):
            fit = self.model_loss(batch.absorbed(draws.anything), draws)
        applied, norm = self.model_optimizer.minimise(fit.loss / config.horizon, config.grad_clip)

        with bf16_if(config.precision):
            loss, more = self.policy_loss(fit, batch, draws)
        also, policy_norm = self.policy_optimizer.minimise(loss, config.grad_clip, only_if=applied)

        self.applied += applied
        due = applied & (self.applied % config.ema_every == 0)
        for name, target in self.targets.items():
            ema_update(target, getattr(self.model, name), config.ema_rate * due)
        metrics = fit.metrics | {"loss": fit.loss.detach(), "grad_norm": norm}
        more |= {"policy_loss": loss.detach(), "policy_grad_norm": policy_norm}
        return Update(applied, also, fit.priority, metrics, more)

    @torch.no_grad()
    def losses(self, batch: Batch, step: int, seed: int) -> dict[str, float]:
        """What an update would minimise, with no shift of the images and no dropout."""
        draws = draw(self.config, batch, step, seed, training=False)
        fit = self.model_loss(batch.absorbed(draws.anything), draws)
        metrics = fit.metrics | {
            "loss": fit.loss,
            "policy_loss": self.policy_loss(fit, batch, draws)[0],
            "action_error": (self.model.mean_action(fit.z[0]) - batch.action[0]).square().mean(),
        }
        return {name: float(value) for name, value in metrics.items()}

    def model_loss(self, batch: Batch, draws: Draws) -> ModelLoss:
        model, config, a = self.model, self.config, batch.action
        reward, seen = batch.reward * model.reward_scale, batch.seen(draws.offsets)
        eps, pair, _ = draws.model

        with torch.no_grad():
            z_target, z_next = self._encode_later(seen, self.targets["encoder"], model.encoder)
            if self.fowm:
                bootstrap = model.V(z_next)
            else:
                bootstrap = min_of(pair, self.target_q(z_next, self._pi(z_next, eps)))
            y = reward + config.discount * ~batch.terminated * bootstrap

        z = self._unroll(seen, a)
        q = model.q(z[:-1], a)  # [E, H, B]
        terms = {  # each [H, B]
            "consistency": self._consistency(z, z_target, batch),
            "reward": (model.reward(torch.cat([z[:-1], a], -1)).squeeze(-1) - reward).square(),
            "q": (q - y).square().sum(0),
        }
        metrics, target_q = {"q": masked_mean(q.detach().mean(0), batch.mask)}, None
        if self.fowm:
            target_q, v = self.target_q(z[:-1].detach(), a), model.V(z[:-1])
            u = min_of(pair, target_q) - v
            terms["value"] = torch.where(u > 0, *draws.expectile) * u.square()
            metrics["value"] = masked_mean(v.detach(), batch.mask)

        decay = self.rho[:-1] * batch.mask
        windows = {name: (decay * term).sum(0) for name, term in terms.items()}  # each [B]
        if not self.fowm:
            # The cap must not hide an infinity, which has to skip the update.
            windows = {
                k: torch.where(x.isinf(), x, x.clamp(max=LOSS_CAP)) for k, x in windows.items()
            }
        weights = config.loss
        total = (
            weights.consistency * windows["consistency"]
            + weights.reward * windows["reward"]
            + weights.value * (windows["q"] + windows.get("value", 0))
        )
        priority = (decay * (q.detach() - y).abs().sum(0)).sum(0).clamp(max=LOSS_CAP) + 1e-6
        metrics |= {f"{name}_loss": window.detach().mean() for name, window in windows.items()}
        return ModelLoss((batch.weight * total).mean(), z.detach(), priority, metrics, target_q)

    def policy_loss(
        self, fit: ModelLoss, batch: Batch, draws: Draws
    ) -> tuple[Tensor, dict[str, Tensor]]:
        model, a, z, (eps, pair, _) = self.model, batch.action, fit.z, draws.policy
        if fit.target_q is None:
            q = min_of(pair, model.q(z, self._pi(z, eps)))
            return -(self.rho * batch.acting() * q).mean(1).sum(), {}
        z = z[:-1]
        with torch.no_grad():
            advantage = min_of(pair, fit.target_q) - model.V(z)
            weight = (self.config.loss.advantage_scale * advantage).exp().clamp(max=100)
        log_prob = -0.5 * ((model.policy(z) - a).square() + math.log(2 * math.pi)).sum(-1)
        loss = -(self.rho[:-1] * batch.mask * weight * log_prob).mean()
        return loss, {"advantage": masked_mean(advantage, batch.mask)}

    @torch.no_grad()
    def rescale_rewards(self, factor: float) -> bool:
        """Change the unit of reward, and every prediction with it, and say whether it could."""
        model = self.model
        model.reward_scale *= factor
        for head in (model.reward, model.q.layers, self.target_q.layers, model.value):
            for parameter in head[-1].parameters() if head else ():
                parameter.mul_(factor)
        return True

    def reset_targets(self) -> None:
        for name, target in self.targets.items():
            target.load_state_dict(getattr(self.model, name).state_dict())

    def state_dict(self) -> dict[str, Any]:
        """All but the online model."""
        return {
            **{f"target_{name}": target.state_dict() for name, target in self.targets.items()},
            "model_optimizer": self.model_optimizer.state,
            "policy_optimizer": self.policy_optimizer.state,
            "applied": int(self.applied),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, target in self.targets.items():
            target.load_state_dict(state[f"target_{name}"])
        self.model_optimizer.restore(state["model_optimizer"])
        self.policy_optimizer.restore(state["policy_optimizer"])
        self.applied.fill_(state["applied"])

    def _optimizers(self) -> tuple[Adam, Adam]:
        rest, policy = self._parameters_outside("policy"), self.model.policy.parameters()
        return Adam((rest, self.config.lr)), Adam((policy, self.config.lr))

    def _parameters_outside(self, *networks: str) -> list[nn.Parameter]:
        named = self.model.named_parameters()
        return [p for name, p in named if name.partition(".")[0] not in networks]

    def _encode_later(self, seen: dict[str, Tensor], *encoders: nn.Module) -> list[Tensor]:
        """Each encoder's latents [H, B, L] for all observations but the first.

        On a CPU, pictures go a few at a time, so that the layers work in the cache. A graph would
        have a copy of each encoder for each piece.
        """
        later = {key: x[1:].flatten(0, 1) for key, x in seen.items()}
        count = len(next(iter(later.values())))
        cut = later.keys() - {"state"} and self.device.type == "cpu" and not self.config.compile
        size = PICTURES_AT_ONCE if cut else count
        pieces = []
        for start in range(0, count, size):
            piece = {key: as_convolved(x[start : start + size]) for key, x in later.items()}
            scaled = self.model.scale(piece)
            pieces.append([encoder(scaled) for encoder in encoders])
        H = self.config.horizon
        return [torch.cat(each).unflatten(0, (H, -1)) for each in zip(*pieces, strict=True)]

    def _unroll(self, seen: dict[str, Tensor], actions: Tensor) -> Tensor:
        """The latents [H+1, B, L] that the dynamics predict from the first observation."""
        latents = [self.model.encode({key: x[0] for key, x in seen.items()})]
        for a in actions:
            latents.append(self.model.dynamics(torch.cat([latents[-1], a], -1)))
        return torch.stack(latents)

    @staticmethod
    def _consistency(z: Tensor, target: Tensor, batch: Batch) -> Tensor:
        error = (z[1:] - target).square().mean(-1)
        return error if batch.unseen is None else error * (batch.unseen.cumsum(0) == 0)

    def _pi(self, z: Tensor, eps: Any) -> Tensor:
        return self.model.pi(z, self.config._noise_scale() * eps)


def min_of(pair: Tensor, q: Tensor) -> Tensor:
    """Q⁻: the minimum of two members of [E, ...]."""
    return torch.minimum(*q.index_select(0, pair))


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / mask.sum()
