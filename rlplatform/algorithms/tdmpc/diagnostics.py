"""How well the world model describes episodes that it has never been trained on.

Rewards and values are in the environment's own units. Nothing here draws at random, or changes the
model. Shapes: T decisions in an episode, L latent.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlplatform.rl.policy import evaluating

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
    from rlplatform.rl.replay import Episode

AT_A_BOUND = 0.98  # in actions from -1 to 1
FURTHEST = 10  # decisions ahead, even if the horizon is longer
ENCODED_AT_ONCE = 64


@torch.no_grad()
def diagnose(policy: PlanningPolicy, episodes: Sequence[Episode]) -> dict[str, float]:
    parts: dict[str, list[Tensor]] = defaultdict(list)
    with evaluating(policy):
        for episode in episodes:
            for name, x in _of_episode(policy, episode).items():
                parts[name].append(x.float())
    found = {name: torch.cat(each) for name, each in parts.items()}

    z = found["latent"]
    spread = _rms(z - z.mean(0))
    figures = {
        "value_predicted": found["predicted"].mean(),
        "value_actual": found["actual"].mean(),
        "value_error": _rms(found["predicted"] - found["actual"]),
        "reward_spread": _rms(found["reward"] - found["reward"].mean()),
        "latent_spread": spread / _rms(z).clamp(min=1e-12),
        "actions_at_bounds": (found["action"].abs() >= AT_A_BOUND).float().mean(),
    }
    for name, errors in found.items():
        if name.startswith("reward_error"):
            figures[name] = _rms(errors)
        elif name.startswith("latent_error"):
            figures[name] = _rms(errors) / spread.clamp(min=1e-12)
    if len(found["lasting"]):
        together, alone = found["lasting"].mean(0)
        figures["reward_error_persistence"] = together / alone.clamp(min=1e-12)
    if "state" in found:
        figures["state_size"] = found["state"].square().mean(0).sqrt().max()
    return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))


def _of_episode(policy: PlanningPolicy, episode: Episode) -> dict[str, Tensor]:
    model, config, device = policy.model, policy.config, policy.device
    seen = {key: torch.tensor(x, device=device) for key, x in episode.observations.items()}
    action, reward = (torch.tensor(x, device=device) for x in (episode.actions, episode.rewards))
    if policy.relative:
        action = policy.relative.from_actions(action, seen["state"][:-1])
    z = _encode(policy, seen)

    def unscaled(x: Tensor) -> Tensor:
        return x / model.reward_scale

    found = {"latent": z[:, : config.model.latent], "reward": reward}
    found["action"] = action[model.masked(z[:-1], torch.ones_like(action)) > 0]
    if "state" in seen:
        found["state"] = model.scale({"state": seen["state"]})["state"]

    # Every decision starts a rollout, which follows the actions that were really taken.
    imagined, reward = z[:-1], reward + config.reward_shift
    for t in range(min(config.horizon, FURTHEST, len(action))):
        imagined, predicted = model.next(imagined[: len(action) - t], action[t:])
        found[f"reward_error_{t + 1}"] = unscaled(predicted) - reward[t:]
        found[f"latent_error_{t + 1}"] = (imagined - z[t + 1 :])[:, : config.model.latent]
    error = found["reward_error_1"]  # Noise is new at each decision, and what is hidden lasts.
    found["lasting"] = torch.stack(
        [error[1:] * error[:-1], (error[1:] ** 2 + error[:-1] ** 2) / 2], 1
    )

    # An episode that is cut short leaves a tail that only the model knows, so the half that is
    # nearer to that tail is left out.
    tail = unscaled(model.values(z[-1:], model.mean_action(z[-1:])).mean())
    actual, discount = (
        [0.0 if episode.terminated else float(tail)],
        float(model.discount(z[0], config)),
    )
    for each in reversed(reward.tolist()):
        actual.append(each + discount * actual[-1])
    kept = len(action) if episode.terminated else (len(action) + 1) // 2
    found["actual"] = torch.tensor(actual[:0:-1][:kept], device=device)
    found["predicted"] = unscaled(model.values(z[:kept], action[:kept]).mean(0))
    return found


def _encode(policy: PlanningPolicy, seen: dict[str, Tensor]) -> Tensor:
    """[T+1, L]. An episode's first picture stands in for those before it, as it does in acting."""
    count, latents = len(next(iter(seen.values()))), []
    for now in torch.arange(count, device=policy.device).split(ENCODED_AT_ONCE):
        earlier = (now - torch.arange(policy.frames, device=now.device).flip(0)[:, None]).clamp(
            min=0
        )
        latents.append(
            policy.model.encode(
                {
                    key: x[now] if key == "state" else torch.cat(list(x[earlier]), 1)
                    for key, x in seen.items()
                }
            )
        )
    return torch.cat(latents)


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
