"""An environment of your own: push a puck to a goal. The task is synthetic.

rlplatform run examples/reach.yaml
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOW, HIGH = np.array([-1.0, -0.2], np.float32), np.array([3.0, 0.6], np.float32)


class Reach(gym.Env):
    """Each step costs the distance to the goal, and reaching the goal ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, radius=0.1, inertia=0.7, terminate=True, render_mode=None):
        self.terminate = terminate
        self.radius, self.inertia, self.render_mode = radius, inertia, render_mode
        self.action_space = spaces.Box(LOW, HIGH)  # Two forces, in different units.
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-1, 1, (2,)) for key in ("position", "velocity", "goal")}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # Drawing from self.np_random is what makes a resume exact.
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action):
        pull = 0.13 * np.asarray(action) / -LOW
        self.velocity = self.inertia * self.velocity + (1 - self.inertia) * pull
        self.position = np.clip(self.position + self.velocity, -1, 1)
        distance = float(np.linalg.norm(self.position - self.goal))
        reached = distance < self.radius
        return self.observe(), -distance, reached and self.terminate, False, {"is_success": reached}

    def observe(self):
        state = {"position": self.position, "velocity": self.velocity, "goal": self.goal}
        return {key: value.astype(np.float32) for key, value in state.items()}

    def render(self, size=128):
        """The puck is red, and the goal green."""
        grid = np.stack(np.meshgrid(*[np.linspace(-1.1, 1.1, size)] * 2), axis=-1)
        picture = np.zeros((size, size, 3), np.uint8)
        for channel, centre in enumerate((self.position, self.goal)):
            inside = (0.2 - np.linalg.norm(grid - centre, axis=-1)) * size / 2
            picture[..., channel] = 255 * inside.clip(0, 1)
        return picture


class Camera(gym.ObservationWrapper):
    """Shows the agent a picture, and nothing else."""

    def __init__(self, env, size=32):
        super().__init__(env)
        self.size = size
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation):
        return self.unwrapped.render(self.size)


def scripted(observation, inertia=0.7):
    """A controller that knows the physics, to compare the agent with."""
    wanted = (1 - inertia / 2) * (observation["goal"] - observation["position"])
    pull = (wanted - inertia * observation["velocity"]) / (1 - inertia)
    return np.clip(pull / 0.13 * -LOW, LOW, HIGH)


gym.register("Reach-v0", entry_point=Reach, max_episode_steps=50)
