"""Whole TD-MPC runs in one process."""

import itertools
import shutil
import signal
import subprocess
import sys

import gymnasium as gym
import pytest
import torch

import rlplatform
from examples.reach import Reach
from rlplatform import InputError
from rlplatform.algorithms.tdmpc.agent import TDMPCAgent
from rlplatform.config import presets
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.envs.samples import Counter
from tests.helpers import LIGHT, assert_same_run, rows

CAMERA = [{"id": "examples.reach:Camera", "kwargs": {"size": 24}}]


@pytest.mark.learning
def test_the_demo_learns_and_its_loaded_policy_swings_the_pendulum_up():
    quick = {"runtime": "local", "tracking": {"uri": "off"}, "eval_video": False}
    policy = rlplatform.load(rlplatform.run("tdmpc-pendulum", steps=2400, **quick))
    torch.manual_seed(0)
    envs = gym.make_vec("Pendulum-v1", num_envs=40)
    observation, state, total = envs.reset(seed=1000)[0], None, 0
    for _ in range(200 // policy.action_repeat):
        action, state = policy(observation, state)
        for _ in range(policy.action_repeat):
            observation, reward, *_ = envs.step(action.numpy())
            total += reward.mean()
    assert total > -300  # Random actions give about -1200.


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model": {"layer_norm": True},
            "horizon": 3,
            "loss": {"expectile": "linear(0.5, 0.9, 100)"},
        },
        {"variant": "original", "workers": 2, "envs_per_worker": 2},
        {"env": {"wrappers": CAMERA, "action_repeat": 2}, "model": {"frames": 2}},
        {"planner": {"horizon": "linear(1, 4, 100)", "min_std": "linear(0.5, 0.1, 100)"}},
        {"planner": {"enabled": False}, "warmup_steps": 90},
    ],
)
def test_resumed_equals_uninterrupted(settings):
    settings = settings | {"steps": 120, "eval_every": 60, "eval_episodes": 1}
    whole = rlplatform.run(LIGHT, name="whole", **settings)
    assert rows(whole)[-1]["total/updates"] > 0
    rlplatform.run(LIGHT, **settings | {"steps": 60})
    result = rlplatform.run(LIGHT, **settings)
    assert result.resumed_from < result.step
    assert_same_run(result, whole)


def test_a_stop_in_the_middle_of_a_rounds_updates_is_exact(monkeypatch):
    settings = {"utd": 1.5, "steps": 70, "eval_episodes": 1}
    whole = rlplatform.run(LIGHT, name="whole", **settings)
    update, calls = TDMPCAgent.update, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) in (10, 40, 100):
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(TDMPCAgent, "update", interrupted)
    pending = []
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            rlplatform.run(LIGHT, **settings)
        pending.append(
            checkpoint_manager.last(Store.open("runs/tiny")).read("progress")["learner"]["owed"]
        )
    assert max(pending) > 16
    assert_same_run(rlplatform.run(LIGHT, **settings), whole)
    assert next(calls) - 1 == rows(whole)[-1]["total/updates"]  # Nothing was done twice.


def test_steps_count_the_environments_and_updates_count_decisions():
    env = {"kwargs": {"radius": 0}, "action_repeat": 2}
    logged = rows(rlplatform.run(LIGHT, env=env, utd=0.25, steps=100, warmup_steps=60, log_every=1))
    progress = [(row["step"], row["total/updates"]) for row in logged[1:]]
    assert progress == [(20, 0), (40, 0), (60, 7), (80, 10), (100, 12)]
    reported = "return max_reward success loss q_loss reward_loss consistency_loss grad_norm q"
    assert {f"train/{name}" for name in reported.split()} <= logged[-1].keys()


def test_scaling_rewards_does_not_scale_the_reported_return():
    one, other = (
        rows(rlplatform.run(LIGHT, name=f"x{scale}", reward_scale=scale, steps=30))
        for scale in (1, 100)
    )
    assert one[1]["train/return"] == other[1]["train/return"]
    assert other[-1]["train/reward_loss"] > 100 * one[-1]["train/reward_loss"]


