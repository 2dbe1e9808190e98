"""A task with two right answers: go round a wall, on either side. The task is synthetic.

rlplatform data record examples.detour:operator detour_demos --episodes 100 --config examples/detour.yaml
rlplatform run examples/detour.yaml
"""  # noqa: E501

import gymnasium as gym
import numpy as np
from gymnasium import spaces

START, GOAL = -0.5, np.array([0.0, 0.6])  # The wall lies between them, along y = 0.
HALF_WALL, SPEED = 0.5, 0.08


class Detour(gym.Env):
    """Reaching the goal pays 1. Running into the wall ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = spaces.Box(-1, 1, (2,))  # the position
        self.action_space = spaces.Box(-1, 1, (2,))  # the velocity, as a share of SPEED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.array([self.np_random.uniform(-0.25, 0.25), START])
        return self.position.astype(np.float32), {}

    def step(self, action):
        before, self.position = self.position, np.clip(self.position + SPEED * action, -1, 1)
        crashed = before[1] * self.position[1] <= 0 and abs(self.position[0]) < HALF_WALL
        reached = bool(np.linalg.norm(self.position - GOAL) < 0.15)
        ended = bool(reached or crashed)
        return self.position.astype(np.float32), float(reached), ended, False, {"success": reached}

    def render(self, size=96):
        """The robot is red, the goal green and the wall blue."""
        x, y = np.meshgrid(np.linspace(-1, 1, size), np.linspace(1, -1, size))
        discs = [np.hypot(x - a, y - b) < 0.1 for a, b in (self.position, GOAL)]
        wall = (abs(x) < HALF_WALL) & (abs(y) < 0.04)
        return 255 * np.stack([*discs, wall], -1).astype(np.uint8)


class Operator:
    """A script in place of a person. It picks a side by chance as each episode begins."""

    def __call__(self, position):
        if position[1] == START:
            self.side = np.random.choice([-1, 1])
        target = [self.side * (HALF_WALL + 0.25), 0.1] if position[1] < 0.05 else GOAL
        return (target - position) / np.linalg.norm(target - position)


operator = Operator()
gym.register("Detour-v0", entry_point=Detour, max_episode_steps=50)
