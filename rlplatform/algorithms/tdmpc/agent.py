"""The learning half of the agent: one update of the model, then one of its policy.

`variant="fowm"` learns V by expectile regression and the policy by advantage-weighted regression
(Feng et al., 2023). `variant="original"` bootstraps from Q and has the policy maximise it (Hansen
et al., 2022). `agent2.py` has TD-MPC2's losses. A batch is B windows of H transitions, time first.
"""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlplatform.algorithms.tdmpc.model import LatentModel, as_convolved
from rlplatform.algorithms.tdmpc.schedule import value_at
from rlplatform.nn.augment import random_shift
from rlplatform.nn.layers import ema_update

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

LOSS_CAP = 1e4
PICTURES_AT_ONCE = 32


@dataclass(frozen=True)
class Batch:
    observations: dict[str, Tensor]  # state [H+1, B, S]; images [H+frames, B, C, h, w] of uint8
    action: Tensor  # [H, B, A]
    reward: Tensor  # [H, B]
    terminated: Tensor  # [H, B] of bool
    mask: Tensor  # [H, B] of bool, False past the episode's last transition
    weight: Tensor  # [B], from prioritised replay
    unseen: Tensor | None = None  # [H, B] of bool: a termination with no next observation on record


class Agent:
    model: Any  # the variant's
    followed: tuple[str, ...] = ("encoder", "q")  # the networks that have a target

    def __init__(self, config: TDMPCConfig, model: LatentModel) -> None:
        self.config, self.model = config, model
        self.fowm = config.variant == "fowm"
        self.targets = {n: deepcopy(getattr(model, n)).requires_grad_(False) for n in self.followed}
        self.target_q = self.targets["q"]
        self.policy_parameters = list(model.policy.parameters())
        self.model_parameters = [
            p for name, p in model.named_parameters() if not name.startswith("policy.")
        ]
        self.model_optimizer = torch.optim.Adam(self.model_parameters, config.lr, fused=True)
        self.policy_optimizer = torch.optim.Adam(self.policy_parameters, config.lr, fused=True)
        self.device = model.reward_scale.device
        self.rho = config.loss.rho ** torch.arange(config.horizon + 1, device=self.device)[:, None]
        self.generator = torch.Generator()
        self.applied = 0  # updates that were not skipped

    def update(self, batch: Batch, step: int, seed: int) -> tuple[Tensor | None, dict[str, float]]:
        """Learn from one batch, and return its windows' new priorities [B] and metrics.

        If a loss or a gradient is not finite, nothing is changed, and there are no priorities.
        """
        self.generator.manual_seed(seed)
        expectile = value_at(self.config.loss.expectile, step)
        modelled = self._absorb(batch) if self.config.absorbing else batch
        loss, z, priority, metrics = self.model_loss(modelled, expectile)
        norm = self._gradients(loss / self.config.horizon, self.model_parameters)
        if norm is None:
            return None, {}
        self.model_optimizer.step()

        policy_loss, more = self.policy_loss(z.detach(), batch)
        policy_norm = self._gradients(policy_loss, self.policy_parameters)
        if policy_norm is not None:
            self.policy_optimizer.step()
            metrics |= more | {"policy_loss": policy_loss, "policy_grad_norm": policy_norm}

        self.applied += 1
        if self.applied % self.config.ema_every == 0:
            for name, target in self.targets.items():
                ema_update(target, getattr(self.model, name), self.config.ema_rate)
        metrics |= {"loss": loss, "grad_norm": norm}
        numbers = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
        return priority, numbers | ({"expectile": expectile} if self.fowm else {})

    @torch.no_grad()
    def losses(self, batch: Batch, step: int, seed: int) -> dict[str, float]:
        """What an update would minimise, with no shift of the images."""
        self.generator.manual_seed(seed)
        modelled = self._absorb(batch) if self.config.absorbing else batch
        expectile = value_at(self.config.loss.expectile, step)
        loss, z, _, metrics = self.model_loss(modelled, expectile, training=False)
        error = (self.model.mean_action(z[0]) - batch.action[0]).square().mean()
        metrics |= {
            "loss": loss,
            "policy_loss": self.policy_loss(z, batch)[0],
            "action_error": error,
        }
        return {name: float(value) for name, value in metrics.items()}

    def model_loss(
        self, batch: Batch, expectile: float, training: bool = True
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """The weighted loss, the unrolled latents [H+1, B, L], priorities [B] and metrics."""
        model, config, a = self.model, self.config, batch.action
        reward = batch.reward * model.reward_scale
        seen = self._stack_and_shift(batch.observations, training)

        with torch.no_grad():
            z_target, z_next = self._encode_later(seen, self.targets["encoder"], model.encoder)
            if self.fowm:
                bootstrap = model.V(z_next)
            else:
                bootstrap = self._min_of_two(self.target_q(z_next, self._pi(z_next)))
            y = reward + config.discount * ~batch.terminated * bootstrap

        z = self._unroll(seen, a)
        q = model.q(z[:-1], a)  # [E, H, B]
        terms = {  # each [H, B]
            "consistency": self._consistency(z, z_target, batch),
            "reward": (model.reward(torch.cat([z[:-1], a], -1)).squeeze(-1) - reward).square(),
            "q": (q - y).square().sum(0),
        }
        metrics = {"q": masked_mean(q.detach().mean(0), batch.mask)}
        if self.fowm:
            with torch.no_grad():
                self._target_values = self.target_q(z[:-1], a)  # The policy's loss needs them too.
                q_target = self._min_of_two(self._target_values)
            v = model.V(z[:-1])
            u = q_target - v
            terms["value"] = torch.where(u > 0, expectile, 1 - expectile) * u.square()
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
        return (batch.weight * total).mean(), z, priority, metrics

    def policy_loss(self, z: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """From the latents [H+1, B, L] that `model_loss` has just given, detached."""
        model, a = self.model, batch.action
        if not self.fowm:
            q = self._min_of_two(model.q(z, self._pi(z)))
            return -(self.rho * self._acting(batch) * q).mean(1).sum(), {}
        z = z[:-1]
        with torch.no_grad():
            advantage = self._min_of_two(self._target_values) - model.V(z)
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
            "model_optimizer": self.model_optimizer.state_dict()["state"],
            "policy_optimizer": self.policy_optimizer.state_dict()["state"],
            "applied": self.applied,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, target in self.targets.items():
            target.load_state_dict(state[f"target_{name}"])
        for name in ("model_optimizer", "policy_optimizer"):
            optimizer = getattr(self, name)  # It keeps its learning rate, which may be a new one.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state[name]})
        self.applied = state["applied"]

    def _gradients(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor | None:
        """Set clipped gradients, and return their norm before clipping if all is finite."""
        for parameter in parameters:
            parameter.grad = None
        loss.backward(inputs=parameters)
        norm = nn.utils.clip_grad_norm_(parameters, self.config.grad_clip, foreach=not loss.is_mps)
        return norm if (loss.detach() + norm).isfinite() else None

    def _absorb(self, batch: Batch) -> Batch:
        """Go on past a termination: any action there earns nothing, and the state stays."""
        ended = (batch.terminated & batch.mask).cumsum(0) > 0
        after = ended & ~batch.mask
        anything = 2 * torch.rand(batch.action.shape, generator=self.generator).to(self.device) - 1
        return replace(
            batch,
            action=torch.where(after[..., None], anything, batch.action),
            reward=batch.reward * ~after,
            terminated=ended,
            mask=batch.mask | after,
        )

    def _stack_and_shift(
        self, observations: dict[str, Tensor], training: bool
    ) -> dict[str, Tensor]:
        seen, length = dict(observations), self.config.horizon + 1
        for key in sorted(seen.keys() - {"state"}):
            frames = [seen[key][i : i + length] for i in range(self.config.model.frames)]
            seen[key] = torch.cat(frames, 2)
            if training and self.config.shift:
                seen[key] = random_shift(seen[key], min(seen[key].shape[-2:]) // 21, self.generator)
        return seen

    def _encode_later(self, seen: dict[str, Tensor], *encoders: nn.Module) -> list[Tensor]:
        """Each encoder's latents [H, B, L] for all observations but the first.

        On a CPU, pictures go a few at a time, so that the layers work in the cache.
        """
        later = {key: x[1:].flatten(0, 1) for key, x in seen.items()}
        count = len(next(iter(later.values())))
        size = PICTURES_AT_ONCE if later.keys() - {"state"} and self.device.type == "cpu" else count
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

    @staticmethod
    def _acting(batch: Batch) -> Tensor:
        """[H+1, B]: the latents at which the agent could act, which were reached and go on."""
        return torch.cat([batch.mask[:1], batch.mask & ~batch.terminated])

    def _eps(self, z: Tensor) -> Tensor:
        shape = (*z.shape[:-1], self.model.action_size)
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _pi(self, z: Tensor) -> Tensor:
        return self.model.pi(z, self.config._noise_scale() * self._eps(z))

    def _pair(self, members: int) -> list[int]:
        return torch.randperm(members, generator=self.generator)[:2].tolist()

    def _min_of_two(self, q: Tensor) -> Tensor:
        """Q⁻: the minimum of two distinct members of [E, ...], drawn afresh for each call."""
        first, second = self._pair(len(q))
        return torch.minimum(q[first], q[second])


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / mask.sum()
