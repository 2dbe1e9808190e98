"""Model-predictive path integral planning in the latent space, for B environments at once.

It draws nothing itself: each environment's randomness comes in as one row of standard normal
noise. H is the horizon, N and P the Gaussian and the policy's sequences, K the elites.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.tdmpc.model import LatentModel

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

MAX_STD = 2.0
MIN_EXPERT_STD = 1e-3  # Its logarithm has to be finite.
BROKEN = -1e30  # stands in for a score that is not finite, so that it ranks last


class LatentRollout(NamedTuple):
    G: Tensor  # [B, N]
    alive: Tensor  # [B, N]
    z: Tensor  # [B, N, L], after the last action


class Plan(NamedTuple):
    action: Tensor  # [B, A], with the exploration noise
    mean: Tensor  # [B, H, A], which the next plan starts from
    expert: Tensor  # [B, 2, A]: the action before that noise, and the log of its deviation


class Region(NamedTuple):
    origin: Tensor  # [B, H, 1, A], the policy's own actions
    radius: Tensor  # [A]

    def actions(self, x: Tensor) -> Tensor:
        """From the box's coordinates [B, up to H, N, A]."""
        return (self.origin[:, : x.shape[1]] + self.radius * x).clamp(-1.0, 1.0)


def noise_shapes(config: TDMPCConfig, horizon: int, actions: int) -> dict[str, tuple[int, ...]]:
    """What one environment's row of noise is cut into."""
    planner, H, A = config.planner, horizon, actions
    rounds, N, P = planner.iterations, planner.samples, planner.policy_samples
    return {
        "policy": (H, P, A),
        "samples": (rounds, H, N, A),
        "last_action": (rounds, N + P, A),
        "pair": (rounds, config.model.q_count),
        "elite": (1,),
        "explore": (A,),
    }


def score(
    model: LatentModel,
    config: TDMPCConfig,
    z: Tensor,
    actions: Tensor,
    last_action_noise: Tensor,
    pair: Tensor,
) -> Tensor:
    """G = Σₜ γᵗ(R − λu) + γᴴ(Q⁻ − λu), where u is the deviation of the Q ensemble.

    TD-MPC2 has the pair's mean for Q⁻, and counts nothing after a termination that it predicts.

    Args:
        z: [B, L]. actions: [B, H, N, A]. last_action_noise: [B, N, A].
        pair: [B, 2], the members whose minimum is Q⁻.

    Returns:
        [B, N].
    """
    rollout = roll_out(model, config, z, actions)
    return add_final_value(model, config, rollout, actions.shape[1], last_action_noise, pair)


def roll_out(model: LatentModel, config: TDMPCConfig, z: Tensor, actions: Tensor) -> LatentRollout:
    """The score's sum over t."""
    penalty, H, N = config.planner.uncertainty, actions.shape[1], actions.shape[2]
    z = z[:, None].expand(-1, N, -1)
    G = torch.zeros_like(z[..., 0])
    alive = torch.ones_like(G)
    for t in range(H):
        next_z, reward = model.next(z, actions[:, t])
        if penalty:
            reward = reward - penalty * model.values(z, actions[:, t]).std(0)
        G = G + model.discount(z, config) ** t * alive * reward
        if (continues := model.continues(z := next_z)) is not None:
            alive = alive * continues
    return LatentRollout(G, alive, z)


def add_final_value(
    model: LatentModel,
    config: TDMPCConfig,
    rollout: LatentRollout,
    H: int,
    noise: Tensor,
    pair: Tensor,
) -> Tensor:
    """The whole score: that sum, plus the value of the last latent."""
    G, alive, z = rollout
    q = model.final_values(z, noise)  # [E, B, N]
    value = model.value_of_pair(q.gather(0, pair.T[..., None].expand(-1, -1, G.shape[1])))
    if penalty := config.planner.uncertainty:
        value = value - penalty * q.std(0)
    return G + model.discount(z, config) ** H * alive * value


