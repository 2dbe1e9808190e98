"""An environment as RLlib is given it: flat observations, unit actions, and held decisions."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlplatform.core.spaces import Spaces
from rlplatform.envs.checked import CheckedEnv
from rlplatform.envs.factory import EnvFactory
from rlplatform.nn.prepare import as_tensor, prepare_state, prepared_shapes
from rlplatform.rl.policy import to_environment


class Flattened(gym.Env[np.ndarray, Any]):
    def __init__(self, factory: EnvFactory, spaces: Spaces) -> None:
        self._factory, self._spaces, self._env = factory, spaces, factory.make()
        self._checked = CheckedEnv(self._env, factory.id, spaces)
        shape = prepared_shapes(spaces, None)["state"]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
        self.action_space = (
            gym.spaces.Discrete(spaces.choices)
            if spaces.choices
            else gym.spaces.Box(-1, 1, (spaces.action_size,))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._flat(self._checked.reset(seed)), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        command = to_environment(torch.tensor(action).reshape(1, -1), self._spaces)[0].numpy()
        total = 0.0
        for _ in range(self._factory.config.action_repeat):
            step = self._checked.step(command)
            total += step.reward
            if step.terminated or step.truncated:
                break
        return self._flat(step.observation), total, step.terminated, step.truncated, {}

    def close(self) -> None:
        self._env.close()

    def _flat(self, observation: Any) -> np.ndarray:
        parts = (
            prepare_state(as_tensor(e.pick(observation))[None], e) for e in self._spaces.inputs
        )
        return torch.cat(list(parts), 1)[0].numpy()
