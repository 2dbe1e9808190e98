"""A task with a sparse reward: steer a puck uphill, through a doorway, to a goal. It is synthetic.

rlplatform data record examples.doorway:scripted data/doorway env.id=examples.doorway:Doorway-v0
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPEED = 0.15  # the furthest that one step moves uphill, which is along x, or sideways
SLOPE = 0.5  # With no push, the puck slides back at this share of that speed.
DOOR = 0.2  # A wall runs along x = 0, and is open where y is within this distance of 0.
RADIUS = 0.15  # of the goal


class Doorway(gym.Env):
    """Reaching the goal pays 1 and ends the episode. Nothing else pays."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-1, 1, (2,)) for key in ("position", "goal")}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform([-0.8, -0.8], [-0.2, 0.8])
        self.goal = self.np_random.uniform([0.3, -0.6], [0.7, 0.6])
        return self.observe(), {}

    def step(self, action):
        push = np.asarray(action) * [1 + SLOPE, 1] - [SLOPE, 0]
        moved = np.clip(self.position + SPEED * push, -1, 1)
        crosses = (moved[0] > 0) != (self.position[0] > 0)
        if crosses and abs(moved[1]) > DOOR:
            moved[0] = self.position[0]  # It slides along the wall.
        self.position = moved
        reached = bool(np.linalg.norm(self.position - self.goal) < RADIUS)
        return self.observe(), float(reached), reached, False, {"is_success": reached}

    def observe(self):
        return {"position": self.position.astype(np.float32), "goal": self.goal.astype(np.float32)}

    def render(self, size=128):
        """The puck is red, the goal green, and the wall blue."""
        x, y = np.meshgrid(*[np.linspace(-1.1, 1.1, size)] * 2)
        puck = np.hypot(x - self.position[0], y - self.position[1]) < 0.05
        goal = np.hypot(x - self.goal[0], y - self.goal[1]) < RADIUS
        wall = (abs(x) < 0.02) & (abs(y) > DOOR)
        return 255 * np.stack([puck, goal, wall], -1).astype(np.uint8)


def scripted(observation):
    """Stands in for a person. It heads straight for the doorway, and then for the goal."""
    position = observation["position"]
    target = observation["goal"] if position[0] > 0 else np.array([0.05, 0.0])
    way = (target - position) / SPEED
    push = way / max(1, np.abs(way).max())
    return np.array([(push[0] + SLOPE) / (1 + SLOPE), push[1]])


gym.register("Doorway-v0", entry_point=Doorway, max_episode_steps=30)
