"""Several learners: their arithmetic on plain gloo, and their failures on a real Ray Train."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rlplatform
from examples.td3 import TD3
from rlplatform import InputError
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import (
    COMMAND,
    PATIENCE,
    ROOT,
    TINY,
    alive,
    assert_same_run,
    checkpoints,
    has_checkpoint,
    record,
    rows,
    started,
    summary,
    wait_until,
)
from tests.rl import task_samples
from tests.rl.test_own_agent import SMALL
from tests.runtime.gloo import on_gloo

integration = pytest.mark.integration
TWO = {"runtime": "ray", "learners": 2}
SHORT = {"steps": 80, "utd": 0.5, "planner.enabled": False, "replay.alpha": 0.6}
NOISY = SHORT | {"experiment": "tests.runtime.led:NoisyTDMPC", "checkpoint_every": 20}
REANALYSIS = {"reanalysis": {"every": 2, "windows": 6}, "steps": 60}  # on both learners
DEMANDING = {"experiment": "tests.runtime.led:DemandingTDMPC", "variant": "tdmpc2"}
CLONER = SMALL | {"experiment": "tests.runtime.led:Cloner", "replay.alpha": 0.6, "horizon": 2}
PIXELS = {"env": {"id": "tests.envs.samples:Numbered", "kwargs": None, "max_episode_steps": 10}}


def last(run, name):
    return checkpoint_manager.last(Store.open(run)).read(name)


def assert_same_within_rounding(one, other):
    for name in ("policy", "agent", "replay"):
        assert_close(*({**last(run, name), "shards": 0} for run in (one, other)))
    assert len(rows(one)) == len(rows(other)) and any("train/loss" in row for row in rows(one))
    for ours, theirs in zip(rows(one), rows(other), strict=True):
        assert ours.pop("phase") == theirs.pop("phase")
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)


def assert_close(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_close(one[key], other[key])
    elif isinstance(one, torch.Tensor | np.ndarray):
        torch.testing.assert_close(one, other, rtol=1e-3, atol=2e-4)
    else:
        assert one == other or one == pytest.approx(other, rel=1e-4)


@integration
@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "original", "absorbing": True},
        {"variant": "bmpc", "model.termination": "auto", "loss.policy_value": 1, **REANALYSIS},
        {"variant": "fowm", "offline_steps": 20, "batch_size": 9, "learners": 3},
        DEMANDING | {"offline_steps": 20},
        {"variant": "fowm", "model.image_size": 42, "steps": 40, "utd": 0.2, **PIXELS},
        NOISY | {"policy_std": 0},
        {"clone_first": True, "offline_steps": 20},
    ],
    ids=[
        "original",
        "bmpc",
        "fowm-on-three",
        "tdmpc2-subclass",
        "pixels",
        "rescaled-rewards",
        "cloning",
    ],
)
def test_several_learners_match_one(settings, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    settings = SHORT | settings
    if "offline_steps" in settings:
        settings["dataset.path"] = record("set")
    one = rlplatform.run(TINY, **settings | {"name": "one", "learners": 1})
    with on_gloo():
        several = rlplatform.run(TINY, **TWO | settings)
    assert_same_within_rounding(one, several)
    if settings.get("variant") == "tdmpc2":
        assert (
            last(several, "agent")["q_scale"] > 1.5 and rows(several)[-1]["total/skipped_updates"]
        )
    assert len(checkpoints(several)) == len(checkpoints(one))


@integration
def test_many_tasks_collected_by_steps_match_too():
    one = task_samples.train("one")
    with on_gloo():
        assert_same_within_rounding(one, task_samples.train("two", **TWO))


@integration
def test_an_agent_of_your_own_needs_one_call_and_is_told_if_it_forgets_it():
    config = ROOT / "examples/td3.yaml"
    one = rlplatform.run(config, **CLONER | {"name": "one"})
    with on_gloo():
        assert_same_within_rounding(one, rlplatform.run(config, **CLONER | TWO))
        with pytest.raises(InputError, match="no longer have the same weights, first at Cloning"):
            rlplatform.run(config, **CLONER | TWO | {"name": "forgetful"})


@integration
def test_a_stop_a_broken_environment_and_lost_ranks_all_end_bit_identical():
    settings = NOISY | TWO | {"env.id": "tests.envs.samples:Mishaps", "offline_steps": 30}
    settings |= {"dataset.path": record("set")}
    with on_gloo():
        whole = rlplatform.run(TINY, **settings, name="whole")
        for fault, update in (("die-1", "25"), ("die-0", "33")):
            Path(fault).write_text(update)
        Path("stop-at-50").touch()
        assert rlplatform.run(TINY, **settings).status == "stopped"
        Path("fail-at-75").touch()
        with pytest.raises(Exception, match="the motor is on fire"):
            rlplatform.run(TINY, **settings | {"checkpoint_every": 1000})
        result = rlplatform.run(TINY, **settings)
    assert Path(result, "log.txt").read_text().count("started again") == 2
    assert result.resumed_from >= 75
    assert_same_run(result, whole)


@integration
def test_a_run_goes_on_with_another_number_of_learners_and_is_evaluated_by_one():
    source = rlplatform.run(TINY, **SHORT | {"name": "source", "steps": 40})
    settings = SHORT | {"init_from": source}
    one = rlplatform.run(TINY, **settings, name="one")
    with on_gloo():
        two = rlplatform.run(TINY, **settings | TWO | {"steps": 40})
    assert evaluate(two, {"runtime": "local"}).metrics.keys() == two.metrics.keys()
    mixed = rlplatform.run(TINY, **settings, learners=1)
    assert mixed.resumed_from == two.step
    assert_close(last(mixed, "policy"), last(one, "policy"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([TINY], "runtime=local is one process, and 2 ranks were asked for. Set learners=1"),
        ([TINY, "runtime=ray", "batch_size=7"], "multiple of 2, such as batch_size=8"),
        ([TINY, "runtime=ray", "env.exclusive=true"], "env.exclusive or env.realtime has one"),
        ([TINY, "runtime=ray", "threads=5"], "2 learners need 10 CPUs"),
        ([ROOT / "examples/td3.yaml"], "set data_parallel = True in TD3"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(call, monkeypatch, words, message):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr(TD3, "data_parallel", False)
    status, _, said = call("run", *words, "learners=2", "device=cpu")
    assert status == 2 and message in said
    assert not Path("runs").exists()


def actors(*names):
    """The processes of the tests' shared Ray whose titles hold one of the names."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(f"ray::{name}" in " ".join(process.cmdline()) for name in names):
                found.append(process)
    return alive(found)


