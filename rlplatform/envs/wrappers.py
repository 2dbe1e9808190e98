"""The wrappers that are put around a user's environment: checks, a camera and a time limit."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlplatform.core import watchdog
from rlplatform.core.errors import InputError, brief
from rlplatform.core.spaces import Input
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.simulators import NO_OPENGL
from rlplatform.nn.prepare import as_tensor, prepare_image

log = logging.getLogger(__name__)
DEFAULT_TIMEOUT = 300.0


class CheckReturns(gym.Wrapper[Any, Any, Any, Any]):
    """Refuses a `reset` or `step` that does not return what Gymnasium's interface asks for."""

    def __init__(self, env: gym.Env[Any, Any], culprit: str) -> None:
        super().__init__(env)
        self._culprit = culprit

    def reset(self, **arguments: Any) -> Any:
        return checked_reset(self.env.reset(**arguments), self._culprit)

    def step(self, action: Any) -> Any:
        return checked_step(self.env.step(action), self._culprit)


def checked_reset(answer: Any, culprit: str) -> Any:
    if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict):
        return answer
    raise InputError(f"{culprit} must return (observation, info) from reset.")


def checked_step(answer: Any, culprit: str) -> Any:
    if not (isinstance(answer, tuple | list) and len(answer) == 5):
        found = f"{len(answer)} values" if isinstance(answer, tuple | list) else brief(answer)
    elif not isinstance(answer[4], Mapping):
        found = f"the info {brief(answer[4])}"
    else:
        return answer
    raise InputError(
        f"{culprit} returned {found} from step. It must return "
        "(observation, reward, terminated, truncated, info), where info is a dict."
    )


class Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Adds the rendered picture as `pixels`. An observation that is not a dict goes under `state`.

    Gymnasium's own wrapper resets the environment when it is built, which would move a robot.
    """

    def __init__(
        self, env: gym.Env[Any, Any], size: tuple[int, int], alone: bool, every: int
    ) -> None:
        """It draws at an episode's ends and at `every` steps, and repeats the picture between."""
        super().__init__(env)
        self._size, self._alone, self._every = size, alone, every
        inner = env.observation_space
        self._is_dict = isinstance(inner, spaces.Dict)
        kept = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"state": inner}
        if alone:
            kept = {}
        if "pixels" in kept:
            raise InputError(
                "env.camera adds the key `pixels`, which the observation has already. Leave "
                "env.camera out, or set env.camera_only=true."
            )
        if env.render_mode != "rgb_array":
            raise InputError(
                f"env.camera needs pictures, and the environment's render_mode is "
                f"{env.render_mode}. Make it take render_mode='rgb_array', or leave env.camera out."
            )
        picture = spaces.Box(0, 255, (*size, 3), np.uint8)
        self.observation_space = spaces.Dict(kept | {"pixels": picture})

    def reset(self, **arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._steps, self._latest = 0, self._picture()
        return self._with_picture(observation), info

    def step(self, action: Any) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if terminated or truncated or self._steps % self._every == 0:
            self._latest = self._picture()
        return self._with_picture(observation), reward, terminated, truncated, info

    def _with_picture(self, observation: Any) -> dict[str, Any]:
        kept = dict(observation) if self._is_dict else {"state": observation}
        return ({} if self._alone else kept) | {"pixels": self._latest}

    def _picture(self) -> np.ndarray:
        try:
            picture = np.asarray(self.env.render())
        except Exception as error:
            if type(self.unwrapped).__module__.startswith(("gymnasium.envs.mujoco", "shimmy")):
                raise InputError(f"env.camera: rendering failed ({error}). {NO_OPENGL}") from None
            raise
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((3,), (4,)):
            found = f"{picture.dtype} {list(picture.shape)}"
            if not picture.ndim:
                found = brief(picture.item())
            raise InputError(f"env.camera: render gave {found}. It must give uint8 [h, w, 3].")
        picture = picture[..., :3]
        image = Input((), "image", picture.shape, "uint8", "h w c", 0, 255)
        resized = prepare_image(as_tensor(picture)[None], image, self._size)
        return resized[0].permute(1, 2, 0).contiguous().numpy()


def timeout_of(config: EnvConfig) -> float | None:
    """Return the limit on one call. A robot has none, as its reset may wait for a person."""
    return config.timeout or (None if config.exclusive else DEFAULT_TIMEOUT)


class Monitor(gym.Wrapper[Any, Any, Any, Any]):
    """The outermost wrapper. It limits each call's time, and tells where an episode failed."""

    def __init__(self, env: gym.Env[Any, Any], config: EnvConfig) -> None:
        super().__init__(env)
        self._config = config
        self._seed: int | None = None
        self._steps = self._episodes = 0  # steps in this episode, and episodes since that seed

    def reset(self, **arguments: Any) -> Any:
        self._steps, self._episodes = 0, self._episodes + 1
        if arguments.get("seed") is not None:
            self._seed, self._episodes = arguments["seed"], 0
        return self._watch("reset", lambda: self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._watch("step", lambda: self.env.step(action))

    def render(self) -> Any:
        return self._watch("render", self.env.render)

    def close(self) -> None:
        try:
            self._watch("close", self.env.close)
        except watchdog.Hung as error:  # It must not hide why the run is ending.
            log.warning("%s", error)

    def moment(self) -> str:
        """Where the environment stands, in words that let a user get there again."""
        episode = f"episode {self._episodes} after the one" if self._episodes else "the episode"
        return f"at step {self._steps} of {episode} that reset(seed={self._seed}) starts"

    def _watch(self, method: str, call: Callable[[], Any]) -> Any:
        return watched(call, method, self._config, self.moment)


def watched(
    call: Callable[[], Any], method: str, config: EnvConfig, moment: Callable[[], str]
) -> Any:
    """Limit the time of one call to an environment, and say where it stood if the call fails."""
    timeout = timeout_of(config)

    def describe(line: str) -> str:
        return (
            f"{config.id} did not return from {method} in {timeout:g} s, {moment()}. "
            f"It was at {line}. If it is only slow, raise env.timeout."
        )

    try:
        return watchdog.time_limited(call, timeout, describe)
    except (InputError, watchdog.Hung):
        raise
    except Exception as error:
        error.add_note(f"{config.id} raised this in {method}, {moment()}.")
        raise
