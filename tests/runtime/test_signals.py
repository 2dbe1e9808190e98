"""SIGTERM to each process of a run, as Slurm sends it, and a second signal to one that is stuck."""

import json
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import rlplatform
from tests.forking import forked_workers
from tests.helpers import (
    COMMAND,
    LIGHT,
    PATIENCE,
    SINE,
    alive,
    assert_same_run,
    rows,
    started,
    summary,
    wait_until,
)
from tests.runtime.troubled import EVALUATION, TROUBLED, cause, episode
from tests.sweeps.plain_loop import without_tune

pytestmark = pytest.mark.integration
AGENT = LIGHT | TROUBLED | {"env": {}}
PPO = TROUBLED | {"preset": "ppo", "name": "tiny", "tracking.uri": "off", "hidden": [8]}
PPO |= {"rollout": 40, "batch_size": 40, "epochs": 1, "workers": 2, "log_every": 1}
PPO |= {"steps": 10**6, "eval_every": 10**6, "checkpoint_every": 10**6}


@contextmanager
def in_trouble(config, *words, ready=Path("in-trouble").exists, **options):
    """The command and all its descendants, once it is `ready`. None of them may outlive it."""
    Path("a.yaml").write_text(json.dumps(config))
    with started([*COMMAND, *(words or ("run", "a.yaml")), "--json"], **options) as process:
        wait_until(lambda: ready() or process.poll() is not None)
        driver = psutil.Process(process.pid)
        family = [*driver.children(recursive=True), driver]
        yield process, family
    assert not alive(family)


def terminate_all(process, family):
    """Returns the command's answer. The driver hears last, which is the worst order."""
    for each in family:
        time.sleep(1 if each.pid == process.pid else 0)
        with suppress(psutil.NoSuchProcess):
            each.terminate()
    return answer(process, signal.SIGTERM)


def answer(process, number):
    found = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert (process.returncode, found["status"]) == (128 + number, "stopped")
    return found


def signal_twice(process, number):
    process.send_signal(number)
    time.sleep(3)
    process.send_signal(number)


def warnings(run):
    """All but the one about the time limit, which is so high that an episode can be endless."""
    lines = Path(run, "log.txt").read_text().splitlines()
    return [line for line in lines if "WARNING" in line and "Each evaluation" not in line]


def names(family):
    return " ".join(" ".join(each.cmdline()) for each in alive(family))


def test_after_sigterm_to_every_process_an_agent_continues_exactly_from_that_step():
    config = AGENT | {"workers": 2, "steps": 160, "eval_every": 1000}
    cause("endless", episode(7))
    with in_trouble(config | {"runtime": "ray", "tracking": {"uri": None}}) as (process, family):
        for name in ("gcs_server", "raylet", "ray::Replay", "ray::Collector", "tracking.process"):
            assert name in names(family)
        assert terminate_all(process, family)["step"] == 60
    assert summary("runs/tiny")["mlflow_id"]
    assert not warnings("runs/tiny")
    assert Path("closed").exists()
    assert Path("children").read_text() == f"{-signal.SIGTERM} {-signal.SIGTERM}"

    Path("trouble").unlink()
    result = rlplatform.run(config)
    assert result.resumed_from == 60
    assert_same_run(result, rlplatform.run(config, name="whole"))


def test_so_do_ranks():
    config = SINE | {"experiment": "tests.runtime.troubled:SineOnRanks", "log_every": 1}
    config |= {"steps": 10**6, "eval_every": 10**6, "checkpoint_every": 10**6}
    cause("slow", 15)
    with in_trouble(config | {"runtime": "ray", "workers": 2}) as (process, family):
        assert "RayTrainWorker" in names(family)
        step = terminate_all(process, family)["step"]
    assert step == rows("runs/sine")[-1]["step"] > 15
    assert not warnings("runs/sine")

    Path("trouble").unlink()
    result = rlplatform.run(config, steps=step + 5)
    assert result.resumed_from == step
    whole = rlplatform.run(config, steps=step + 5, name="whole")
    assert_same_run(result, whole, ("model", "optimizer"))


def test_so_does_a_sweep():
    base = AGENT | {"runtime": "ray"}
    sweep = {"name": "a", "base": base, "space": {"lr": [1e-3]}}
    cause("endless", episode(4))
    with in_trouble(sweep, "tune", "a.yaml") as (process, family):
        (trial,) = terminate_all(process, family)["trials"]
    assert (trial["status"], trial["step"]) == ("pending", 40)

    Path("trouble").unlink()
    with without_tune():
        assert rlplatform.tune(sweep, runtime="local").status == "finished"
    assert_same_run(trial["run"], rlplatform.run(AGENT, lr=1e-3))