@integration
def test_on_ray_train_a_lost_rank_leaves_nothing_behind_and_a_signal_stops_a_round(ray):
    settings = NOISY | TWO | {"env.id": "tests.envs.samples:Mishaps", "offline_steps": 30}
    settings |= {"dataset.path": record("set"), "steps": 400}
    with on_gloo():
        whole = rlplatform.run(TINY, **settings, name="whole")

    Path("die-1").write_text("45")
    earlier, log = ray.util.placement_group_table(), Path("runs/tiny/log.txt")
    words = [f"{key}={value}" for key, value in settings.items()]
    with started([*COMMAND, "run", TINY, *words, "--json"]) as driver:
        wait_until(lambda: has_checkpoint("runs/tiny", 0))
        first = actors("Collector", "MixedReplay")
        wait_until(lambda: "started again" in log.read_text())
        Path("mishap-sleep").write_text("once")  # The next episode never ends.
        wait_until(lambda: not Path("mishap-sleep").exists())
        assert len(first) == 2 and not alive(first)
        driver.send_signal(signal.SIGTERM)
        stopped = json.loads(driver.communicate(timeout=PATIENCE)[0])
    assert (driver.returncode, stopped["status"]) == (143, "stopped")
    wait_until(lambda: not actors("Collector", "MixedReplay", "RayTrainWorker"))
    groups = ray.util.placement_group_table()
    assert {groups[key]["state"] for key in groups.keys() - earlier.keys()} == {"REMOVED"}

    with on_gloo():
        assert_same_run(rlplatform.run(TINY, **settings), whole)


@integration
def test_a_sweeps_trial_has_two_learners_beside_its_collector(ray):
    settings = SHORT | {"steps": 40}
    sweep = {"name": "led", "base": TINY, "space": {"lr": [1e-3]}}
    (trial,) = rlplatform.tune(sweep, **settings | TWO).trials
    assert (trial["status"], summary(trial["run"])["step"]) == ("finished", 40)
    assert_close(
        last(trial["run"], "policy"), last(rlplatform.run(TINY, **settings, lr=1e-3), "policy")
    )
