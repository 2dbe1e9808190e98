"""An ordinary environment as a batch of one."""

from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from rlplatform.core.spaces import Spaces
from rlplatform.envs.batch import Observations, Steps
from rlplatform.envs.checked import CheckedEnv


class SingleEnv:
    """An `EnvBatch` that never resets by itself. `env` is from `EnvFactory.make`, or a robot."""

    size = 1

    def __init__(
        self, env: gym.Env[Any, Any], env_id: str, spaces: Spaces, checked: CheckedEnv | None = None
    ) -> None:
        """`checked` is for `env`, if it has to do more than the usual checks."""
        self._env, self._checked = env, checked or CheckedEnv(env, env_id, spaces)
        self._inputs = {each.name: each for each in spaces.inputs}

    def reset(self, seed: int) -> Observations:
        return self._copied(self._checked.reset(seed))

    def step(self, commands: Tensor) -> Steps:
        step = self._checked.step(commands.cpu().numpy()[0, ...])
        return Steps(
            self._copied(step.observation),
            [step.reward],
            [step.terminated],
            [step.truncated],
            [step.success],
            [step.executed_action],
            [step.corrected],
            only_reset=[False],
        )

    @property
    def frame_rate(self) -> float | None:
        if self._env.render_mode != "rgb_array":
            return None
        return self._env.metadata.get("render_fps") or 30

    def render(self) -> np.ndarray:
        return np.asarray(self._env.render())

    def close(self) -> None:
        self._env.close()

    def _copied(self, observation: Any) -> Observations:
        """An environment may write its next observation into the same array."""
        return {
            name: np.asarray(each.pick(observation))[None].copy()
            for name, each in self._inputs.items()
        }
