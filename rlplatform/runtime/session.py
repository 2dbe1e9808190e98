"""Connecting to Ray: joining a cluster, or starting an embedded Ray that uses only loopback."""

import logging
import os
import secrets
import select
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import torch

from rlplatform.config.base import Config
from rlplatform.core import helper_process, machine, stopping
from rlplatform.core.devices import choose_device, named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment.interface import Resources
from rlplatform.runtime.placement import ranks_key
from rlplatform.runtime.temporary import set_for_now

log = logging.getLogger(__name__)


@contextmanager
def connected(needed: Resources, threads: int, device: str) -> Iterator[None]:
    """Join a Ray if there is one. Otherwise, start an embedded Ray of the given size."""
    with ExitStack() as stack:
        if starts_its_own():
            log.info("Starting Ray on this machine.")
            EmbeddedRay(stack, needed, threads, named_device(device)).connect(stack)
        else:
            stack.enter_context(joined())
        yield


@contextmanager
def joined() -> Iterator[None]:
    """Use the Ray that this program is connected to, or else the one at RAY_ADDRESS."""
    with ExitStack() as stack:
        if _is_connected():
            log.info("Using the Ray that this program is connected to.")
        else:
            _join(stack, os.environ["RAY_ADDRESS"])
        yield


def starts_its_own() -> bool:
    """Whether there is no Ray to join."""
    return not machine.in_a_cluster()


def refuse_ranks(config: Config, ranks: int) -> None:
    """Refuse more ranks than the runtime, or an embedded Ray on this machine, could run."""
    key = ranks_key(config)
    if ranks > 1 and config.runtime == "local":
        raise InputError(
            f"runtime=local is one process, and {ranks} ranks were asked for. Set {key}=1, or "
            f"runtime=ray."
        )
    if ranks < 2 or not starts_its_own():
        return
    device = choose_device(config.device)
    if device.type == "cpu":
        have, need, kind = os.cpu_count() or 1, ranks * config.threads, "CPU"
        limit = 2 * have  # Somewhat more threads than cores still works, if slowly.
    else:
        have = limit = torch.cuda.device_count() if device == torch.device("cuda") else 1
        need, kind = ranks, "GPU"
    if need > limit:
        raise InputError(
            f"{ranks} {key} need {need} {kind}s, and with device={device} this machine has "
            f"{have}. Lower `{key}` or `threads`, or use a cluster."
        )


class EmbeddedRay:
    """A Ray on this machine, which lasts until `stack` closes or this process dies.

    Its processes leave Ctrl-C and SIGTERM to this one, so that they are there while the run saves.
    """

    def __init__(
        self, stack: ExitStack, needed: Resources, threads: int, device: torch.device
    ) -> None:
        self._variables = {  # Both the head and the driver need these.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It also binds Linux to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RAY_AUTH_MODE": "token",  # Other users of the machine can reach loopback too.
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        environment = os.environ | self._variables
        environment |= {
            "RAY_enable_worker_prestart": "0",  # Otherwise, each core gets an idle process.
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
        }
        if device.type == "cuda" and needed.ranks < 2:  # Workers may use only the learner's GPU.
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
            gpu = visible.split(",")[index] if visible else str(index)
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if len(os.fsencode(parent)) > 24 or not Path(parent).is_dir():
            parent = "/tmp"  # Ray's sockets go below it, and a socket's path has about 100 bytes.
        # More collectors than cores are allowed, since an environment may spend its time waiting.
        cpus = max(machine.cores(), int(needed.cpus + needed.ranks * threads + 1))
        arguments = [tempfile.mkdtemp(prefix="rlp", dir=parent), str(cpus)]
        head = helper_process.start("rlplatform.runtime.head_process", arguments, environment)
        self._head = stack.enter_context(head)
        stack.callback(head.wait)  # After a KeyboardInterrupt, `Popen` itself would not wait.
        stack.callback(helper_process.dismiss, head)

    @cached_property
    def address(self) -> str:
        """Waits until Ray is up."""
        assert self._head.stdout
        while not select.select([self._head.stdout], [], [], 0.1)[0]:
            stopping.check()
        if address := self._head.stdout.readline().strip():
            return address
        raise RuntimeError("Ray did not start: its error is above. runtime=local runs without Ray.")

    def connect(self, stack: ExitStack) -> None:
        """Connect this process until `stack` closes. Ray is imported while the head starts."""
        from rlplatform.runtime import ray_compat

        stack.callback(ray_compat.reload_auth_settings)
        for name, value in self._variables.items():
            set_for_now(stack, os.environ, name, value)
        ray_compat.reload_auth_settings()
        ray_compat.bind_to_loopback(stack)
        _init(stack, self.address)


def _is_connected() -> bool:
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


def _join(stack: ExitStack, address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}. Set it to the head's HOST:PORT (6379 by default) on a "
            "node of the cluster, or send the command there with `ray job submit`."
        )
    if address != "auto":  # Try it first, since Ray would retry a dead address for many minutes.
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). Start one there, "
                "or unset RAY_ADDRESS to run on this machine."
            ) from None
    log.info("Joining the Ray cluster at %s.", address)
    try:
        _init(stack, address)
    except ConnectionError as error:
        raise InputError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error} "
            "Check the address and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to run on this machine."
        ) from None


def _init(stack: ExitStack, address: str) -> None:
    import ray

    from rlplatform.runtime import ray_compat

    stack.callback(ray.shutdown)
    ray_compat.keep_sigterm_handler(stack)
    ray.init(address=address, logging_level=logging.ERROR)
