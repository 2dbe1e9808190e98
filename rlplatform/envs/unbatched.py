"""A batch of one as an ordinary environment, for recording and for RLlib."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlplatform.core.errors import InputError
from rlplatform.envs.batch import Observations
from rlplatform.envs.conventions import attribute, to_numpy
from rlplatform.envs.overrides import FLAG
from rlplatform.envs.vector import VectorBatch


class Unbatched(gym.Env[Any, Any]):
    def __init__(
        self, batch: VectorBatch, env_id: str, observation: gym.Space[Any], action: gym.Space[Any]
    ) -> None:
        self.batch, self._id = batch, env_id
        self.observation_space, self.action_space = observation, action
        self.metadata = dict(attribute(batch.env, "metadata") or {})
        self.render_mode = attribute(batch.env, "render_mode")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        return _nested(self.batch.reset(seed), self.observation_space), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        steps = self.batch.step(torch.tensor(np.asarray(action)[None]))
        if steps.final_unseen and not steps.terminated[0]:
            raise InputError(
                f"env.id: {self._id} gives no final observation when an episode runs out of time, "
                'and this command needs one. Have it give info["final_obs"].'
            )
        info = {"success": steps.success[0], "executed_action": steps.executed_action[0]}
        info[FLAG] = steps.corrected[0]
        observation = _nested(steps.observations, self.observation_space)
        return observation, steps.reward[0], steps.terminated[0], steps.truncated[0], info

    def render(self) -> Any:
        return self.batch.render()

    def close(self) -> None:
        self.batch.close()


def _nested(flat: Observations, space: gym.Space[Any], path: tuple[str, ...] = ()) -> Any:
    """The first environment's observation, laid out as `space` is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _nested(flat, each, (*path, str(key))) for key, each in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_nested(flat, each, (*path, str(key))) for key, each in enumerate(space))
    if 0 in (shape := space.shape or ()):
        return np.zeros(shape, space.dtype)
    return to_numpy(flat["/".join(path) or "observation"])[0]
