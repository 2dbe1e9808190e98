"""The context of `runtime=ray`: each worker is an object hosted by a Ray actor."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlplatform.errors import InputError
from rlplatform.experiment import Resources

log = logging.getLogger(__name__)
CLOSE_SECONDS = 10


def check_capacity(needed: Resources) -> None:
    """Ray would wait for ever for resources that the cluster does not have."""
    total, free = ray.cluster_resources(), ray.available_resources()
    for kind, amount in (("CPU", needed.cpus), ("GPU", needed.gpus)):
        if amount > total.get(kind, 0):
            raise InputError(
                f"The workers need {amount:g} {kind}s, and the Ray cluster has "
                f"{total.get(kind, 0):g}. Lower `workers` or `threads`, change the device, "
                "or add nodes."
            )
        if amount > free.get(kind, 0):
            log.info("Waiting for %g %ss: other jobs hold some of the cluster's.", amount, kind)


def check_fit(count: int, cpus: float, gpus: float) -> None:
    """Each of `count` workers has to lie whole on one node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = {kind: amount for kind, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
    room = sum(
        min((node.get(k, 0) // n for k, n in needs.items()), default=count) for node in nodes
    )
    if room < count:
        each = " and ".join(f"{amount:g} {kind}(s)" for kind, amount in needs.items())
        raise InputError(
            f"{count} worker(s) need {each} each, and the cluster's nodes can hold {room:g}. "
            "Lower `workers` or `threads`, change the device, or add nodes."
        )


class Actor:
    def __init__(
        self, factory: Callable[..., Any], args: tuple[Any, ...], cpus: float, gpus: float
    ) -> None:
        check_fit(1, cpus, gpus)
        actor_class: Any = ray.remote(Worker)
        self._handle = actor_class.options(num_cpus=cpus, num_gpus=gpus).remote()
        recipe = cloudpickle.dumps((factory, args))
        self._built = _Pending(self._handle.build.remote(recipe, sys.path, str(Path.cwd())))

    def call(self, method: str, *args: Any) -> "_Pending":
        return _Pending(self._handle.call.remote(method, *args), after=self._built)

    def begin_closing(self) -> "ray.ObjectRef[Any]":
        return self._handle.close.remote()

    def kill(self) -> None:
        ray.kill(self._handle)


def close_all(actors: list[Actor]) -> None:
    for closing in [actor.begin_closing() for actor in actors]:
        with suppress(RayError):  # It may be dead, or stuck in a call that was given up on.
            ray.get(closing, timeout=CLOSE_SECONDS)
    for actor in actors:
        actor.kill()


@dataclass
class _Pending:
    reference: Any
    after: "_Pending | None" = None  # Its error is the cause of any error here.

    def result(self) -> Any:
        while True:
            try:
                return ray.get(self.reference, timeout=1)  # Short waits let signals be handled.
            except GetTimeoutError:
                continue
            except RayTaskError as error:
                if self.after:
                    self.after.result()
                if isinstance(error.cause, InputError):
                    raise InputError(str(error.cause)) from None
                raise


def enter(path: list[str], directory: str) -> None:
    """Make users' modules and relative paths work here as they do in the driver."""
    if Path(directory).is_dir():
        os.chdir(directory)
    sys.path[:0] = [entry for entry in path if entry not in sys.path]


class Worker:
    """Opens its recipe only once users' modules can be imported."""

    def build(self, recipe: bytes, path: list[str], directory: str) -> None:
        enter(path, directory)
        factory, args = cloudpickle.loads(recipe)
        self.target = factory(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.target, method)(*args)

    def close(self) -> None:
        if hasattr(self, "target") and hasattr(self.target, "close"):
            self.target.close()
