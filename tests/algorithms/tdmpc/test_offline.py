"""Whole runs that start from a dataset."""

import itertools
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.tdmpc.agent import TDMPCAgent
from rlplatform.config import presets
from rlplatform.launch.evaluation import evaluate
from rlplatform.rl.agent import Batch
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from rlplatform.tdmpc import TDMPC, FOWMAgent
from tests.data import files
from tests.helpers import LIGHT, assert_same_run, record, rows, summary, tdmpc_config

QUIET = {"runtime": "local", "tracking.uri": "off", "eval_video": False, "device": "cpu"}
NO_ENV = {"env.id": None, "env.kwargs": {}}


def train(**overrides):
    usual = {"dataset.path": "set", "offline_steps": 45, "steps": 80, "warmup_steps": 0}
    usual |= {"eval_episodes": 1}
    return rlplatform.run(LIGHT, **usual | overrides)


@pytest.mark.learning
def test_a_task_is_learned_from_random_actions_alone():
    record("set", 150, "tdmpc", env={"id": "examples.reach:Reach-v0", "max_episode_steps": 20})
    settings = {"dataset.path": "set", "env.id": "examples.reach:Reach-v0", "eval_every": 10_000}
    result = rlplatform.run("fowm", offline_steps=1200, steps=0, **settings, **QUIET)
    untrained, trained = (row["eval/return"] for row in rows(result) if "eval/return" in row)
    assert untrained < -50
    assert trained > -15


def test_rows_mark_the_phase_and_batches_follow_the_demo_share():
    record("set")
    env = {"env.kwargs.radius": 0, "replay.demo_share": "linear(1, 0, 45, 125)"}
    result = train(log_every=20, **env)
    logged = [(r["step"], r["phase"], r.get("train/demo_batch_size")) for r in rows(result)]
    offline = [(0, "offline", None), (20, "offline", 8), (40, "offline", 8), (45, "offline", 8)]
    online = [(65, "online", 6), (85, "online", 4), (105, "online", 2), (125, "online", 0)]
    assert logged == offline + online
    assert [row["step"] for row in rows(result) if "eval/return" in row] == [0, 45, 105, 125]
    assert (result.step, summary(result)["steps"]) == (125, 125)
    assert rows(result)[-1]["total/updates"] == 45 + 24


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        {"loss.expectile": "linear(0.5, 0.9, 100)", "dataset.holdout": 0.3, "reward_shift": 1},
        {"replay.balanced": False, "variant": "original", "reward_scale": "return_range"},
        {"env.camera": 16, "model.frames": 2, "dataset.crop.pixels": [2, 0, 12, 16]},
    ],
)
def test_stopped_anywhere_in_either_phase_equals_uninterrupted(settings, monkeypatch):
    record("set", **{"env.camera": settings.get("env.camera")})
    settings = settings | {"utd": 1.5, "log_every": 15, "steps": 40, "eval_episodes": 1}
    whole = train(name="whole", **settings)
    update, calls = TDMPCAgent.update, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) in (3, 17, 33, 50, 80):
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(TDMPCAgent, "update", interrupted)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            train(checkpoint_every=7, **settings)
    assert_same_run(train(**settings), whole)
    assert next(calls) - 1 == rows(whole)[-1]["total/updates"]


@pytest.mark.integration
def test_an_offline_run_extended_and_then_fine_tuned_equals_one_planned_so():
    record("set")
    whole = train(name="whole", eval_every=25)
    assert train(offline_steps=25, steps=0, eval_every=25).step == 25
    assert train(steps=0, eval_every=25).step == 45
    assert_same_run(train(eval_every=25), whole)
    with pytest.raises(InputError, match="made 45 offline updates, and has gone online"):
        train(offline_steps=100)


def test_a_run_knows_its_dataset_by_fingerprint_and_holds_no_copy():
    record("set")
    result = train(steps=0)
    assert len(summary(result)["data_fingerprint"]) == 32
    assert not Path(result, "replay").exists()
    shutil.move("set", "moved")
    assert evaluate(result, {}).metrics["eval/return"] < 0  # It needs no dataset.
    record("set", seed=1)
    with pytest.raises(InputError, match=f"trained on {summary(result)['data_fingerprint']}"):
        train()
    assert summary(result)["status"] == "finished"
    assert train(**{"dataset.path": "moved"}).resumed_from == 45


