"""A Ray cluster of several nodes on this machine, which binds and contacts loopback only.

Where the system allows it, the workers of other nodes see an empty disk in place of the folder
`private`, which holds the head's files.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil

from tests.forking import fork_server, forked_workers
from tests.helpers import PATIENCE, alive, free_port, started, wait_until
from tests.servers import answers
from tests.startup.forkserver import FOR_RAY_WORKERS

RAY = Path(sys.executable).with_name("ray")
TRIES = 5  # A node aborts unless its agents are up in 15 seconds, and this machine may be busy.
_PRIVATELY = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=$0 disk "$1" && shift && "$@"']


def with_own_disk(folder, size, command):
    return [*_PRIVATELY, size, str(folder), *map(str, command)]


def can_mount():
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        return not subprocess.run(with_own_disk(folder, "1m", ["true"])).returncode


def end(process):
    """As when a machine loses its power."""
    with suppress(psutil.NoSuchProcess):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
        wait_until(lambda: not alive(family))


class Nodes:
    def __init__(self, stack, folder, variables):
        self._stack, self.folder, self.private = stack, folder, folder / "private"
        self.private.mkdir()
        # With this file in its home, `ray start` asks no cloud's metadata service where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.port, self.dashboard = free_port(), free_port()
        self.environment = os.environ | forked_workers() | variables
        self.environment |= {
            "HOME": str(folder),
            "PATH": f"{RAY.parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_TMPDIR": str(folder),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(PATIENCE),
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(PATIENCE),
            "RAY_worker_register_timeout_seconds": str(PATIENCE),
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_initial_delay_ms": "1000",
            "GLOO_SOCKET_IFNAME": "lo",
            "RLPLATFORM_CACHE": str(self.private / "head-cache"),
        }
        self.joining = self.environment | {"RAY_ADDRESS": f"127.0.0.1:{self.port}"}

    def start_head(self, flags, dashboard):
        assert any(self._try_head(flags, dashboard) for _ in range(TRIES))

    def _try_head(self, flags, dashboard):
        command = [RAY, "start", "--head", "--block", f"--port={self.port}", *flags]
        command += [f"--dashboard-port={self.dashboard}", "--object-store-memory=200000000"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        command += [f"--ray-client-server-port={free_port()}"]
        command += [
            f"--include-dashboard={dashboard}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        head = self._head = self._start(command, self.environment, self.folder)
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}

        def ready():
            if not (self.folder / "ray/ray_current_cluster").exists():
                return False
            health = f"http://127.0.0.1:{self.dashboard}/api/gcs_healthz"
            return not dashboard or answers(health, token)

        wait_until(lambda: head.poll() is not None or ready())
        if failed := head.poll() is not None:
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)  # What it left holds the ports.
        return not failed

    def autoscaler(self):
        for process in psutil.Process(self._head.pid).children():
            with suppress(psutil.NoSuchProcess):
                if any(word.endswith("/v2/monitor.py") for word in process.cmdline()):
                    return process
        raise AssertionError("the head has no autoscaler")

    def add(self, name, **resources):
        """Its processes find `name` in the variable NODE."""
        scratch = self.folder / name
        command = [sys.executable, "-m", "tests.cluster.worker_node", self.port, scratch]
        command.append(json.dumps(resources))
        variables = {"NODE": name, "RLPLATFORM_CACHE": str(scratch / "cache")}
        variables[FOR_RAY_WORKERS] = self._private_fork_server
        for _ in range(TRIES):
            node = self._start(command, self.environment | variables, self.folder, subprocess.PIPE)
            if node.stdout.readline().strip() == "joined":
                return node
        raise AssertionError(f"the node {name} did not join")

    @cached_property
    def _private_fork_server(self):
        prefix = with_own_disk(self.private, "1m", []) if can_mount() else []
        return self._stack.enter_context(fork_server(prefix))

    def submit(self, *command, cwd, upload=True):
        words = [RAY, "job", "submit", f"--address=http://127.0.0.1:{self.dashboard}"]
        if upload:
            words += ["--working-dir", "."]
        words += ["--", *command]
        return started(words, cwd=cwd, env=self.environment, stderr=subprocess.STDOUT)

    def _start(self, command, environment, cwd, stdout=subprocess.DEVNULL):
        process = self._stack.enter_context(
            started(command, cwd=cwd, env=environment, stdout=stdout)
        )
        self._stack.callback(end, process)
        return process


@contextmanager
def cluster(*flags, variables=None, dashboard=False, before=lambda nodes: None):
    """Only `submit` needs the dashboard, which is most of what a head costs."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        nodes = Nodes(stack, Path(folder), variables or {})
        before(nodes)
        nodes.start_head(flags, dashboard)
        yield nodes
