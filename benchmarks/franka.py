"""gym-hil's simulated Franka, which has to lift a cube, and scripts that stand in for a person."""

import gymnasium as gym
import numpy as np


def make(operator: bool = False) -> gym.Env:
    """Only lifting the cube by 10 cm pays. The cube starts anywhere in a region of 20 by 30 cm."""
    from gym_hil.envs import PandaPickCubeGymEnv
    from gym_hil.wrappers.hil_wrappers import DEFAULT_EE_STEP_SIZE, EEActionWrapper

    env = PandaPickCubeGymEnv(random_block_position=True)
    env = Compact(EEActionWrapper(env, DEFAULT_EE_STEP_SIZE, use_gripper=True))
    return Operator(env) if operator else env


class Compact(gym.ObservationWrapper):
    """The gripper's position and closure, and the cube's position as seen from the gripper."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (7,))

    def observation(self, seen):
        gripper, closure = seen["agent_pos"][-3:], seen["agent_pos"][-4] / 255
        return np.float32([*gripper, closure, *(seen["environment_state"] - gripper)])


def scripted(observation):
    """Go above the cube, go down to it, close the gripper, and lift."""
    closure, to_cube = observation[3], observation[4:]
    aside = np.linalg.norm(to_cube[:2])
    if np.linalg.norm(to_cube) < (0.03 if closure > 0.5 else 0.015):
        return np.array([0, 0, closure > 0.9, 2.0])
    way = to_cube + np.array([0, 0, min(0.06, 3 * max(0, aside - 0.01))])
    return np.array([*np.clip(way / 0.06, -1, 1), 0.0])


class Operator(gym.Wrapper):
    """It takes over for 5 steps whenever the agent has made no progress for 3."""

    def reset(self, **arguments):
        self.seen, info = self.env.reset(**arguments)
        self.best, self.idle, self.left = -np.inf, 0, 0
        return self.seen, info

    def step(self, action):
        distance = np.linalg.norm(self.seen[4:])
        progress = self.seen[2] + self.seen[6] - distance  # the cube's height, less the distance
        self.idle = 0 if self.left or progress > self.best + 0.003 else self.idle + 1
        self.best = max(progress, self.best) if self.idle else progress
        self.left = 5 if self.idle >= 3 else self.left
        human, correcting = scripted(self.seen), self.left > 0
        self.left -= correcting
        self.seen, *outcome, info = self.env.step(human if correcting else action)
        return self.seen, *outcome, info | {"is_intervention": correcting, "teleop_action": human}
