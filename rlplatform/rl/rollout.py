"""An episode in progress in one environment, and the record of how it went."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rlplatform.core.spaces import Spaces, to_unit_range
from rlplatform.envs.batch import Steps
from rlplatform.rl.replay import Episode

if TYPE_CHECKING:
    from rlplatform.rl.config import RewardModelConfig

Arrays = dict[str, np.ndarray]


@dataclass
class EpisodeResult:
    """How one episode went."""

    task: str | None = None  # None unless the run has several
    seed: int | None = None  # of its reset, if it was played whole and had one of its own
    steps: int = 0
    total_reward: float = 0.0
    max_reward: float = -math.inf
    success: bool | None = None  # None if the environment never says
    classifier_return: float | None = None  # None unless a classifier gives the rewards
    overridden: int | None = None  # steps that ran another action; None if it never says
    corrected: int | None = None  # steps whose action a person chose; likewise
    latencies: list[float] = field(default_factory=list)  # seconds, for each decision of the policy
    cut: bool = False  # The collector gave up waiting for it to end.
    video: bytes | None = None
    video_error: str | None = None


@dataclass(eq=False)
class Rollout:
    """Its lists hold what has not been handed to replay yet, and the latest observation."""

    number: int  # which no other episode of the run has. For a whole episode, it is the seed.
    result: EpisodeResult
    observations: list[Arrays] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    extras: list[Arrays] = field(default_factory=list)
    corrected: list[bool] = field(default_factory=list)  # whether a person had a part in each
    # The decision that is being held: its action in [-1, 1], and what its steps have brought.
    action: np.ndarray | None = None
    reward: float = 0.0
    executed: list[np.ndarray | None] = field(default_factory=list)  # None where it ran `action`
    terminated: bool = False
    done: bool = False
    final_unseen: bool = False

    def hold(self, action: np.ndarray, extras: Arrays) -> None:
        self.action, self.reward, self.executed = action, 0.0, []
        self.extras.append(extras)
        self.corrected.append(False)

    def record(self, steps: Steps, row: int, success_at_end: bool) -> None:
        """Count one step of the simulator."""
        result, reward, success = self.result, steps.reward[row], steps.success[row]
        result.steps += 1
        self.reward += reward
        result.max_reward = max(result.max_reward, reward)
        if success is not None:
            result.success = success if success_at_end else result.success or success
        if (corrected := steps.corrected[row]) is not None:
            result.corrected = (result.corrected or 0) + corrected
            self.corrected[-1] |= corrected
        self.executed.append(None)
        self.terminated = steps.terminated[row]
        self.done = self.terminated or steps.truncated[row]
        self.final_unseen = self.done and steps.final_unseen

    def record_executed(self, reported: np.ndarray, command: np.ndarray, spaces: Spaces) -> None:
        """Note what a person or a safety limit made of the last step's `command`."""
        assert self.action is not None
        overridden = not np.array_equal(reported, command)
        self.result.overridden = (self.result.overridden or 0) + overridden
        if overridden:
            low, high = np.array([spaces.action_low, spaces.action_high])
            padding = 0, len(self.action) - spaces.action_size
            self.executed[-1] = np.pad(to_unit_range(reported.ravel(), low, high), padding)

    def end_decision(self) -> None:
        assert self.action is not None
        action = self.action
        if any(each is not None for each in self.executed):
            ran = [action if each is None else each for each in self.executed]
            action = np.array(ran, np.float32).mean(0)
        self.actions.append(action)
        self.rewards.append(self.reward)
        self.result.total_reward += self.reward
        self.action = None

    def take_verdict(self, success: bool, settings: RewardModelConfig) -> None:
        """Replace the last decision's reward. The reported return stays the environment's own."""
        self.rewards[-1] = settings.reward * success
        self.result.classifier_return = (self.result.classifier_return or 0) + self.rewards[-1]
        if success and settings.terminate:
            self.terminated = self.done = True

    def take_piece(self) -> Episode | None:
        """Hand over the decisions that are complete, if there are any."""
        count = len(self.actions)
        if self.final_unseen and self.terminated:
            self.observations[-1] = self.observations[-2]
        elif self.final_unseen:  # Its value would be that of the next episode's first state.
            count -= 1
        if not count:
            return None
        piece = Episode(
            stacked(self.observations[: count + 1]),
            np.stack(self.actions[:count]),
            np.array(self.rewards[:count], np.float32),
            self.terminated,
            stacked(self.extras[:count]),
            self.number,
            self.done,
            self.final_unseen and self.terminated,
            np.array(self.corrected[:count]),
        )
        self.observations, self.extras = self.observations[count:], self.extras[count:]
        self.actions, self.rewards, self.corrected = [], [], self.corrected[count:]
        return piece

    def state_dict(self) -> dict[str, Any]:
        """A copy, which later steps do not change."""
        state = {key: list(x) if isinstance(x, list) else x for key, x in vars(self).items()}
        return state | {"result": vars(self.result) | {"latencies": []}}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Rollout:
        state = {key: list(x) if isinstance(x, list) else x for key, x in state.items()}
        state["result"] = EpisodeResult(**state["result"] | {"latencies": []})
        return cls(**state)


def stacked(steps: list[Arrays]) -> Arrays:
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]}
