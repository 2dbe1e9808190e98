"""Processes that die, environments that hang or raise, and a disk that fills."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from gymnasium.envs.classic_control import PendulumEnv

import rlplatform
from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.core import watchdog
from rlplatform.core.errors import Failure
from rlplatform.runs import attempts, checkpoint_manager
from rlplatform.runs.state import decode
from rlplatform.storage.store import Store
from tests.cluster.nodes import can_mount, with_own_disk
from tests.envs.samples import Mishaps
from tests.helpers import TINY, assert_same_run, rows, summary

pytestmark = pytest.mark.integration
ON_RAY = {"runtime": "ray", "env.id": "tests.envs.samples:Mishaps", "env.timeout": 5}


class Impatient(Mishaps):
    def reset(self, **arguments):
        watchdog.GRACE_SECONDS = 2
        return super().reset(**arguments)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """A run to which nothing happened."""
    return rlplatform.run(TINY, storage=tmp_path_factory.mktemp("twin"))


def before_rounds(monkeypatch, action):
    """`action` is called with the experiment as each round begins."""
    advance = TDMPC.advance
    monkeypatch.setattr(TDMPC, "advance", lambda self, to: action(self) or advance(self, to))


def kill_replay(experiment):
    import ray

    pid = ray.get(experiment.replay._handle.__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)


def test_a_collector_that_dies_or_hangs_is_replaced_and_nothing_changes(ray, monkeypatch, capfd):
    twin, mishaps = rlplatform.run(TINY, name="twin", workers=2), ["crash", "sleep", "spin"]

    def cause_one(experiment):
        if mishaps and experiment.step:
            Path(f"mishap-{mishaps.pop()}").write_text("once")

    before_rounds(monkeypatch, cause_one)
    settings = ON_RAY | {"env.id": "tests.runtime.test_faults:Impatient", "workers": 2}
    result = rlplatform.run(TINY, **settings)
    assert capfd.readouterr().err.count("Another collector plays its episodes again") == 3
    assert len(attempts.ids(Store.open(result))) == 1
    assert_same_run(result, twin)


def test_an_episode_that_always_kills_its_collector_ends_the_run_and_is_named(ray, call):
    Path("mishap-crash").touch()
    words = [f"{key}={value}" for key, value in ON_RAY.items()]
    status, _, said = call("run", TINY, *words, "recovery.restarts=1")
    assert status == 1
    assert re.search(r"error: A collector died 2 time\(s\) in the episode that reset\(seed=", said)


def test_a_dead_replay_restarts_the_run_up_to_a_limit_of_deaths_in_a_row(ray, twin, monkeypatch):
    struck = set()

    def strike(experiment):  # Once after each of two checkpoints, and then again and again.
        stage = experiment.step // 60
        if stage and (stage not in struck or stage == 2):
            struck.add(stage)
            kill_replay(experiment)

    with monkeypatch.context() as patch:
        before_rounds(patch, strike)
        with pytest.raises(Failure, match=r"did again after 1 restart.*Repeat the command"):
            rlplatform.run(TINY, runtime="ray", recovery={"restarts": 1})
    assert Path("runs/tiny/log.txt").read_text().count("started again from step") == 2
    assert summary("runs/tiny")["status"] == "failed"
    assert_same_run(rlplatform.run(TINY), twin)


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_an_environment_that_raises_is_reported_with_its_episode(ray, runtime, call):
    Path("mishap-error").touch()
    status, _, said = call("run", TINY, f"env.id={ON_RAY['env.id']}", f"runtime={runtime}")
    where = r"raised this in step, at step 3 of the episode that reset\(seed=\d+\) starts"
    assert status == 1 and "the motor is on fire" in said
    assert re.search(where, said) and re.search(where, summary("runs/tiny")["error"])


def test_an_environment_that_hangs_times_out_with_no_ray_too(call):
    Path("mishap-sleep").touch()
    status, _, said = call("run", TINY, f"env.id={ON_RAY['env.id']}", "env.timeout=2")
    assert status == 1 and "Traceback" not in said
    assert re.search(r"did not return from step in 2 s, at step 3 .*samples.py:\d+", said)


class Unplugged(PendulumEnv):
    """A driver that tries for ever to reach its robot."""

    lost = False

    def step(self, action):
        self.lost = True
        self.close()

    def close(self):
        while self.lost:
            with suppress(Exception):
                time.sleep(0.01)


def test_an_environment_that_retries_for_ever_and_will_not_close_times_out(call):
    words = "env.id=tests.runtime.test_faults:Unplugged", "env.timeout=1.5", "eval_episodes=1"
    status, _, said = call("run", "tdmpc", "name=a", "runtime=local", "tracking.uri=off", *words)
    assert status == 1 and "did not return from close" in said
    assert "did not return from step" in summary("runs/a")["error"]


def test_time_spent_suspended_does_not_count_as_a_hang():
    code = (
        "import os, signal, time\n"
        "from rlplatform.core.watchdog import time_limited\n"
        "time_limited(lambda: (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(0.01)), 1, str)"
    )
    process = psutil.Popen([sys.executable, "-c", code])
    os.waitpid(process.pid, os.WUNTRACED)
    with pytest.raises(psutil.TimeoutExpired):
        process.wait(1.5)
    process.resume()
    assert process.wait() == 0


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_goes_on_elsewhere(twin):
    if not can_mount():
        pytest.skip("a small disk cannot be mounted")
    Path("disk").mkdir()
    script = (
        '"$0" -m rlplatform run "$1" storage=disk keep_checkpoints=99; echo $?; cp -r disk runs'
    )
    command = with_own_disk("disk", "400k", ["sh", "-c", script, sys.executable, TINY])
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "1" and "Traceback" not in done.stderr
    assert "No space left on device" in done.stderr and "Free some space" in done.stderr
    run = Store.open("runs/tiny")
    assert checkpoint_manager.last(run).name == checkpoint_manager.names(run)[0]
    assert summary(run.root)["status"] == "failed"
    result = rlplatform.run(TINY)
    assert 0 < result.resumed_from < 200
    assert_same_run(result, twin)


def test_no_checkpoint_writes_a_transition_again(monkeypatch):
    written, write = [], Store.write

    def counting(store, name, data):
        if name.startswith("replay/"):
            written.append(len(decode(data)["reward"]))
        write(store, name, data)

    monkeypatch.setattr(Store, "write", counting)
    rlplatform.run(TINY, steps=100)
    last = rows(rlplatform.run(TINY, steps=400))[-1]
    assert len(written) > 8 and sum(written) == last["step"] + last["total/episodes"]
