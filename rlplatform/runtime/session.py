"""Opening the runtime that a config asks for."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from rlplatform.config.base import Config
from rlplatform.core.devices import choose_device, named_device, torch_threads
from rlplatform.core.errors import InputError
from rlplatform.core.stopping import Stop
from rlplatform.experiment.interface import Future, Resources, Worker
from rlplatform.runtime import embedded
from rlplatform.runtime.local import LocalContext
from rlplatform.runtime.placement import Placement, place

log = logging.getLogger(__name__)


class RayContext(LocalContext):
    def __init__(self, device: torch.device, stop: Stop, config: Config, placed: Placement) -> None:
        super().__init__(device, stop)
        self._asked, self._bundles = config._placement(), placed.bundles
        self._cluster: Any = None

    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> Worker:
        from rlplatform.runtime.actors import Actor
        from rlplatform.runtime.cluster import Cluster, ResourceRequest, fits

        bundle = {kind: amount for kind, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        self._cluster = self._cluster or Cluster.look()
        if bundle and self._cluster.is_spread:
            bundle |= self._asked.collectors
        else:
            self._cluster.refuse([bundle])
        # What `resources` declared may have been too fine to tell that this one has no place.
        whole = fits([bundle], self._bundles) or not bundle
        room = ResourceRequest(self._bundles if whole else [bundle], self._asked.wait_seconds)
        self._workers.append(Actor(factory, args, bundle, room, lambda: self._stop.requested))
        return self._workers[-1]

    def wait(self, futures: Sequence[Future]) -> list[Future]:
        from rlplatform.runtime.actors import wait_for_any

        return wait_for_any(futures)

    def close(self) -> None:
        from rlplatform.runtime.actors import close_all

        close_all(self._workers)


@contextmanager
def open_context(config: Config, stop: Stop) -> Iterator[LocalContext]:
    """For an experiment that is built in this process, and writes nothing."""
    placed = place(config, None)
    with ExitStack() as stack:
        if config.runtime == "ray":
            stack.enter_context(connected(placed.needed, config.threads, placed.device))
            from rlplatform.runtime.cluster import Cluster

            Cluster.look().refuse(placed.workers)
        yield stack.enter_context(context_here(config, placed, stop))


@contextmanager
def context_here(config: Config, placed: Placement, stop: Stop) -> Iterator[LocalContext]:
    device, on_ray = choose_device(config.device), config.runtime == "ray"
    context = RayContext(device, stop, config, placed) if on_ray else LocalContext(device, stop)
    with torch_threads(config.threads), closing(context):
        yield context


def refuse_ranks(config: Config, ranks: int) -> None:
    """What this machine can be seen to lack, before it starts a Ray of its own."""
    if ranks > 1 and config.runtime == "local":
        raise InputError(
            f"runtime=local is one process, and {ranks} ranks were asked for. Set workers=1, or "
            f"runtime=ray."
        )
    if ranks < 2 or not starts_its_own():
        return
    device = choose_device(config.device)
    if device.type != "cpu":
        have, kind = torch.cuda.device_count() if device == torch.device("cuda") else 1, "GPU"
        need = ranks
    else:  # Somewhat more than the cores works, if slowly.
        have, need, kind = os.cpu_count() or 1, ranks * config.threads, "CPU"
    if need > (have if kind == "GPU" else 2 * have):
        raise InputError(
            f"{ranks} workers need {need} {kind}s, and with device={device} this machine has "
            f"{have}. Lower `workers` or `threads`, or use a cluster."
        )


def refuse_job_scratch(storage: str) -> None:
    """With `--working-dir`, a job starts in a cache that Ray deletes."""
    if "working_dir_files" in Path(storage).parts and "runtime_resources" in Path(storage).parts:
        raise InputError(
            f"storage is {storage}, inside Ray's temporary copy of the working directory, where "
            "the run would be lost. Give a bucket, as in storage=s3://BUCKET/runs, or an absolute "
            "path, as in storage=/data/runs."
        )


@contextmanager
def connected(needed: Resources, threads: int, device: str) -> Iterator[None]:
    """The arguments size a Ray of our own, if there is none to join."""
    with ExitStack() as stack:
        if starts_its_own():
            _start(stack, needed, threads, named_device(device))
        else:
            stack.enter_context(joined())
        yield


@contextmanager
def joined() -> Iterator[None]:
    with ExitStack() as stack:
        if _is_connected():
            log.info("Using the Ray that this program is connected to.")
        else:
            _join(stack, str(_given_address()))
        yield


def starts_its_own() -> bool:
    """Whether there is no Ray to join."""
    return not (_is_connected() or _given_address())


def _is_connected() -> bool:
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


def _given_address() -> str | None:
    return None if (address := os.environ.get("RAY_ADDRESS")) == "local" else address


def _join(stack: ExitStack, address: str) -> None:
    _refuse_unreachable(address)
    log.info("Joining the Ray cluster at %s.", address)
    try:
        _init(stack, address)
    except ConnectionError as error:
        raise InputError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error} "
            "Check the address and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to run on this machine."
        ) from None


def _refuse_unreachable(address: str) -> None:
    """Ray itself retries a dead address for many minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}. Set it to the head's HOST:PORT (6379 by default) on a "
            "node of the cluster, or send the command there with `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). Start one there, "
            "or unset RAY_ADDRESS to run on this machine."
        ) from None


def _start(stack: ExitStack, needed: Resources, threads: int, device: torch.device) -> None:
    log.info("Starting Ray on this machine.")
    connect_to_head(stack, stack.enter_context(embedded.start_head(needed, threads, device)))


def connect_to_head(stack: ExitStack, head: embedded.Head) -> None:
    """Connect this process to an embedded Ray, until `stack` closes."""
    stack.callback(_reread_ray_settings)
    for name, value in head.environment.items():
        set_for_now(stack, os.environ, name, value)
    from ray._private import ray_constants

    # A program that imported Ray earlier has had both settings read already.
    set_for_now(stack, vars(ray_constants), "ENABLE_RAY_CLUSTER", False)
    _reread_ray_settings()
    _init(stack, head.address)


def _reread_ray_settings() -> None:
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _init(stack: ExitStack, address: str, **options: Any) -> None:
    import ray
    from ray._private import ray_constants, utils

    stack.callback(ray.shutdown)
    # Ray has two handlers for SIGTERM. One exits at once, and the other aborts after 3 seconds.
    set_for_now(stack, vars(utils), "set_sigterm_handler", lambda handler: None)
    set_for_now(stack, vars(ray_constants), "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    ray.init(address=address, logging_level=logging.ERROR, **options)


def set_for_now(stack: ExitStack, names: MutableMapping[str, Any], name: str, value: Any) -> None:
    if name in names:
        stack.callback(names.__setitem__, name, names[name])
    else:
        stack.callback(names.pop, name, None)
    names[name] = value


def quieten_for_now(stack: ExitStack, level: int, *loggers: str) -> None:
    for logger in map(logging.getLogger, loggers):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(level)