def plan(
    model: LatentModel,
    config: TDMPCConfig,
    z: Tensor,
    mean: Tensor,
    min_std: Tensor,
    noise: Tensor,
    explore: bool,
    scorer: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    policy: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Plan:
    """Plan for latents [B, L], from the starting mean [B, H, A]. `policy` replaces `model.pi`.

    It searches the box [-1, 1]. That is all actions or, with `planner.trust_region`, the
    actions within that distance of the policy's own. The mean is in the box's coordinates.
    """
    planner, (_, H, A) = config.planner, mean.shape
    scorer = scorer or partial(score, model, config)
    eps = _cut(noise, noise_shapes(config, H, A))

    from_policy = _policy_sequences(model, policy or model.pi, z, eps["policy"])  # [B, H, P, A]
    region = trust_region(model, config, z, mean)
    if region:
        from_policy = ((from_policy - region.origin) / region.radius).clamp(-1.0, 1.0)

    def as_actions(x: Tensor) -> Tensor:
        return model.masked(z[:, None, None], region.actions(x) if region else x)

    if planner.start == "policy":
        mean = from_policy.mean(2)
    std = torch.full_like(mean, planner.initial_std)
    for i in range(planner.iterations):
        sampled = (mean[:, :, None] + std[:, :, None] * eps["samples"][:, i]).clamp(-1.0, 1.0)
        candidates = torch.cat([sampled, from_policy], 2)
        pair = eps["pair"][:, i].topk(2).indices
        G = scorer(z, as_actions(candidates), eps["last_action"][:, i], pair)
        G = G.nan_to_num(nan=BROKEN, posinf=BROKEN, neginf=BROKEN)

        best, index = G.topk(planner.elites)
        elites = candidates.gather(2, rearrange(index, "b k -> b 1 k 1").expand(-1, H, -1, A))
        weight = (planner.temperature * best).softmax(1)  # [B, K]
        w = rearrange(weight, "b k -> b 1 k 1")
        centre = (w * elites).sum(2)
        std = (w * (elites - centre[:, :, None]) ** 2).sum(2).sqrt()
        std = std.maximum(min_std).clamp(max=MAX_STD)
        mean = planner.momentum * mean + (1 - planner.momentum) * centre

    # One elite, drawn by weight: Φ turns the normal draw into a uniform one.
    uniform = 0.5 * (1 + torch.erf(eps["elite"] / 2**0.5))
    drawn = (weight.cumsum(1) < uniform).sum(1).clamp(max=planner.elites - 1)
    chosen = elites[:, 0].gather(1, drawn[:, None, None].expand(-1, 1, A))[:, 0]
    # If every score is broken, the elites are random samples, which must not pass for a plan.
    action = chosen = torch.where(best[:, :1].float() > BROKEN / 2, chosen, torch.nan)
    if explore:
        action = (chosen + std[:, 0] * eps["explore"]).clamp(-1.0, 1.0)
    action, chosen = (as_actions(x[:, None, None])[:, 0, 0] for x in (action, chosen))
    deviation = std[:, 0] * region.radius if region else std[:, 0]
    return Plan(action, mean, torch.stack([chosen, deviation.clamp(min=MIN_EXPERT_STD).log()], 1))


def trust_region(model: LatentModel, config: TDMPCConfig, z: Tensor, mean: Tensor) -> Region | None:
    if not config.planner.trust_region or model.trust_region_unit is None:
        return None
    radius = (config.planner.trust_region * model.trust_region_unit).clamp(1e-6, 2.0)
    return Region(_policy_sequences(model, model.pi, z, torch.zeros_like(mean[:, :, None])), radius)


def _policy_sequences(
    model: LatentModel, policy: Callable[[Tensor, Tensor], Tensor], z: Tensor, noise: Tensor
) -> Tensor:
    """The policy's actions [B, H, P, A] as it follows the dynamics, with noise of that shape."""
    H, P = noise.shape[1:3]
    actions, z = [], z[:, None].expand(-1, P, -1)
    for t in range(H):
        actions.append(policy(z, noise[:, t]))
        if t < H - 1:
            z = model.next_latent(torch.cat([z, actions[-1]], -1))
    return torch.stack(actions, 1)


def warm_start(previous: Tensor, horizon: int) -> Tensor:
    """The last plan's mean [B, any, A], one step on, cut or padded with zeros to `horizon`."""
    return F.pad(previous[:, 1:], (0, 0, 0, horizon))[:, :horizon]


def _cut(noise: Tensor, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    parts, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        parts[name], start = noise[:, start:stop].reshape(noise.shape[0], *shape), stop
    return parts
