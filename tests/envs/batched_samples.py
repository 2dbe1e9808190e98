"""Batched environments with episodes of random lengths, and their one-by-one twin.

After `reset(seed=s)`, environment i of each batch does just what a `Walk` does after
`reset(seed=s + i)`, when the `Walk` is reset with no seed for each later episode.

`vector` is Gymnasium's real `SyncVectorEnv`. The others are STAND-INS, written from the sources of
ManiSkill, Isaac Lab and mjlab, which need a GPU. They keep each one's interface and reuse their
buffers, and share none of its code.
"""

import math
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


class Walk(gym.Env):
    """Each episode draws its length, whether it terminates, and whether its last step succeeds."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = spaces.Box(-2, 2, (2,))
    observation_space = spaces.Dict(
        {"clock": spaces.Box(0, np.inf, (1,)), "position": spaces.Box(-np.inf, np.inf, (2,))}
    )

    def __init__(self, longest=7, render_mode=None):
        self.longest, self.render_mode = longest, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.clock, self.length = 0, self.np_random.integers(1, self.longest + 1)
        self.terminates, self.succeeds = (self.np_random.random(2) < 0.5).tolist()
        return self.observe(), {"success": False}

    def step(self, action):
        assert self.clock < self.length, "It was stepped after its episode had ended."
        self.position, self.clock = self.position + np.float32(action), self.clock + 1
        ended = bool(self.clock == self.length)
        flags = ended and self.terminates, ended and not self.terminates
        return self.observe(), float(self.position[0]), *flags, {"success": ended and self.succeeds}

    def observe(self):
        return {"clock": np.float32([self.clock]), "position": self.position.copy()}

    def render(self):
        return np.full((16, 16, 3), 10 * self.clock, np.uint8)


def vector(num_envs, mode="NextStep", longest=7, render_mode=None):
    return SyncVectorEnv([partial(Walk, longest, render_mode)] * num_envs, autoreset_mode=mode)


class _Tensors:
    """`Walk`s behind tensors that every call overwrites."""

    def __init__(self, num_envs, longest, device):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.single_observation_space = Walk.observation_space
        self.single_action_space = Walk.action_space
        self.walks = [Walk(longest) for _ in range(num_envs)]
        zeros = partial(torch.zeros, num_envs, device=device)
        self.observation = {"clock": zeros(1), "position": zeros(2)}
        self.reward = zeros()
        self.terminated, self.truncated, self.success = (zeros(dtype=torch.bool) for _ in range(3))

    def restart(self, indices=None, seed=None):
        for index in range(self.num_envs) if indices is None else indices.tolist():
            self.write(
                index, self.walks[index].reset(seed=None if seed is None else seed + index)[0]
            )

    def advance(self, actions):
        assert actions.device == self.reward.device
        for index, action in enumerate(actions.cpu().numpy()):
            observation, reward, terminated, truncated, info = self.walks[index].step(action)
            self.write(index, observation)
            self.reward[index], self.success[index] = reward, info["success"]
            self.terminated[index], self.truncated[index] = terminated, truncated
        actions.zero_()  # A simulator may clip or scale them in place.
        info = {"success": self.success}
        return self.observation, self.reward, self.terminated, self.truncated, info

    def ended(self):
        return (self.terminated | self.truncated).nonzero()[:, 0]

    def write(self, index, observation):
        for key, value in observation.items():
            self.observation[key][index] = torch.from_numpy(value)

    def close(self):
        pass


def _cloned(tensors):
    return {key: x.clone() for key, x in tensors.items()}


class ManiSkillLike(_Tensors, gym.Env):
    """A stand-in for ManiSkill with no wrapper, which never resets by itself."""

    def __init__(self, num_envs=1, longest=7, device="cpu"):
        super().__init__(num_envs, longest, device)
        self.elapsed_steps = torch.zeros(num_envs, dtype=torch.int32)

    def reset(self, seed=None, options=None):
        self.restart((options or {}).get("env_idx"), seed)
        return self.observation, {"success": self.success.zero_()}

    def step(self, action):
        return self.advance(action)

    def render(self):
        return torch.from_numpy(np.stack([walk.render() for walk in self.walks]))


class ManiSkillVectorLike(VectorEnv):
    """A stand-in for `ManiSkillVectorEnv`, which declares no autoreset mode."""

    def __init__(self, num_envs, longest=7, device="cpu", auto_reset=True):
        self._env, self.auto_reset = ManiSkillLike(num_envs, longest, device), auto_reset
        self.num_envs = num_envs
        self.single_observation_space = Walk.observation_space
        self.single_action_space = Walk.action_space

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, actions):
        observation, reward, terminated, truncated, info = self._env.step(actions)
        if self.auto_reset and (ended := terminated | truncated).any():
            final = {"final_observation": _cloned(observation), "final_info": _cloned(info)}
            observation, info = self.reset(options={"env_idx": self._env.ended()})
            info |= final | {"_final_observation": ended, "_final_info": ended}
        return observation, reward, terminated, truncated, info


class IsaacLabLike(_Tensors, gym.Env):
    """A stand-in for Isaac Lab. Its `final_obs` is optional, and stays in `extras` when stale."""

    is_vector_env = True

    def __init__(self, cfg, **kwargs):
        super().__init__(cfg.num_envs, cfg.longest, cfg.device)
        self.cfg, self.extras = cfg, {}

    def reset(self, seed=None, options=None):
        self.restart(seed=seed)
        return self.observation, self.extras

    def step(self, action):
        *answer, info = self.advance(action)
        self.extras |= info
        if len(self.ended()) and self.cfg.compute_final_obs:
            self.extras["final_obs"] = _cloned(self.observation)
        self.restart(self.ended())
        return *answer, self.extras


def isaac_lab_like(num_envs, longest=7, device="cpu", final=False):
    cfg = SimpleNamespace(num_envs=num_envs, longest=longest, device=device)
    cfg.compute_final_obs = final
    return IsaacLabLike(cfg)


class MjlabLike(_Tensors):
    """A stand-in for mjlab, which has spaces of its own, unbounded actions and no base class."""

    is_vector_env = True

    def __init__(self, num_envs, longest=7, device="cpu", auto_reset=True):
        super().__init__(num_envs, longest, device)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        box = partial(SimpleNamespace, low=-math.inf, high=math.inf, dtype="float32")
        boxes = {"clock": box(shape=(1,)), "position": box(shape=(2,))}
        self.single_observation_space = SimpleNamespace(spaces=boxes)
        self.single_action_space = box(shape=(2,))

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.restart(env_ids, seed)
        return self.observation, {}

    def step(self, action):
        answer = self.advance(action)
        if self.cfg.auto_reset:
            self.restart(self.ended())
        return answer


def _settings(name, **kwargs):
    return {"id": f"tests.envs.batched_samples:{name}", "kwargs": kwargs}


TWIN = _settings("Walk")
# The `env` settings of each kind of batch. All take `longest` in their kwargs too.
BATCHES = {
    **{mode.value: _settings("vector", mode=mode.value) for mode in AutoresetMode},
    "ManiSkill": _settings("ManiSkillLike"),
    "ManiSkill's wrapper": _settings("ManiSkillVectorLike"),
    "ManiSkill's wrapper, disabled": _settings("ManiSkillVectorLike", auto_reset=False),
    "Isaac Lab": _settings("isaac_lab_like"),
    "Isaac Lab, final_obs": _settings("isaac_lab_like", final=True),
    "mjlab": _settings("MjlabLike"),
    "mjlab, disabled": _settings("MjlabLike", auto_reset=False),
}
FINAL_UNSEEN = ("Isaac Lab", "mjlab")  # These give no final observation.
