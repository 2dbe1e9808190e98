"""Opening the runtime that a config asks for."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from rlplatform.config.base import Config
from rlplatform.errors import InputError
from rlplatform.experiment import Resources, Worker
from rlplatform.runs.store import Store
from rlplatform.runtime import embedded
from rlplatform.runtime.devices import choose_device, torch_threads
from rlplatform.runtime.local import LocalContext
from rlplatform.stopping import Stop

log = logging.getLogger(__name__)


class RayContext(LocalContext):
    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> Worker:
        from rlplatform.runtime.actors import Actor

        self._objects.append(Actor(factory, args, cpus, gpus))
        return self._objects[-1]

    def close(self) -> None:
        from rlplatform.runtime.actors import close_all

        close_all(self._objects)


@contextmanager
def open_context(
    config: Config, needed: Resources, run: Store | None, stop: Stop
) -> Iterator[LocalContext]:
    device = choose_device(config.device)
    with ExitStack() as stack:
        stack.enter_context(torch_threads(config.threads))
        if config.runtime == "ray":
            stack.enter_context(connected(needed, config.threads, device))
        context = (RayContext if config.runtime == "ray" else LocalContext)(device, run, stop)
        stack.callback(context.close)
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
            "the run would be lost. Give an absolute path, as in storage=/data/runs."
        )


@contextmanager
def connected(needed: Resources, threads: int, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if _is_connected():
            log.info("Using the Ray that this program is connected to.")
        elif address := _given_address():
            _join(stack, address)
        else:
            _start(stack, needed, threads, device)
        from rlplatform.runtime.actors import check_capacity

        check_capacity(needed)
        yield


def starts_its_own() -> bool:
    """Whether there is no Ray to join."""
    return not (_is_connected() or _given_address())


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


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
    stack.callback(_reread_ray_settings)
    for name, value in embedded.local_only().items():
        set_for_now(stack, os.environ, name, value)
    head = stack.enter_context(embedded.head(needed, threads, device))
    from ray._private import ray_constants

    # A program that imported Ray earlier has had both settings read already.
    set_for_now(stack, vars(ray_constants), "ENABLE_RAY_CLUSTER", False)
    _reread_ray_settings()
    _init(stack, embedded.address_of(head), runtime_env={"env_vars": {"HOME": str(Path.home())}})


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
