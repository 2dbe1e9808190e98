"""How an episode's frames become transitions."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Outline:
    steps: np.ndarray  # the frames at which decisions start, and where the last one ends
    frames: np.ndarray  # the observation that stands for each of those
    terminated: bool
    rewards: np.ndarray | None = None  # for each decision, if no column has them

    def relabelled(self, successes: np.ndarray, reward: float, terminate: bool) -> "Outline":
        """Add a classifier's rewards. As online, each is for the frame that a decision leads to."""
        successes = successes[1:] & (np.diff(self.frames) > 0)  # No frame is rewarded twice.
        if not (terminate and successes.any()):
            return replace(self, rewards=reward * successes)
        count = int(successes.argmax()) + 1
        return Outline(
            self.steps[: count + 1], self.frames[: count + 1], True, reward * successes[:count]
        )

    def succeeding(self, reward: float, shift: float) -> "Outline":
        """The last decision earns `reward`, and each one earns `shift` for each of its frames."""
        rewards = shift * np.diff(self.steps).astype(np.float64)
        rewards[-1] += reward
        return replace(self, rewards=rewards)


def outline(frames: int, observations: int, terminated: bool, stride: int) -> Outline:
    """Split an episode into decisions of `stride` frames.

    If the final observation was not stored, the last action is kept only if it terminated the
    episode, as it then needs no next state. Only a termination keeps a short last decision too.
    """
    known = frames if terminated else observations - 1
    count = -(-known // stride) if terminated else known // stride
    steps = np.minimum(np.arange(count + 1) * stride, known)
    return Outline(steps, np.minimum(steps, observations - 1), terminated)
