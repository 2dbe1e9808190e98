"""A batch of environments with the episodes under way in them, stepped from decision to decision.

An ordinary environment is a batch of one.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlplatform.core import stopping
from rlplatform.core.seeding import seeded
from rlplatform.core.spaces import Spaces
from rlplatform.envs.batch import EnvBatch, Observations, Steps
from rlplatform.envs.factory import EnvFactory
from rlplatform.rl.rollout import Rollout

# A batched simulator resets its own environments, so a resumed run has to repeat every step since
# it was last seeded. After this many steps, it is seeded again when all its episodes end together.
RESEED_AFTER = 100_000
Begin = Callable[[], Rollout]  # gives a new episode its rollout


class Place(NamedTuple):
    simulation: Simulation
    row: int
    rollout: Rollout


class Sight(NamedTuple):
    """An observation that episodes have reached, at their start or at the end of a decision."""

    observations: Observations  # of the whole batch
    places: list[Place]


class Simulation:
    def __init__(self, envs: EnvBatch, factory: EnvFactory, spaces: Spaces, task: int) -> None:
        self.envs, self.factory, self.spaces, self.task = envs, factory, spaces, task
        self.rollouts: list[Rollout | None] = [None] * envs.size  # None between episodes
        self.commands = np.zeros((envs.size, *spaces.action_shape), spaces.action_dtype)
        self._seed = self._steps = 0  # of the last `reset`, and the steps of the batch since
        self._sent: list[np.ndarray] = []  # their commands, since `take_state` was last called
        self._latest: list[Observations] = []  # all that the last step or reset showed

    @property
    def under_way(self) -> bool:
        return any(each and not each.done for each in self.rollouts)

    @property
    def needs_reset(self) -> bool:
        """Whether the next episodes should come from `reset`, and not from the simulator itself."""
        long_ago = self._steps * self.envs.size >= RESEED_AFTER
        return (long_ago or not self.factory.batched) and not self.under_way

    def waiting(self) -> list[Place]:
        """The episodes that need a decision."""
        rollouts = enumerate(self.rollouts)
        return [Place(self, row, x) for row, x in rollouts if x and x.action is None and not x.done]

    def reset(self, seed: int, begin: Begin) -> Sight:
        self._latest = [first := self.envs.reset(seed)]
        self._seed, self._steps, self._sent = seed, 0, []
        return self._begin(list(range(self.envs.size)), first, begin)

    def step(self, begin: Begin | None) -> list[Sight]:
        """Take one step of the simulator. With `begin`, follow the episodes that it starts itself.

        Each starts with a decision of its own, even if its neighbours are in the middle of theirs.
        """
        repeat, success_at_end = self.factory.config.action_repeat, self.factory.success_at_end
        steps, decided = self._send(self.commands.copy()), []
        for row, rollout in enumerate(self.rollouts):
            if rollout and not rollout.done:
                rollout.record(steps, row, success_at_end)
                if (reported := steps.executed_action[row]) is not None:
                    rollout.record_executed(reported, self.commands[row], self.spaces)
                if rollout.done or len(rollout.executed) == repeat:
                    rollout.end_decision()
                    decided.append(Place(self, row, rollout))
        sights = [Sight(steps.observations, decided)] if decided else []
        if begin and (rows := np.flatnonzero(steps.only_reset).tolist()):
            sights.append(self._begin(rows, steps.observations, begin))
        ended = [place.row for place in decided if place.rollout.done]
        if begin and ended and steps.restarted and not self.needs_reset:
            sights.append(self._begin(ended, steps.restarted, begin))
        return sights

    def take_state(self) -> dict[str, Any]:
        """Where it stands. `sent` has only the commands since the last call, or since a reset."""
        sent, self._sent = np.array(self._sent, self.commands.dtype), []
        return {
            "seed": self._seed,
            "steps": self._steps,
            "sent": sent.reshape(-1, *self.commands.shape),
            "checksum": self._checksum(),
            "commands": self.commands.copy(),
            "rollouts": [x.state_dict() if x and not x.done else None for x in self.rollouts],
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Send every command since the reset again. Returns whether that led to the same place."""
        if len(state["sent"]) != state["steps"] or state["commands"].shape != self.commands.shape:
            return False
        with seeded(state["seed"]):
            self._latest = [self.envs.reset(state["seed"])]
            self._seed, self._steps = state["seed"], 0
            for commands in state["sent"]:
                steps = self._send(commands.copy())
                if not self.factory.batched and (steps.terminated[0] or steps.truncated[0]):
                    return False
        if self._checksum() != state["checksum"]:
            return False
        self.commands, self._sent = state["commands"].copy(), []
        self.rollouts = [each and Rollout.from_state_dict(each) for each in state["rollouts"]]
        return True

    def _send(self, commands: np.ndarray) -> Steps:
        stopping.check()
        steps = self.envs.step(torch.from_numpy(commands))
        self._latest = [steps.observations, steps.restarted or {}]
        self._steps += 1
        self._sent.append(commands)
        return steps

    def _begin(self, rows: list[int], observations: Observations, begin: Begin) -> Sight:
        places = [Place(self, row, begin()) for row in rows]
        for _, row, rollout in places:
            self.rollouts[row] = rollout
        return Sight(observations, places)

    def _checksum(self) -> int:
        values = (x for observations in self._latest for x in observations.values())
        arrays = (x.cpu() if torch.is_tensor(x) else x for x in values)
        return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in arrays))