def test_a_new_learning_rate_reaches_the_restored_optimisers():
    first = rlplatform.run(LIGHT, steps=100)
    before, updates = rlplatform.load(first, "last").model, rows(first)[-1]["total/updates"]
    shutil.copytree(first, "runs/usual")

    def largest_change(**settings):
        result = rlplatform.run(LIGHT, **settings)
        assert rows(result)[-1]["total/updates"] >= updates + 20
        after = rlplatform.load(result, "last").model
        pairs = zip(after.parameters(), before.parameters(), strict=True)
        return max((new - old).abs().max() for new, old in pairs)

    assert largest_change(lr=1e-12) < 1e-8
    assert largest_change(name="usual") > 1e-2


def test_divergence_fails_the_run_with_a_remedy():
    with pytest.raises(FloatingPointError, match="Lower `lr`"):
        rlplatform.run(LIGHT, reward_scale=1e30, utd=4)


def test_init_from_takes_weights_and_refuses_a_model_that_does_not_fit():
    source = rlplatform.run(LIGHT, steps=40)
    assert rlplatform.run(LIGHT, name="a", init_from=source, steps=0).metrics == source.metrics
    with pytest.raises(InputError, match="stored networks differ"):
        rlplatform.run(LIGHT, name="b", init_from=source, model={"hidden": 8})
    with pytest.raises(InputError, match=r"trained on goal \[2\].*observation \[24, 24, 3\]"):
        rlplatform.run(LIGHT, name="b", init_from=source, env={"wrappers": CAMERA})


@pytest.mark.integration
@pytest.mark.parametrize(
    "preset", [n for n in presets.names() if "paper" in n and "fowm-paper-" not in n] + ["tdmpc2"]
)
def test_the_papers_presets_train(preset):
    env = {"id": "examples.reach:Reach-v0", "max_episode_steps": 4}
    if "pixels" in preset:
        env["wrappers"] = [{"id": "examples.reach:Camera", "kwargs": {"size": 84}}]
    brief = {
        "steps": 4,
        "warmup_steps": 0,
        "batch_size": 2,
        "eval_episodes": 1,
        "planner.iterations": 1,
    }
    result = rlplatform.run(preset, env=env, runtime="local", tracking={"uri": "off"}, **brief)
    assert rows(result)[-1]["train/loss"] > 0


@pytest.mark.integration
def test_loading_needs_no_ray_mlflow_environment_or_pickle():
    result = rlplatform.run(LIGHT, steps=40)
    program = f"""
import sys
sys.modules.update(ray=None, mlflow=None, examples=None)
import torch, rlplatform
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
policy = rlplatform.load({result.run!r})
print(list(policy(*policy.example_inputs())[0].shape))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[2, 2]\n"


def test_a_bonus_that_the_warm_up_missed_lowers_the_reward_scale(monkeypatch):
    monkeypatch.setattr(
        Counter, "step", lambda self, a: (self.time, rewards.pop(0), True, False, {})
    )
    rewards = [0, 0, -0.001, -0.001, -0.001, 1000, 0, 0]  # The zeros go to evaluations.
    env = {"id": "tests.envs.samples:Counter", "kwargs": {}}
    result = rlplatform.run(LIGHT, env=env, warmup_steps=2, steps=4)
    assert rlplatform.load(result, "last").model.reward_scale == pytest.approx(5 / 1000)


@pytest.mark.parametrize("dies_at", [90, 50])  # in collection, and in an evaluation
def test_a_signal_that_also_ends_the_simulator_still_saves(monkeypatch, dies_at):
    settings = {"env": {"kwargs": {"radius": 0}}, "checkpoint_every": 1000, "eval_every": 40}
    settings |= {"steps": 80, "eval_episodes": 1}
    whole = rlplatform.run(LIGHT, name="whole", **settings)
    step, calls = Reach.step, itertools.count(-20)  # after the first evaluation's 20 steps

    def mortal(self, action):
        if next(calls) == dies_at:
            signal.raise_signal(signal.SIGINT)
            raise BrokenPipeError
        return step(self, action)

    monkeypatch.setattr(Reach, "step", mortal)
    with pytest.raises(KeyboardInterrupt):
        rlplatform.run(LIGHT, **settings)
    result = rlplatform.run(LIGHT, **settings)
    assert result.resumed_from == (60 if dies_at == 90 else 40)
    assert_same_run(result, whole)
