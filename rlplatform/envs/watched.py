"""The outermost wrapper, which knows where in which episode an environment failed or hung."""

import logging
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rlplatform.core import watchdog
from rlplatform.core.errors import InputError
from rlplatform.envs.config import EnvConfig

log = logging.getLogger(__name__)
USUAL_TIMEOUT = 300.0


def timeout_of(config: EnvConfig) -> float | None:
    """A robot's reset may be waiting for a person."""
    return config.timeout or (None if config.exclusive else USUAL_TIMEOUT)


class Watched(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], config: EnvConfig) -> None:
        super().__init__(env)
        self._id, self._timeout = config.id, timeout_of(config)
        self._seed: int | None = None
        self._steps = self._later = 0  # in this episode, and episodes since that seed

    def reset(self, **arguments: Any) -> Any:
        self._steps, self._later = 0, self._later + 1
        if arguments.get("seed") is not None:
            self._seed, self._later = arguments["seed"], 0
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
        episode = f"episode {self._later} after the one" if self._later else "the episode"
        return f"at step {self._steps} of {episode} that reset(seed={self._seed}) starts"

    def _watch(self, method: str, call: Callable[[], Any]) -> Any:
        def complaint(line: str) -> str:
            return (
                f"{self._id} did not return from {method} in {self._timeout:g} s, "
                f"{self.moment()}. It was at {line}. If it is only slow, raise env.timeout."
            )

        try:
            return watchdog.limited(call, self._timeout, complaint)
        except (InputError, watchdog.Hung):
            raise
        except Exception as error:
            error.add_note(f"{self._id} raised this in {method}, {self.moment()}.")
            raise
