"""Workers under `runtime=ray`: each is an object hosted by a Ray actor."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlplatform.core import watchdog
from rlplatform.core.errors import InputError
from rlplatform.runtime.cluster import Bundle, ResourceRequest, as_options, on_node
from rlplatform.runtime.worker_environment import WorkerEnvironment

CLOSE_SECONDS = 10


class Actor:
    def __init__(
        self,
        factory: Callable[..., Any],
        args: tuple[Any, ...],
        bundle: Bundle,
        room: ResourceRequest,
        stopping: Callable[[], bool],
    ) -> None:
        """One that reserves nothing, as replay does, stays on the node whose cache it reads."""
        self._class = _hosting(getattr(factory, "__name__", "WorkerHost"))
        self._options = as_options(bundle) | ({} if bundle else {"scheduling_strategy": on_node()})
        self._recipe, self._room, self._stopping = (
            cloudpickle.dumps((factory, args)),
            room,
            stopping,
        )
        self._start()

    def call(self, method: str, *args: Any) -> "_Pending":
        return _Pending(self._handle.call.remote(method, *args), self, after=self._built)

    def restart(self) -> None:
        self.kill()
        self._start()

    def begin_closing(self) -> "ray.ObjectRef[Any]":
        return self._handle.close.remote()

    def kill(self) -> None:
        ray.kill(self._handle)
        self._room.withdraw()

    def check_nodes(self) -> None:
        """Ray would wait for ever for a node that has gone."""
        if not self._built.done() and not self._room.check() and self._stopping():
            raise InterruptedError("The nodes had not come.")

    def _start(self) -> None:
        self._handle = self._class.options(**self._options).remote()
        self._built = _Pending(
            self._handle.build.remote(self._recipe, WorkerEnvironment.here()), self
        )


def wait_for_any(futures: Sequence[Any]) -> list[Any]:
    while not (done := [future for future in futures if future.done()]) and futures:
        if not ray.wait([future.reference for future in futures], timeout=1)[0]:
            for future in futures:
                future.actor.check_nodes()
    return done


def close_all(actors: list[Actor]) -> None:
    for closing in [actor.begin_closing() for actor in actors]:
        with suppress(RayError):  # It may be dead, or stuck in a call that was given up on.
            ray.get(closing, timeout=CLOSE_SECONDS)
    for actor in actors:
        actor.kill()


@dataclass
class _Pending:
    reference: Any
    actor: Actor
    after: "_Pending | None" = None  # Its error is the cause of any error here.

    def done(self) -> bool:
        return bool(ray.wait([self.reference], timeout=0)[0])

    def result(self) -> Any:
        while True:
            try:
                return ray.get(self.reference, timeout=1)  # Short waits let signals be handled.
            except GetTimeoutError:
                self.actor.check_nodes()
            except RayTaskError as error:
                if self.after:
                    self.after.result()
                if isinstance(error.cause, InputError | watchdog.Hung):
                    raise error.cause from None
                raise


@cache
def _hosting(name: str) -> Any:
    """Named after what it holds, which `ps` and Ray's dashboard then show."""
    return ray.remote(type(name, (WorkerHost,), {"__module__": __name__}))


class WorkerHost:
    """Opens its recipe only once users' modules can be imported."""

    def build(self, recipe: bytes, surroundings: WorkerEnvironment) -> None:
        surroundings.enter()
        factory, args = cloudpickle.loads(recipe)
        self.target = factory(*args)

    def call(self, method: str, *args: Any) -> Any:
        with watchdog.expendable():
            return getattr(self.target, method)(*args)

    def close(self) -> None:
        if hasattr(self, "target") and hasattr(self.target, "close"):
            self.target.close()
