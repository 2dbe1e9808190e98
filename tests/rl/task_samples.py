"""Tiny synthetic tasks of any size, and a config that trains on two of them in a moment."""

import gymnasium as gym
import numpy as np

import rlplatform
from tests.helpers import LIGHT, record

SLIDE = "tests.rl.task_samples:Slide"


class Slide(gym.Env):
    """The actions move a point along a line, and each step pays for being near the goal.

    The goal is not in the state, so only the task tells an agent where to go.
    """

    def __init__(self, states=1, actions=1, goal=1.0, reach=1.0, picture=0):
        self.goal, self.reach, self.states, self.picture = goal, reach, states, picture
        self.action_space = gym.spaces.Box(-reach, reach, (actions,))
        parts = {"state": gym.spaces.Box(-1, 1, (states,))} if states else {}
        if picture:
            parts["pixels"] = gym.spaces.Box(0, 255, (picture, picture, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(parts) if picture else parts["state"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.3, 0.3)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x = float(np.clip(self.x + 0.3 * action.mean() / self.reach, -1, 1))
        distance = abs(self.x - self.goal)
        return self.observe(), 1 - distance, False, False, {"is_success": distance < 0.1}

    def observe(self):
        state = np.zeros(self.states, np.float32)
        state[:1] = self.x
        if not self.picture:
            return state
        pixels = np.full((self.picture, self.picture, 3), 128 + 100 * self.goal, np.uint8)
        return {"pixels": pixels} | ({"state": state} if self.states else {})


def task(name, **kwargs):
    return {"id": SLIDE, "name": name, "kwargs": kwargs}


LEFT = task("left", goal=-1.0)
RIGHT = task("right", states=3, actions=2, reach=50.0) | {"action_repeat": 2}
WIDE = task("wide", states=5, actions=3)
TWO = LIGHT | {
    "env": {"tasks": [LEFT, RIGHT], "max_episode_steps": 8},
    "model": LIGHT["model"] | {"task_embedding": 4},
    "steps": 48,
    "round_length": 4,
    "warmup_steps": 12,
    "log_every": 12,
    "eval_every": 48,
    "eval_episodes": 1,
    "checkpoint_every": 24,
}


def train(name, tasks=None, config=TWO, **overrides):
    overrides |= {"env.tasks": tasks} if tasks else {}
    return rlplatform.run(config, name=name, **overrides)


def with_dataset(entry, folder, environment=True, episodes=3):
    """The entry with a dataset of random actions, which is recorded into `folder`."""
    settings = {"env.id": SLIDE, "env.kwargs": entry["kwargs"], "env.max_episode_steps": 8}
    path = record(folder, episodes, None, **settings, **{"env.fps": 10})
    dataset = {"path": path, "stride": entry.get("action_repeat", 1)}
    return (entry if environment else {"name": entry["name"]}) | {"dataset": dataset}
