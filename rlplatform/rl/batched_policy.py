"""One call of a policy for every episode that needs a decision, whatever its task or simulator."""

import time
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rlplatform.core.errors import brief
from rlplatform.nn.prepare import Observation
from rlplatform.rl.policy import Decision, Policy, bounded
from rlplatform.rl.rollout import Rollout, stacked
from rlplatform.rl.simulation import Place, Sight, Simulation

Mode = Literal["random", "explore", "evaluate"]
# Gives [len(rollouts), size] from `torch.rand` or `torch.randn`.
Draw = Callable[[Callable[..., Tensor], int, list[Rollout]], Tensor]


class BatchedPolicy:
    def __init__(self, policy: Policy, simulations: list[Simulation]) -> None:
        """The simulations are in the order of their tasks."""
        self._policy, self.simulations = policy, simulations
        *starts, envs = accumulate((each.envs.size for each in simulations), initial=0)
        self._first_row = dict(zip(simulations, starts, strict=True))
        self.state = torch.zeros(envs, policy.state_size, device=policy.device)
        self.waiting: list[Place] = []  # the episodes that need a decision
        self._observation: Observation = {}  # what they see

    @torch.no_grad()
    def observe(self, sights: list[Sight], keep: bool) -> None:
        """Prepare what was seen, and `keep` it for replay."""
        parts = [
            self._policy.prepare(_joined(list(of_task)), task)
            for task, of_task in groupby(sights, lambda sight: sight.places[0].simulation.task)
        ]
        seen = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        places = [place for sight in sights for place in sight.places]
        if keep:
            arrays = {key: x.cpu().numpy() for key, x in seen.items()}
            for index, place in enumerate(places):
                place.rollout.observations.append({key: x[index] for key, x in arrays.items()})
        going = [index for index, place in enumerate(places) if not place.rollout.done]
        if len(going) < len(places):
            places, seen = [places[i] for i in going], {key: x[going] for key, x in seen.items()}
        self.waiting, self._observation = places, seen

    def look_again(self) -> None:
        """Go on from the observations that the rollouts have kept."""
        self.waiting = [place for each in self.simulations for place in each.waiting()]
        seen = stacked([place.rollout.observations[-1] for place in self.waiting])
        device = self._policy.device
        self._observation = {key: torch.from_numpy(x).to(device) for key, x in seen.items()}

    @torch.no_grad()
    def decide(self, mode: Mode, draw: Draw, began: float) -> None:
        """Give each waiting episode an action, and its simulation the command for it."""
        policy, rollouts = self._policy, [place.rollout for place in self.waiting]
        rows = [self._first_row[place.simulation] + place.row for place in self.waiting]
        if new := [row for row, x in zip(rows, rollouts, strict=True) if not x.result.steps]:
            self.state[new] = 0
        if mode == "random":
            actions = 2 * draw(torch.rand, policy.spaces.action_size, rollouts) - 1
            shapes = policy.extra_shapes.items()
            extras = {key: np.zeros((len(rows), *shape), np.float32) for key, shape in shapes}
        else:
            noise = draw(torch.randn, policy.noise_size, rollouts).to(self.state.device)
            state, explore = self.state[rows], mode == "explore"
            decision = policy.decide(self._observation, state, noise, explore=explore)
            _check(decision, policy, len(rows))
            self.state[rows] = decision.state.to(self.state.dtype)
            actions = bounded(decision.action).cpu()
            extras = {key: x.cpu().numpy() for key, x in decision.extras.items()}

        start = 0
        for task, of_task in groupby(self.waiting, lambda place: place.simulation.task):
            places = list(of_task)
            own, start = actions[start : start + len(places)], start + len(places)
            own[:, policy.spaces.of_task(task).action_size :] = 0  # the padding
            for place, command in zip(
                places, policy.to_environment(own, task).numpy(), strict=True
            ):
                place.simulation.commands[place.row] = command
        latency = time.perf_counter() - began
        for index, (rollout, action) in enumerate(zip(rollouts, actions.numpy(), strict=True)):
            rollout.hold(action, {key: x[index] for key, x in extras.items()})
            if mode != "random":
                rollout.result.latencies.append(latency)


def _joined(sights: list[Sight]) -> dict[str, Any]:
    """What these sights of one task show, as one batch. Tensors stay on their device."""
    joined = {}
    for key, example in sights[0].observations.items():
        parts = [x.observations[key][[place.row for place in x.places]] for x in sights]
        joined[key] = torch.cat(parts) if torch.is_tensor(example) else np.concatenate(parts)
    return joined


def _check(decision: Decision, policy: Policy, count: int) -> None:
    """A mistake in a user's policy is named here."""
    name = f"{type(policy).__name__}.decide"
    if not isinstance(decision, Decision):
        raise TypeError(f"{name} must return rl.Decision(action, state), not {brief(decision)}.")
    shapes = {"action": (policy.spaces.action_size,), "state": (policy.state_size,)}
    expected = {key: [count, *shape] for key, shape in {**shapes, **policy.extra_shapes}.items()}
    tensors = {"action": decision.action, "state": decision.state, **decision.extras}
    if (found := {key: list(x.shape) for key, x in tensors.items()}) != expected:
        raise ValueError(
            f"{name} returned the shapes {found}. By the action space, `state_size` and "
            f"`extra_shapes`, they have to be {expected}."
        )
