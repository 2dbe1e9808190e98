"""Small environments with one oddity each."""

import itertools
import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Text


class Counter(gym.Env):
    """Sees the time, earns its action, succeeds at time 2, and ends at time `end`."""

    observation_space = Box(0, 100, (1,))
    action_space = Box(10, 20, (1,))

    def __init__(self, end=5, fault=None):
        self.end, self.fault = end, fault
        self.time = np.zeros(1, np.float32)  # returned as it is, and changed in place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time[:] = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        if self.fault == "raise":
            raise ZeroDivisionError("the motor is on fire")
        reward = np.nan if self.fault == "reward" else action
        seen = self.time * np.nan if self.fault == "observation" else self.time
        return seen, reward, self.time[0] == self.end, False, {"success": self.time[0] == 2}


class Chatty(Counter):
    def step(self, action):
        print("stepping")
        return super().step(action)


class UsesGlobalGenerators(Counter):
    def step(self, action):
        return super().step(action + np.random.rand() + random.random())


class IgnoresSeed(Counter):
    resets = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + next(self.resets), {}


class CannotRender(Counter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        raise OSError("no display")


class Unbounded(Counter):
    action_space = Box(-np.inf, np.inf, (1,))


class Talks(Counter):
    observation_space = Text(5)


class WrongShape(Counter):
    observation_space = Box(0, 1, (2,))


class Pendulum(Counter):
    """Named like one of Gymnasium's."""


class FourValues(Counter):
    def step(self, action):
        return super().step(action)[:4]


class GrowsInStep(Counter):
    def step(self, action):
        return np.zeros(2), *super().step(action)[1:]
