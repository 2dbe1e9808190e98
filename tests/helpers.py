"""What several test files need."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from rlplatform.core.stopping import Stop
from rlplatform.experiment.request import resolve
from rlplatform.record import recording, sources
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.forking import Forked

ROOT = Path(__file__).parent.parent
PATIENCE = 900  # seconds. It only ends a hang: a slow, busy machine takes minutes to start ranks.
COMMAND = [sys.executable, "-m", "rlplatform"]
# A whole TD-MPC run in a second or two, with terminations and a replay buffer that wraps.
TINY = str(ROOT / "tests/tiny.yaml")
# The same with fewer operations, for tests of the schedule that make many runs.
LIGHT = yaml.safe_load(Path(TINY).read_text())
LIGHT["model"]["layer_norm"] = False
SINE = {
    "experiment": "examples.regression:Regression",
    "name": "sine",
    "runtime": "local",
    "tracking": {"uri": "off"},
    "width": 8,
    "steps": 40,
    "log_every": 5,
    "eval_every": 10,
    "checkpoint_every": 10,
}


def tdmpc_config(**overrides):
    return resolve({"experiment": "tdmpc", "env.id": "Pendulum-v1"}, overrides).config


def record(out, episodes=6, config=TINY, **overrides):
    """A dataset of random actions, by default in the environment of `TINY`."""
    actor = sources.untrained_source("random", config, overrides)
    return recording.record(actor, Path(out).absolute(), episodes, 0, None, Stop())["dataset"]


def rows(run, timings=False):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [
        {k: v for k, v in row.items() if timings or not k.startswith(("time/", "seconds"))}
        for row in map(json.loads, lines)
    ]


def summary(run):
    return json.loads(Path(run, "run.json").read_text())


def checkpoints(run):
    """Newest first."""
    return [Path(run, "checkpoints", name) for name in checkpoint_manager.names(Store.open(run))]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(one, other, states=("policy", "agent")):
    """The last checkpoints are equal bit for bit, and so is every metric but the timings."""
    ours, theirs = (checkpoint_manager.last(Store.open(run)) for run in (one, other))
    for name in states:
        assert_identical(ours.read(name), theirs.read(name))
    assert rows(one) == rows(other)


def assert_identical(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_identical(one[key], other[key])
    elif isinstance(one, torch.Tensor):
        assert torch.equal(one, other)
    else:
        assert one == other


def cli(*arguments, **options):
    """The command, in a process of its own. The `call` fixture runs it in this process."""
    with started([*COMMAND, *arguments], stderr=subprocess.PIPE, **options) as process:
        output = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


@contextmanager
def started(command, **options):
    """A process in a group of its own, which is killed on the way out.

    `COMMAND` is forked from a process that has imported torch already. Where a fresh interpreter
    matters, use `subprocess` directly.
    """
    command, options = list(map(str, command)), {"stdout": subprocess.PIPE, "text": True} | options
    if command[: len(COMMAND)] == COMMAND:
        process = Forked(command[1:], **options)
    else:
        process = subprocess.Popen(command, start_new_session=True, **options)
    with process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, seconds=PATIENCE):
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        assert waited < seconds, "waited in vain"
        time.sleep(min(0.01 + waited / 20, 0.1))


def has_checkpoint(run, step):
    return any(
        checkpoint.step >= step for checkpoint in checkpoint_manager.readable(Store.open(run))
    )


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextmanager
def chromium_page():
    """A page of a real browser that reaches only this machine, and the errors that it has shown."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    quiet += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        page, problems = (
            playwright.chromium.launch(executable_path=browser, args=quiet).new_page(),
            [],
        )
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        yield page, problems


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
