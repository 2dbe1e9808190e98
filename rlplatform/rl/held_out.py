"""Scoring the policy on held-out episodes just as it would be deployed, with its planner."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlplatform.experiment.interface import Worker
from rlplatform.rl.policy import Policy, bounded, evaluating

log = logging.getLogger(__name__)
STRETCHES, LENGTH = 8, 16  # It follows this many stretches of episodes, for this many decisions.
TOO_FAST = 3  # times the recorded actions' rate of change


def deployed_scores(policy: Policy, replay: Worker, seed: int) -> dict[str, float]:
    """The policy is shown the recorded observations in turn, whatever it chose before."""
    stretches = replay.call("held_out_stretches", seed, STRETCHES, LENGTH).result()
    recorded, mask = stretches["action"], stretches["mask"]
    chosen = _follow(policy, stretches["observations"], seed)
    scores = {"eval/deployed_action_error": float(((chosen - recorded)[mask] ** 2).mean())}
    if mask[1:].any():
        half_range = np.subtract(policy.spaces.action_high, policy.spaces.action_low) / 2
        for name, actions in (("deployed", chosen), ("recorded", recorded)):
            changes = np.abs(np.diff(actions, axis=0))[mask[1:]] * half_range
            scores[f"eval/{name}_action_change"] = float(changes.mean())
    return scores


def warn_if_too_fast(scores: Mapping[str, float], remedy: str) -> None:
    deployed, recorded = (scores.get(f"eval/{x}_action_change") for x in ("deployed", "recorded"))
    if deployed and recorded and deployed > TOO_FAST * recorded:
        log.warning(
            f"On held-out episodes, this policy's actions change by {deployed:.3g} from one "
            f"decision to the next, where the recorded ones change by {recorded:.3g}. It has left "
            f"its data, and would shake a real robot. {remedy}"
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
