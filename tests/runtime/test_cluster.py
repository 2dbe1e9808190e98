"""Against a head that `ray start` started in a project's folder."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT, TINY, alive, cli, free_port, started, summary, wait_until

RAY = Path(sys.executable).with_name("ray")


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shutil.copytree(ROOT / "experiments", f"{folder}/experiments")
        # These keep `ray start` from contacting cloud metadata addresses and its usage server.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": folder,
            "PATH": f"{RAY.parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_TMPDIR": folder,
        }
        port, dashboard = free_port(), free_port()
        command = [RAY, "start", "--head", "--block", "--num-cpus=2", f"--port={port}"]
        command += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
        command += [f"--ray-client-server-port={free_port()}", "--object-store-memory=200000000"]
        with started(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:

            def ready():
                assert process.poll() is None
                with suppress(OSError):
                    url = f"http://127.0.0.1:{dashboard}/api/gcs_healthz"
                    token = {"Authorization": f"Bearer {environment['RAY_AUTH_TOKEN']}"}
                    urllib.request.urlopen(urllib.request.Request(url, headers=token), timeout=5)
                    return Path(folder, "ray/ray_current_cluster").exists()

            try:
                wait_until(ready)
                yield Path(folder), port, dashboard, environment
            finally:
                family = psutil.Process(process.pid).children(recursive=True)
                for each in alive(family):
                    with suppress(psutil.NoSuchProcess):
                        each.send_signal(signal.SIGKILL)
                wait_until(lambda: not alive(family))


def test_a_submitted_job_finishes_and_its_run_outlives_it(head):
    folder, _, dashboard, environment = head
    submit = [RAY, "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--"]
    script = ["python", "experiments/tdmpc.py", "name=job", "steps=200", "eval_episodes=1"]
    done = subprocess.run([*submit, *script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Joining the Ray cluster" in done.stdout
    assert summary(folder / "runs/job")["status"] == "finished"


def test_more_workers_than_the_cluster_has_are_refused_at_once(head):
    _, port, _, environment = head
    environment = environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    done = cli("run", TINY, "runtime=ray", "workers=3", env=environment)
    assert done.returncode == 2
    assert "need 3 CPUs, and the Ray cluster has 2" in done.stderr


def test_an_address_where_nothing_listens_is_refused():
    environment = os.environ | {"RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    done = cli("run", TINY, "runtime=ray", env=environment)
    assert (done.returncode, "No Ray cluster answers" in done.stderr) == (2, True)
