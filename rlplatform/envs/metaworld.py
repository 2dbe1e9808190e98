"""Meta-World's tasks, made repeatable, and set up as in TD-MPC2's paper."""

import sys
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlplatform.core.errors import InputError, suggest

TIME_LIMIT = 500  # Meta-World's own


class Task(gym.Wrapper[Any, Any, Any, Any]):
    """One task, whose goal is in the state and is drawn anew for each episode.

    The package's own `goal_observable` keeps one goal for good, and its `MT1` has a list of 50.
    """

    def __init__(
        self,
        task: str,
        render_mode: str | None = None,
        camera_name: str = "corner2",
        height: int = 480,
        width: int = 480,
        reward_function_version: str = "v2",
    ) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        env = ALL_V3_ENVIRONMENTS[task](
            render_mode=render_mode,
            camera_name=camera_name,
            height=height,
            width=width,
            reward_function_version=reward_function_version,
        )
        # The package has no public way to ask for this. Its own variants set the same attributes.
        env._partially_observable = env._freeze_rand_vec = False
        env._set_task_called = env.seeded_rand_vec = True
        del env.sawyer_observation_space  # It was cached while the goal was hidden.
        env.observation_space = env.sawyer_observation_space
        env.max_path_length = sys.maxsize  # The factory adds the time limit.
        super().__init__(env)
        self._upside_down = camera_name in ("corner", "corner2", "corner3", "corner4")

    def render(self) -> Any:
        picture: Any = self.env.render()
        return np.rot90(picture, 2) if self._upside_down and picture is not None else picture


class Reseeded(gym.Wrapper[Any, Any, Any, Any]):
    """Passes on the seed of `reset`, which Meta-World ignores."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.get_wrapper_attr("seed")(seed)
        return self.env.reset(seed=seed, options=options)


def is_task(env_id: str) -> bool:
    """Whether the id is of the form `metaworld:reach-v3`."""
    module, _, name = env_id.rpartition(":")
    return module == "metaworld" and "/" not in name


def find_spec(env_id: str) -> EnvSpec:
    from metaworld import env_dict

    name, tasks = env_id.rpartition(":")[2], list(env_dict.ALL_V3_ENVIRONMENTS)
    if is_task(env_id) and name in tasks:
        creator: Any = Task
        return EnvSpec(name, creator, max_episode_steps=TIME_LIMIT, kwargs={"task": name})
    if (suite := name.removeprefix("Meta-World/")) in ("MT10", "MT25", "MT50"):
        ids = ",".join(f"metaworld:{task}" for task in getattr(env_dict, f"{suite}_V3"))
        raise InputError(
            f"env.id: {env_id} is a suite of different tasks. To train one agent on them, leave "
            f"env.id out, and write: env.tasks=[{ids}]"
        )
    if not (spec := gym.registry.get(name)):
        raise InputError(
            f"env.id: Meta-World has no task {name!r}.{suggest(name, tasks)} Its tasks have ids "
            "such as metaworld:reach-v3."
        )
    if not spec.entry_point:
        raise InputError(
            f"env.id: {env_id} is a batch of different tasks or goals, with a size of its own. "
            "List the tasks instead, as in env.tasks=[metaworld:reach-v3,metaworld:push-v3]"
        )
    # The seed that it is built with draws its list of goals, which every instance has to share.
    return replace(spec, kwargs={"seed": 0} | spec.kwargs)
