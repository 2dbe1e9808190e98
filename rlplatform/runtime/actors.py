"""The classes of two Ray actors. This module imports little, so that they start quickly."""

import pickle
from typing import TYPE_CHECKING, Any

import ray

from rlplatform.core import stopping, watchdog
from rlplatform.core.faults import exits_as_errors

if TYPE_CHECKING:
    from rlplatform.runtime.worker_environment import WorkerEnvironment


class WorkerHost:
    """Holds a worker that an experiment spawned."""

    def build(self, pickled: bytes, environment: "WorkerEnvironment") -> None:
        environment.enter()  # Unpickling may import users' modules.
        with exits_as_errors(BaseException):
            factory, args = pickle.loads(pickled)
            self.target = factory(*args)

    def call(self, method: str, *args: Any) -> Any:
        cancelled = ray.get_runtime_context().is_canceled
        with watchdog.expendable(), exits_as_errors(BaseException), stopping.abandoning(cancelled):
            try:
                return getattr(self.target, method)(*args)
            except InterruptedError:
                if cancelled():  # Ray would print an error that nobody is going to read.
                    return None
                raise

    def close(self) -> None:
        if hasattr(self, "target") and hasattr(self.target, "close"):
            self.target.close()


class Mailbox:
    """Holds a remote learner's pickled messages for the driver, and the driver's request to stop.

    It dies with the driver, which is how the learner finds out that the driver is gone.
    """

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._stop = False
        self._outcome: bytes | None = None

    def post(self, messages: list[bytes], outcome: bytes | None) -> bool:
        """Returns whether to stop. Only the first outcome counts."""
        self._messages += messages
        self._outcome = self._outcome or outcome
        return self._stop

    def has_outcome(self) -> bool:
        return self._outcome is not None

    def collect(self, stop: bool) -> tuple[list[bytes], bytes | None]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages, self._outcome
