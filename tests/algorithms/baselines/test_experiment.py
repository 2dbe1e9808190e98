"""SAC and PPO on a real RLlib, all on one Ray."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.baselines.experiment import Baseline
from rlplatform.rl.collector import Collector
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import assert_identical, rows

QUICK = {"name": "a", "device": "cpu", "tracking.uri": "off", "eval_episodes": 2, "hidden": [16]}
QUICK |= {"eval_video": False, "batch_size": 16, "log_every": 40}
SAC = QUICK | {
    "steps": 160,
    "warmup_steps": 80,
    "utd": 0.25,
    "eval_every": 80,
    "checkpoint_every": 80,
}
PPO = QUICK | {"steps": 128, "rollout": 64, "epochs": 1, "eval_every": 64}


@pytest.fixture
def at_start(monkeypatch):
    """For each start of RLlib: the object, and what it held before it trained."""
    found, start = [], Baseline._start

    def watched(self):
        trainer = start(self)
        buffer = trainer._algorithm.local_replay_buffer
        state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, trainer.state_dict())
        found.append((trainer, state, buffer and buffer.get_num_timesteps()))
        return trainer

    monkeypatch.setattr(Baseline, "_start", watched)
    return found


@pytest.mark.learning
def test_ppo_learns_cartpole(ray):
    settings = {"steps": 6000, "rollout": 1000, "batch_size": 125, "hidden": [32], "lr": 5e-3}
    result = rlplatform.run("ppo", **QUICK | settings | {"eval_every": 2000, "eval_episodes": 10})
    assert result.metrics["eval/return"] > 150 > 3 * rows(result)[0]["eval/return"]
    env = gym.make("CartPole-v1")
    assert env.action_space.contains(rlplatform.load(result).act(env.reset(seed=0)[0]))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("sac", SAC | {"env.action_repeat": 2}),
        ("ppo", PPO | {"env.id": "FrozenLake-v1"}),
        ("ppo", PPO | {"env.id": "examples.reach:Reach-v0", "workers": 2}),
    ],
)
def test_a_resume_restores_rllibs_state_and_the_plain_module_acts_as_rllibs(
    ray, at_start, preset, settings
):
    first = rlplatform.run(preset, **settings)
    saved = checkpoint_manager.last(Store.open(first.run)).read("learner")
    result = rlplatform.run(preset, **settings | {"steps": first.step + 1, "lr": 1e-5})
    trainer, restored, transitions = at_start[1]
    assert result.resumed_from == first.step and all(saved["optimizers"].values())
    assert_identical(restored, saved)
    assert transitions == (first.step // 2 if preset == "sac" else None)
    assert {o.param_groups[0]["lr"] for o in trainer._learner._named_optimizers.values()} == {1e-5}
    assert "train/loss" in rows(result)[-1]  # The warm-up does not start again.

    policy, module = rlplatform.load(result, "last"), trainer._module
    seen = 3 * torch.randn(50, *policy.shapes["state"])
    logits = module.forward_inference({"obs": seen})["action_dist_inputs"]
    theirs = module.get_inference_action_dist_cls().from_logits(logits).to_deterministic().sample()
    ours = policy.decide({"state": seen}, None, None, False)[0]
    theirs = theirs.tanh() if preset == "sac" else theirs  # RLlib squashes its samples alone.
    expected = theirs[:, None] if policy.spaces.choices else theirs.clamp(-1, 1)
    torch.testing.assert_close(ours, expected.to(ours.dtype), atol=1e-5, rtol=0)


@pytest.mark.integration
def test_sac_meets_tdmpcs_episodes_sits_beside_it_and_loads_without_ray(ray, call, monkeypatch):
    seeds, play = [], Collector.play

    def watched(self, chosen, mode, *options):
        seeds.append(list(chosen)) if mode == "evaluate" else None
        return play(self, chosen, mode, *options)

    monkeypatch.setattr(Collector, "play", watched)
    rlplatform.run("sac", **SAC | {"steps": 80})
    common = {key: QUICK[key] for key in ("tracking.uri", "eval_episodes", "eval_video")}
    rlplatform.run(
        "tdmpc-pendulum", name="b", steps=0, runtime="local", diagnostics=False, **common
    )
    assert seeds[0] == seeds[-1]
    answer = json.loads(call("compare", "a", "b", "--json")[1])
    assert {each["method"] for each in answer["methods"]} == {"sac", "tdmpc-pendulum"}
    assert answer["tasks"] == ["Pendulum-v1"] and answer["metric"]["last"] == 3

    kinds = {path.suffix for path in Path("runs/a").rglob("*.*") if "checkpoints" in path.parts}
    assert kinds == {".safetensors", ".json"}
    program = "import sys, rlplatform; action = rlplatform.load('a').act([1, 0, 0]); "
    program += "print(action[0], 'ray' in sys.modules)"
    action, imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert np.abs(float(action)) <= 2 and imported == "False"


@pytest.mark.integration
def test_ppo_is_swept_like_any_other(ray):
    base = PPO | {"preset": "ppo"}
    result = rlplatform.tune({"base": base, "space": {"lr": [1e-4, 1e-3]}, "budget.concurrency": 1})
    assert [trial["status"] for trial in result.trials] == ["finished"] * 2


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("sac", {"runtime": "local"}, "Set runtime=ray"),
        ("sac", {"env.id": "CartPole-v1"}, "Use the preset ppo"),
        ("ppo", {"env.camera": 32}, "takes states only"),
        ("ppo", {"rollout": 8}, "more than the rollout"),
        ("ppo", {"env.exclusive": True}, "cannot take env.exclusive"),
    ],
)
def test_what_cannot_work_is_refused(preset, settings, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(preset, **QUICK | settings)
