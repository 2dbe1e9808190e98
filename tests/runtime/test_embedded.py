import ipaddress
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import rlplatform
from rlplatform.core import machine
from rlplatform.experiment.interface import Resources
from rlplatform.runtime.session import connected
from tests.forking import forked_workers
from tests.helpers import PATIENCE, ROOT, TINY, assert_same_run

pytestmark = pytest.mark.integration


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_run_uses_only_loopback_and_leaves_nothing_behind(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-s", "0", "-o", "trace"]
    script = [sys.executable, ROOT / "experiments/tdmpc.py", "steps=200", "eval_episodes=1"]
    # strace ends when the last descendant does, so one left behind would time this out.
    subprocess.run([*trace, *script], check=True, timeout=PATIENCE)

    pattern = r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"'
    found = {old or new for old, new in re.findall(pattern, Path("trace").read_text())}
    addresses = {ipaddress.ip_address(each.removeprefix("::ffff:")) for each in found}
    assert addresses and all(address.is_loopback for address in addresses), addresses
    assert not (home / ".ray").exists()
    assert Path("runs/mlflow.db").exists()


SLOW_AT_FIRST = """
import os, sys, time
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv[:3]):
    if not os.path.exists(held := os.path.join(os.path.dirname(__file__), "held")):
        os.mkdir(held)
        time.sleep(600)
"""


def test_a_ray_that_is_too_slow_to_start_is_started_again_within_its_slurm_allocation(
    tmp_path, monkeypatch, capfd
):
    import ray

    Path("sitecustomize.py").write_text(SLOW_AT_FIRST)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1500")
    assert (machine.cores(), machine.memory()) == (1, 1500 * 2**20)
    with connected(Resources(), 1, "cpu"):
        have = ray.cluster_resources()
        assert have["CPU"] == 1 and have["object_store_memory"] <= 1500 * 2**20 / 8
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert "Ray was too slow to start. Trying again." in capfd.readouterr().err


NOTEBOOK = f"""
import os, psutil, ray, gymnasium as gym, rlplatform
from examples.reach import Reach

class Mine(Reach):
    def reset(self, **arguments):
        assert os.environ["HOME"] == HOME
        return super().reset(**arguments)

HOME = os.environ["HOME"]
gym.register("Mine-v0", entry_point="__main__:Mine")
settings = dict(runtime="ray", workers=2, env=dict(id="Mine-v0"))
rlplatform.run({TINY!r}, steps=100, **settings)
result = rlplatform.run({TINY!r}, **settings)
assert not ray.is_initialized() and not psutil.Process().children()
assert not [name for name in os.environ if name.startswith("RAY_AUTH")]
print("action", rlplatform.load(result).act(Mine().reset()[0]).shape)
"""


def test_a_notebook_runs_twice_with_an_environment_defined_in_a_cell(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    for name, value in forked_workers().items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    NotebookClient(notebook, timeout=PATIENCE, kernel_name="python3").execute()
    assert "action (2,)" in "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert_same_run("runs/tiny", rlplatform.run(TINY, name="local", workers=2))
