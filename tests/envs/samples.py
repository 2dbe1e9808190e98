"""Small environments with one oddity each."""

import contextlib
import itertools
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Text

from examples.reach import Reach
from tests.data.files import picture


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


class Robot(Reach):
    """Refuses a second instance for good, and writes what happens to it in `robot.log`.

    Its safety limit holds the first force under `limit`. Step `fails_at` sends `signal`, or raises.
    """

    def __init__(self, limit=None, fails_at=None, signal=None, render_mode=None):
        super().__init__(radius=0.4, render_mode=render_mode)
        self.limit, self.fails_at, self.signal, self.steps = limit, fails_at, signal, 0
        self.log = Path("robot.log").open("x", buffering=1)  # noqa: SIM115

    def reset(self, **arguments):
        self.log.write("reset\n")
        return super().reset(**arguments)

    def step(self, action):
        self.log.write("step\n")
        self.steps += 1
        if self.steps == self.fails_at:
            if not self.signal:
                raise ConnectionError("the cable is out")
            signal.raise_signal(self.signal)
        if self.limit is None:
            return super().step(action)
        executed = np.minimum(action, [self.limit, np.inf])
        *outcome, info = super().step(executed)
        return *outcome, info | {"executed_action": executed}

    def close(self):
        saved = sorted(Path().glob("runs/*/checkpoints/*"))
        self.log.write(f"closed, with {saved[-1].name if saved else None} as the last checkpoint\n")
        self.log.close()


class Numbered(gym.Env):
    """Shows the time as the pictures of `tests.data.files` do, and succeeds from time 9 on."""

    observation_space = Dict(state=Box(-99, 99, (2,)), top=Box(0, 255, (48, 64, 3), np.uint8))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.time += 1
        seen = {"state": np.float32([self.time, -self.time]), "top": picture(self.time)}
        return seen, -1, False, False, {"success": self.time >= 9}


class Mishaps(Reach):
    """Has a mishap at the third step of an episode, for as long as a file is named after it.

    A file that holds `once` is removed first.
    """

    def reset(self, **arguments):
        self.count = 0
        return super().reset(**arguments)

    def step(self, action):
        self.count += 1
        for file in Path().glob("mishap-*") if self.count == 3 else ():
            with contextlib.suppress(FileNotFoundError):  # Another collector has taken it.
                if file.read_text() == "once":
                    file.unlink()
                getattr(self, file.name.removeprefix("mishap-"))()
        return super().step(action)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def sleep(self):
        time.sleep(1000)

    def spin(self):
        sum(range(10**15))  # in C, where no signal handler runs

    def error(self):
        raise ZeroDivisionError("the motor is on fire")


class Slow(Reach):
    """Takes `seconds` a step. With `varied`, some episodes take five times as long."""

    def __init__(self, seconds=0.01, varied=False, **arguments):
        super().__init__(**arguments)
        self.seconds, self.varied = seconds, varied

    def reset(self, *, seed=None, options=None):
        self.pause = self.seconds * (5 if self.varied and seed % 4 == 0 else 1)
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)


class Halved(gym.RewardWrapper):
    """A wrapper that builds what it wraps."""

    def __init__(self, end=5):
        super().__init__(Counter(end))

    def reward(self, reward):
        return reward / 2