def test_rllib_saves_the_iteration_in_which_every_process_is_signalled():
    def has_trained():
        return Path("runs/tiny/metrics.jsonl").exists() and len(rows("runs/tiny")) > 1

    with in_trouble(PPO, ready=has_trained) as (process, family):
        assert "EnvRunner" in names(family)
        assert terminate_all(process, family)["step"] >= rows("runs/tiny")[-1]["step"] > 0
    assert not warnings("runs/tiny")


def test_one_signal_leaves_an_endless_episode_or_evaluation_and_saves():
    for seed, step in [(episode(4), 40), (EVALUATION, 60)]:
        cause("endless", seed)
        with in_trouble(AGENT) as (process, _):
            process.terminate()
            assert answer(process, signal.SIGTERM)["step"] == step
        Path("in-trouble").unlink()
    Path("trouble").unlink()
    assert_same_run(rlplatform.run(AGENT), rlplatform.run(AGENT, name="whole"))


@pytest.mark.parametrize(
    ("runtime", "number", "step"), [("local", signal.SIGTERM, 0), ("ray", signal.SIGINT, 40)]
)
def test_a_second_signal_ends_a_step_that_never_returns(runtime, number, step):
    cause("stuck", episode(4))
    config = AGENT | {"runtime": runtime, "env.timeout": 1e6}
    with in_trouble(config, env=os.environ | forked_workers()) as (process, _):
        signal_twice(process, number)
        assert answer(process, number)["step"] == step


def test_it_also_ends_rllibs_runners(ray):
    def gets_stuck():
        if Path("runs/tiny/metrics.jsonl").exists() and len(rows("runs/tiny")) > 1:
            Path("trouble").exists() or cause("stuck", "any")
        return Path("in-trouble").exists()

    with in_trouble(PPO | {"env.timeout": 1e6}, ready=gets_stuck) as (process, _):
        signal_twice(process, signal.SIGTERM)
        answer(process, signal.SIGTERM)


def test_it_also_ends_a_sweep():
    sweep = {"name": "a", "base": AGENT | {"env.timeout": 1e6}, "space": {"lr": [1e-3]}}
    cause("stuck", "any")
    with in_trouble(sweep, "tune", "a.yaml", env=os.environ | forked_workers()) as (process, _):
        signal_twice(process, signal.SIGTERM)
        assert answer(process, signal.SIGTERM)["trials"][0]["status"] == "pending"


def test_one_signal_ends_the_eval_command_and_closes_its_environment():
    result = rlplatform.run(AGENT, steps=0)
    cause("stuck", "any")
    with in_trouble({}, "eval", result.run) as (process, _):
        process.terminate()
        assert process.wait(PATIENCE) == 143
    assert Path("closed").exists()


NEVER_UP = """
import pathlib, sys, time
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv[:3]):
    pathlib.Path(__file__).with_name("in-trouble").touch()
    time.sleep(1000)
"""


@pytest.mark.parametrize("command", ["run", "tune"])
def test_one_signal_ends_a_ray_that_is_starting(tmp_path, monkeypatch, command):
    Path("sitecustomize.py").write_text(NEVER_UP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    config = SINE | {"runtime": "ray"}
    config = config if command == "run" else {"base": config, "space": {"lr": [0.1]}}
    with in_trouble(config, command, "a.yaml") as (process, family):
        (head,) = (each for each in family if "rlplatform.runtime.head_process" in each.cmdline())
        folder = head.cmdline()[-2]
        process.terminate()
        answer(process, signal.SIGTERM)
    assert not Path(folder).exists()


def test_a_task_that_never_ends_outlives_its_collector_and_continues_exactly_after_sigterm():
    env = {"id": "tests.rl.test_collection_by_steps:Endless", "action_repeat": 2}
    config = LIGHT | {"env": env, "round_length": 5, "eval_episodes": 0, "log_every": 10}
    config |= {"eval_every": 10**6, "checkpoint_every": 10**6, "utd": 0.2}
    metrics = Path("runs/tiny/metrics.jsonl")

    def logged():
        return metrics.read_text().count("\n") if metrics.exists() else 0

    on_ray = config | {"runtime": "ray", "steps": 10**6}
    with in_trouble(on_ray, ready=lambda: logged() > 4) as (process, family):
        next(each for each in family if "ray::Collector" in names([each])).kill()
        enough = logged() + 4
        wait_until(lambda: logged() > enough)
        step = terminate_all(process, family)["step"]
    result = rlplatform.run(config, steps=step + 30)
    assert result.resumed_from == step
    assert_same_run(result, rlplatform.run(config, steps=step + 30, name="whole"))
    log = Path("runs/tiny/log.txt").read_text()
    assert "A collector died" in log and "could not be restored" not in log
