"""The contexts of `runtime=ray`, in which each worker is an object hosted by a Ray actor."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import ray
import torch
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from torch import distributed

from rlplatform.core import stopping
from rlplatform.core.errors import Failure, InputError
from rlplatform.core.stopping import Stop
from rlplatform.runtime.actors import WorkerHost
from rlplatform.runtime.cluster import Cluster, ResourceRequest, as_options, fits, on_node
from rlplatform.runtime.gang import Gang
from rlplatform.runtime.local_context import LocalContext
from rlplatform.runtime.placement import Placement, nonzero
from rlplatform.runtime.worker_environment import WorkerEnvironment

T = TypeVar("T")
CLOSE_SECONDS, HURRIED_CLOSE_SECONDS = 10, 1  # The latter applies after a second signal.
# A rank may wait hours for another's download or embedding. Ray notices if that one dies.
RANK_TIMEOUT = timedelta(days=1)


class RayContext(LocalContext):
    def __init__(self, device: torch.device, stop: Stop, placement: Placement) -> None:
        super().__init__(device, stop)
        self._settings, self._declared = placement.config._placement(), placement.bundles
        self._gpus_for, self._gang = placement.gpus_for_worker, Gang(placement)

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster.current()

    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> "Actor":
        bundle = nonzero({"CPU": cpus, "GPU": self._gpus_for(gpus)})
        if bundle and self._cluster.is_multi_node:
            bundle |= self._settings.collectors
        else:
            self._cluster.check_fits([bundle])
        # `resources` may have declared only totals, in pieces that are smaller than this worker.
        wanted = self._declared if not bundle or fits([bundle], self._declared) else [bundle]
        request = ResourceRequest(wanted, self._settings.wait_seconds)
        # A worker that reserves nothing, like replay, stays on the node whose cache it reads.
        where = self._gang.seat(bundle) if bundle else on_node()
        options = as_options(bundle) | {"scheduling_strategy": where}
        self._workers.append(Actor(factory, args, options, request, self._stop))
        return self._workers[-1]

    def wait(self, futures: Sequence[Any]) -> list[Any]:
        while not (done := [future for future in futures if future.done()]) and futures:
            stopping.check()
            if not ray.wait([future.reference for future in futures], timeout=0.2)[0]:
                for future in futures:
                    future.actor.check_nodes()
        return done

    def close(self) -> None:
        hurried = isinstance(sys.exception(), KeyboardInterrupt)
        deadline = time.monotonic() + (HURRIED_CLOSE_SECONDS if hurried else CLOSE_SECONDS)
        try:
            for closing in [actor._handle.close.remote() for actor in self._workers]:
                with suppress(RayError):  # It may be dead, or stuck in a call that was given up on.
                    ray.get(closing, timeout=max(0, deadline - time.monotonic()))
        finally:
            for actor in self._workers:
                actor.kill()
            self._gang.release()


class RankContext(RayContext):
    """The context in one rank of a data-parallel run, once its process group exists."""

    def __init__(self, device: torch.device, stop: Stop, placement: Placement) -> None:
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        super().__init__(device, stop, placement)
        self.in_step, self._stopping = self.world_size > 1 and not placement.led, False
        # Small messages go over the CPU, where they do not wait for a GPU's queue.
        self._group = distributed.new_group(backend="gloo", timeout=RANK_TIMEOUT)

    @property
    def stopping(self) -> bool:
        return self._stopping if self.in_step else self._stop.requested

    def any_rank(self, condition: bool) -> bool:
        if not self.in_step:
            return condition
        flags = torch.tensor([condition, self._stop.requested], dtype=torch.int32)
        distributed.all_reduce(flags, group=self._group)
        self._stopping = bool(flags[1])
        return bool(flags[0])

    def gather(self, value: T) -> list[T]:
        if not self.in_step:
            return [value]
        values = [value] * self.world_size
        distributed.all_gather_object(values, value, group=self._group)
        return values

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        module = module.to(self.device)
        if not self.in_step:
            return module
        # Otherwise DDP regroups gradients after its first step, which changes the order of a sum
        # over three ranks or more, and so the last bits of a resumed run.
        return torch.nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=self.world_size > 2
        )


class Actor:
    def __init__(
        self,
        factory: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, object],
        request: ResourceRequest,
        stop: Stop,
    ) -> None:
        self._class = _host_class(getattr(factory, "__name__", "WorkerHost")).options(**options)
        self._pickled, self._request, self._stop = cloudpickle.dumps((factory, args)), request, stop
        self._start()

    def call(self, method: str, *args: Any) -> "_Call":
        return _Call(self._handle.call.remote(method, *args), self, build=self._build)

    def restart(self) -> None:
        self.kill()
        self._start()

    def kill(self) -> None:
        ray.kill(self._handle)
        self._request.withdraw()

    def check_nodes(self) -> None:
        """Raise if no node comes for the actor, since Ray would wait for ever."""
        if not self._build.done() and not self._request.check() and self._stop.requested:
            raise InterruptedError("The nodes had not come.")

    def _start(self) -> None:
        self._handle = self._class.remote()
        building = self._handle.build.remote(self._pickled, WorkerEnvironment.here())
        self._build = _Call(building, self)


@dataclass
class _Call:
    reference: Any
    actor: Actor
    build: "_Call | None" = None  # If building the worker failed, that error is raised instead.

    def done(self) -> bool:
        return bool(ray.wait([self.reference], timeout=0)[0])

    def cancel(self) -> None:
        if not self.done():
            ray.cancel(self.reference)

    def result(self) -> Any:
        while True:
            try:
                return ray.get(self.reference, timeout=1)  # Short waits let signals be handled.
            except GetTimeoutError:
                self.actor.check_nodes()
            except RayTaskError as error:
                if self.build:
                    self.build.result()
                if isinstance(error.cause, InputError | Failure):
                    raise error.cause from None
                raise


@cache
def _host_class(name: str) -> Any:
    """An actor class with the worker's name, which `ps` and Ray's dashboard then show."""
    return ray.remote(type(name, (WorkerHost,), {"__module__": WorkerHost.__module__}))