def test_normalisation_comes_from_the_data_and_is_stored_with_crops_and_sizes():
    files.lerobot("set", lengths=[5])
    framing = {"dataset.crop.top": [0, 16, 48, 32], "dataset.resize.top": 12}
    policy = rlplatform.load(train(offline_steps=2, **NO_ENV, **framing))
    assert policy.model.state_mean.tolist() == [2, -2]
    assert policy.model.state_std.tolist() == pytest.approx([2**0.5] * 2)
    observation = {files.CAMERA: files.picture(1), "observation.state": np.zeros(2)}
    seen = policy.prepare(policy.batch_of_one(observation))["image0"]
    assert (seen.shape, seen.max()) == ((1, 3, 12, 12), 30)  # The one white block is cropped away.
    assert policy.act(observation)[1] == 0.5  # the only value that the data has


def test_with_no_environment_it_reports_held_out_losses_and_keeps_the_last_weights():
    record("set", 20, env={"kwargs": {"radius": 0}})
    result = train(offline_steps=150, eval_every=50, **NO_ENV)
    scored = [row for row in rows(result) if "eval/loss" in row]
    assert [row["step"] for row in scored] == [0, 50, 100, 150]
    assert scored[-1]["eval/reward_loss"] < scored[0]["eval/reward_loss"] / 2
    assert (result.step, summary(result)["best_step"]) == (150, 150)
    assert evaluate(result, {}).metrics.keys() == result.metrics.keys() > {"eval/action_error"}


def test_a_model_pretrained_with_no_environment_is_fine_tuned_in_one():
    record("set", **{"env.camera": 16})
    source = train(name="source", **NO_ENV, **{"dataset.crop.pixels": [0, 0, 12, 12]})
    result = train(init_from=source, offline_steps=0, steps=20, utd=0, **{"env.camera": 16})
    before, after = rlplatform.load(source), rlplatform.load(result, "last")
    assert [each.name for each in after.spaces.inputs] == ["goal", "pixels", "position", "velocity"]
    assert after.spaces.inputs[1].crop == (0, 0, 12, 12)
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict())
    assert (
        "eval/return"
        in evaluate(source, {"env.id": "examples.reach:Reach", "env.camera": 16}).metrics
    )


def test_rewards_are_shifted_alike_in_both_buffers():
    record("set")
    result = train(offline_steps=1, steps=20, reward_shift=1000, reward_scale=1, utd=0)
    last = checkpoint_manager.last(Store.open(result))
    online = last.read_shard(last.read("replay")["shards"][0][2])
    assert online["reward"][0] > 990
    assert rows(result)[1]["train/reward_loss"] > 990**2
    assert rows(result)[-1]["train/return"] < 0


def test_an_observation_that_was_not_recorded_is_not_a_target():
    config = tdmpc_config(model={"hidden": 8}, horizon=2)
    spaces = files.prepared(files.lerobot("set", camera=None)).spaces
    agent = FOWMAgent(config, TDMPC.make_policy(config, spaces))
    ends, yes = torch.tensor([[False], [True]]), torch.ones(2, 1, dtype=bool)
    batch = Batch({}, torch.zeros(2, 1, 2), torch.ones(2, 1), ends, yes, torch.ones(1), ends)

    def loss(final, unseen):
        state = torch.tensor([0.0, 1, final])[:, None, None].repeat(1, 1, 2)
        return agent.held_out_losses(
            batch._replace(observations={"state": state}, unseen=unseen), 0, 0
        )

    assert loss(1, ends) == loss(-5, ends)
    assert loss(1, None) != loss(-5, None)


def test_a_misfit_is_refused_before_anything_is_written(call):
    record("set")
    status, _, error = call("run", "fowm-pendulum", "dataset.path=set")
    assert (status, "does not fit Pendulum-v1" in error, Path("runs").exists()) == (2, True, False)
    assert "dataset.path is not set" in call("run", "fowm-pendulum")[2]


@pytest.mark.integration
@pytest.mark.parametrize("preset", [name for name in presets.names() if "fowm-paper-" in name])
def test_the_papers_presets_train(preset):
    env = {"env.max_episode_steps": 4}
    if "xarm" in preset or "antmaze" in preset:  # Their simulators are not among the extras.
        env |= {"env.id": "examples.reach:Reach-v0", "env.action_repeat": 1}
    record("set", 2, preset, **env, **{"dataset.path": "set"})
    brief = {"batch_size": 2, "eval_episodes": 1, "planner.iterations": 1, "planner.samples": 8}
    settings = {"dataset.path": "set", "offline_steps": 2, "steps": 4}
    result = rlplatform.run(preset, **env, **brief, **settings, **QUIET)
    assert [row["phase"] for row in rows(result) if "train/loss" in row] == ["offline", "online"]
