"""Scoring the policy on held-out episodes just as it would be deployed, with its planner."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlplatform.core.means import Means
from rlplatform.experiment.interface import Worker
from rlplatform.rl.policy import Policy, bounded, evaluating

if TYPE_CHECKING:
    from rlplatform.rl.transitions import Transitions

log = logging.getLogger(__name__)
STRETCHES, LENGTH = 8, 16  # It follows this many stretches of episodes, for this many decisions.
TOO_FAST = 3  # times the recorded actions' rate of change


def held_out_scores(
    policy: Policy,
    replay: Worker,
    dataset: "Transitions",
    losses: Callable[..., dict[str, float]],
    seed: int,
) -> dict[str, float]:
    """With several tasks, each has its own figures, and the usual ones are the mean over tasks.

    `losses` gives the agent's own figures, for all rows or for a range of them.
    """
    if not dataset.tasks:
        return losses() | deployed_scores(policy, replay, seed)
    means, by_task = Means(), dict[str, float]()
    for name, (own, rows) in dataset.tasks.items():
        if own.held_out:
            scores = losses(rows) | deployed_scores(policy.for_task(name), replay, seed, rows)
            by_task |= {key.replace("/", f"/{name}/", 1): x for key, x in scores.items()}
            # A change of action is in the task's own units, which cannot be averaged.
            means.add({key: x for key, x in scores.items() if not key.endswith("action_change")})
    return means.pop() | by_task


def deployed_scores(policy: Policy, replay: Worker, seed: int, *rows: range) -> dict[str, float]:
    """The policy is shown the recorded observations in turn, whatever it chose before."""
    stretches = replay.call("held_out_stretches", seed, STRETCHES, LENGTH, *rows).result()
    spaces, mask = policy._own_spaces, stretches["mask"]
    recorded = stretches["action"][..., : spaces.action_size]
    chosen = _follow(policy, stretches["observations"], seed)[..., : spaces.action_size]
    scores = {"eval/deployed_action_error": float(((chosen - recorded)[mask] ** 2).mean())}
    if mask[1:].any():
        half_range = np.subtract(spaces.action_high, spaces.action_low) / 2
        for name, actions in (("deployed", chosen), ("recorded", recorded)):
            changes = np.abs(np.diff(actions, axis=0))[mask[1:]] * half_range
            scores[f"eval/{name}_action_change"] = float(changes.mean())
    return scores


def warn_if_too_fast(scores: Mapping[str, float], remedy: str) -> None:
    for key, deployed in scores.items():
        *groups, name = key.split("/")
        recorded = scores.get("/".join([*groups, "recorded_action_change"]))
        if name == "deployed_action_change" and recorded and deployed > TOO_FAST * recorded:
            episodes = " of ".join(["held-out episodes", *groups[1:]])
            log.warning(
                f"On {episodes}, this policy's actions change by {deployed:.3g} from one decision "
                f"to the next, where the recorded ones change by {recorded:.3g}. It has left its "
                f"data, and would shake a real robot. {remedy}"
            )


@torch.no_grad()
def _follow(policy: Policy, observations: Mapping[str, Any], seed: int) -> np.ndarray:
    """The actions [LENGTH, STRETCHES, A] for prepared observations with those two first axes."""
    device, generator, actions = policy.device, torch.Generator().manual_seed(seed), []
    state = torch.zeros(STRETCHES, policy.state_size, device=device)
    with evaluating(policy):
        for t in range(LENGTH):
            seen = {key: torch.tensor(x[t], device=device) for key, x in observations.items()}
            noise = torch.randn(STRETCHES, policy.noise_size, generator=generator).to(device)
            action, state, _ = policy.decide(seen, state, noise, explore=False)
            actions.append(bounded(action))
    return torch.stack(actions).float().cpu().numpy()
