"""The one instance of an environment that is a physical robot."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from filelock import FileLock, Timeout

from rlplatform.core.errors import InputError
from rlplatform.core.seeding import seeded
from rlplatform.core.stopping import abandoning
from rlplatform.envs.factory import EnvFactory
from rlplatform.storage.cache import digest

log = logging.getLogger(__name__)


def lock_file(key: Any) -> Path:
    """Where this user's processes on this machine lock the thing that `key` describes."""
    return Path(tempfile.gettempdir(), f"rlplatform-{os.getuid()}-{digest(key)}.lock")


class RobotEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A robot's environment, which closes at the first error or request to stop, and stays closed.

    A lock keeps this user's other runs on the machine from building the same environment.
    """

    def __init__(self, factory: EnvFactory, render: bool) -> None:
        config = factory.config
        which = config.kwargs.get("robot") if config._is_lerobot else config.kwargs
        self._lock = FileLock(lock_file([factory.spec.id, which]))
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"env.exclusive: another process is using {config.id}. Stop that one first."
            ) from None
        try:
            with seeded(0):
                super().__init__(factory.make(render=render))
        except BaseException:
            self._lock.release()
            raise
        self.stopping: Callable[[], bool] = lambda: False
        self._closed = False

    def reset(self, **arguments: Any) -> Any:
        return self._guarded(lambda: self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._guarded(lambda: self.env.step(action))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                self.env.close()
            except Exception as error:  # The run still has to be saved.
                log.warning("Closing the environment raised %r. Check the robot.", error)
            finally:
                self._lock.release()

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            if self._closed or self.stopping():
                raise InterruptedError("The environment has been closed.")
            with abandoning(self.stopping):  # A slow reset can look out for a stop too.
                return call()
        except BaseException:
            self.close()
            raise
