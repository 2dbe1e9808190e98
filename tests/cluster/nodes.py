"""A Ray cluster of several nodes on this machine, which binds and contacts loopback only.

Where the system allows it, a worker node sees an empty disk in place of the folder `private`,
which holds the head's files. Run as a module, it is one such node.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import PATIENCE, alive, free_port, started, wait_until
from tests.servers import answers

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
        self.environment = os.environ | variables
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

    def start_head(self, *flags):
        assert any(self._try_head(flags) for _ in range(TRIES))

    def _try_head(self, flags):
        command = [RAY, "start", "--head", "--block", f"--port={self.port}", *flags]
        command += [f"--dashboard-port={self.dashboard}", "--object-store-memory=200000000"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        command += [f"--ray-client-server-port={free_port()}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        head = self._head = self._start(command, self.environment, self.folder)
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}

        def ready():
            healthy = answers(f"http://127.0.0.1:{self.dashboard}/api/gcs_healthz", token)
            return healthy and (self.folder / "ray/ray_current_cluster").exists()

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
        scratch = self.private / name
        command = [sys.executable, "-m", __name__, self.port, scratch, json.dumps(resources)]
        command = with_own_disk(self.private, "2g", command) if can_mount() else command
        variables = {"NODE": name, "RLPLATFORM_CACHE": str(scratch / "cache")}
        for _ in range(TRIES):
            node = self._start(command, self.environment | variables, self.folder, subprocess.PIPE)
            if node.stdout.readline().strip() == "joined":
                return node
        raise AssertionError(f"the node {name} did not join")

    def submit(self, *command, cwd, upload=True):
        words = [RAY, "job", "submit", f"--address=http://127.0.0.1:{self.dashboard}"]
        words += [*["--working-dir", "."] * upload, "--", *command]
        return started(words, cwd=cwd, env=self.environment, stderr=subprocess.STDOUT)

    def _start(self, command, environment, cwd, stdout=subprocess.DEVNULL):
        process = self._stack.enter_context(
            started(command, cwd=cwd, env=environment, stdout=stdout)
        )
        self._stack.callback(end, process)
        return process


@contextmanager
def cluster(*flags, variables=None, before=lambda nodes: None):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        nodes = Nodes(stack, Path(folder), variables or {})
        before(nodes)
        nodes.start_head(*flags)
        yield nodes


def _be_a_node(port, scratch, resources):
    """`ray start --address` refuses to stay on loopback, so this does what it would."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    Path(scratch).mkdir(exist_ok=True)
    resources = json.loads(resources)
    settings = RayParams(
        gcs_address=f"127.0.0.1:{port}",
        temp_dir=scratch,
        num_cpus=resources.pop("CPU"),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        object_store_memory=200_000_000,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    print("joined" if node.node_id else "", flush=True)
    signal.pause()


if __name__ == "__main__":
    _be_a_node(*sys.argv[1:])
