"""EnvPool's tasks, as a `VectorEnv` that keeps to Gymnasium's interface."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlplatform.core.errors import InputError, first_line, suggest
from rlplatform.envs import simulators

_ENDLESS = 2**31 - 1  # EnvPool's time limit for a task that has none
_OURS = ("batch_size", "seed", "env_seed")


class Pool(VectorEnv[Any, Any, Any]):
    """EnvPool takes a seed only when it is built, so each reset with a seed builds it again."""

    def __init__(
        self, task: str, num_envs: int, render_mode: str | None = None, **settings: Any
    ) -> None:
        import envpool

        # It would start a thread for each core of the machine, in every worker.
        threads = min(num_envs, torch.get_num_threads())
        self._settings = {"num_envs": num_envs, "num_threads": threads} | settings
        self._task, self.num_envs, self.render_mode = task, num_envs, render_mode
        self._pool: Any = None
        self.metadata = {"render_modes": ["rgb_array"], "autoreset_mode": AutoresetMode.NEXT_STEP}
        if settings.get("from_pixels"):
            _require_opengl()
        with warnings.catch_warnings(action="ignore"):  # Some of its bounds have the wrong type.
            spec = envpool.make_spec(task, **self._settings)
            self.single_observation_space = _with_true_bounds(spec.gymnasium_observation_space)
            self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        import envpool

        if seed is not None or self._pool is None:
            self.close_extras()
            first = (seed or 0) % (_ENDLESS - self.num_envs)  # It adds each environment's index.
            self._pool = envpool.make_gymnasium(
                self._task, seed=first, render_mode=self.render_mode, **self._settings
            )
        with warnings.catch_warnings(action="ignore"):  # It makes its spaces again.
            return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        _require_opengl()
        return self._pool.render()

    def close_extras(self, **arguments: Any) -> None:
        self._pool = None  # Its threads end when it is freed.


def is_metaworld(env_id: str) -> bool:
    return env_id.startswith("envpool:MetaWorld/")


def find_spec(env_id: str, settings: dict[str, Any]) -> EnvSpec:
    import envpool

    task, tasks = env_id.removeprefix("envpool:"), envpool.list_all_envs()
    if task not in tasks:
        raise InputError(
            f"env.id: EnvPool has no task {task!r}.{suggest(task, tasks)} "
            "envpool.list_all_envs() lists them."
        )
    if taken := [key for key in _OURS if key in settings]:
        raise InputError(
            f"env.kwargs.{taken[0]}: leave it out. EnvPool's size is `envs_per_worker`, and its "
            "seeds come from `seed`."
        )
    defaults = {"partially_observable": False} if is_metaworld(env_id) else {}  # It shows the goal.
    try:
        limit = envpool.make_spec(task, **defaults | settings).config.max_episode_steps
    except (TypeError, ValueError, AssertionError) as error:
        known = envpool.make_spec(task).config._fields
        raise InputError(
            f"env.kwargs: {env_id} refuses them: {first_line(error)}. It takes: {', '.join(known)}."
        ) from None
    limit = None if limit >= _ENDLESS else limit
    kwargs = {"task": task} | defaults
    creator: Any = Pool
    return EnvSpec("EnvPool", vector_entry_point=creator, max_episode_steps=limit, kwargs=kwargs)


def _require_opengl() -> None:
    if problem := simulators.load_opengl_for_envpool():
        raise InputError(problem)


def _with_true_bounds(space: Any) -> Any:
    """For no bounds, EnvPool declares the smallest positive number and the largest."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: _with_true_bounds(each) for key, each in space.items()})
    if not isinstance(space, gym.spaces.Box) or space.low.dtype.kind != "f":
        return space
    ends = np.finfo(space.low.dtype)
    low = np.where(space.low == ends.tiny, -np.inf, space.low).astype(ends.dtype)
    high = np.where(space.high == ends.max, np.inf, space.high).astype(ends.dtype)
    return gym.spaces.Box(low, high, dtype=ends.dtype.type)
