"""What chooses a robot's actions in real time: a policy, or any function of the observation."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from rlplatform.core.seeding import derive_seed
from rlplatform.rl.batched_policy import Mode
from rlplatform.rl.policy import Policy, bounded

Weights = dict[str, np.ndarray]


class Planner(Protocol):
    frames: int  # the latest decisions whose observations a plan needs
    replan_every: int  # the decisions of a plan that it would carry out, if plans took no time
    remedy: str  # a sentence on how to make it faster

    def begin(self, seed: int) -> None:
        """Forget the last episode."""

    def plan(self, seen: Sequence[Any], skipped: int) -> np.ndarray:
        """The actions [n, ...] from the last of `seen` on, after `skipped` unplanned decisions."""


class PolicyPlanner:
    def __init__(self, policy: Policy, mode: Mode) -> None:
        self._policy, self._mode = policy.eval(), mode
        self.frames, self.replan_every = policy.frames, policy._replan_every
        self.remedy = policy._remedy_for_slowness
        self._offered: tuple[Weights, Mode] | None = None
        self._taken: object = None

    def offer(self, weights: Weights, mode: Mode) -> None:
        """Any thread may call this. The next plan is made with these weights."""
        self._offered = weights, mode

    def begin(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(derive_seed(seed, "policy"))
        self._state = torch.zeros(1, self._policy.state_size, device=self._policy.device)

    @torch.no_grad()
    def plan(self, seen: Sequence[Any], skipped: int) -> np.ndarray:
        policy, generator = self._policy, self._generator
        if (offered := self._offered) and offered is not self._taken:
            policy.load_state_dict({key: torch.tensor(x) for key, x in offered[0].items()})
            self._taken, self._mode = offered, offered[1]
        if self._mode == "random":
            actions = 2 * torch.rand(1, policy.spaces.action_size, generator=generator) - 1
        else:
            prepared = [policy.prepare(policy.batch_of_one(each)) for each in seen]
            noise = torch.randn(1, policy.noise_size, generator=generator).to(policy.device)
            explore = self._mode == "explore"
            actions, self._state = policy._plan(prepared, skipped, self._state, noise, explore)
        return policy.to_environment(bounded(actions).cpu()).numpy()


class FunctionPlanner:
    frames = replan_every = 1
    remedy = "Or make the function faster."

    def __init__(self, decider: Callable[[int], Callable[[Any], np.ndarray]]) -> None:
        """`decider` gives an episode's function from its seed."""
        self._decider = decider

    def begin(self, seed: int) -> None:
        self._decide = self._decider(seed)

    def plan(self, seen: Sequence[Any], skipped: int) -> np.ndarray:
        return self._decide(seen[-1])[None]
