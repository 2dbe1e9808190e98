"""A Ray for one run, which binds and contacts loopback only.

It lives in a session of its own. A signal to the run's process group therefore leaves the actors
standing while the run saves what they hold.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from rlplatform.core import helper_process, machine
from rlplatform.experiment.interface import Resources


@dataclass
class Head:
    process: "subprocess.Popen[str]"
    environment: dict[str, str]  # the variables that a process needs in order to connect

    @cached_property
    def address(self) -> str:
        """Waits until Ray is up."""
        assert self.process.stdout
        if address := self.process.stdout.readline().strip():
            return address
        raise RuntimeError("Ray did not start: its error is above. runtime=local runs without Ray.")


def _local_only() -> dict[str, str]:
    """The environment that the driver and the head both need, from before they import Ray."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it binds Linux to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # Other users of the machine can reach loopback too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def start_head(needed: Resources, threads: int, device: torch.device) -> Iterator[Head]:
    """Returns before Ray is up, so that the caller can import Ray meanwhile."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > 24 or not Path(parent).is_dir():
        parent = "/tmp"  # Ray's sockets go below it, and a socket's path has about 100 bytes.
    folder = tempfile.mkdtemp(prefix="rlp", dir=parent)
    local_only = _local_only()
    environment = os.environ | local_only
    environment |= {
        "RAY_enable_worker_prestart": "0",  # Otherwise, one idle process for each core.
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_niceness": "0",
    }
    if (
        device.type == "cuda" and needed.ranks < 2
    ):  # Workers share the learner's GPU, and leave the others alone.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = device.index or 0
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    # More collectors than cores is allowed: an environment may spend its time waiting.
    cpus = max(machine.cores(), int(needed.cpus + needed.ranks * threads + 1))
    with helper_process.start("rlplatform.runtime.head", [folder, str(cpus)], environment) as ray:
        try:
            yield Head(ray, local_only)
        finally:
            helper_process.dismiss(ray)
