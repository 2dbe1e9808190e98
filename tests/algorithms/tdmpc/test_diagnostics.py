"""The diagnostics of an evaluation: against hand arithmetic, and that they change no training."""

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform.algorithms.tdmpc.diagnostics import diagnose
from rlplatform.launch.evaluation import evaluate
from rlplatform.rl.replay import Episode
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.tdmpc.test_agent import make
from tests.helpers import TINY, assert_identical, rows

ACTIONS = np.float32([[1, 0], [0.5, -1], [0, 0.3]])
CAMERA = [{"id": "examples.reach:Camera", "kwargs": {"size": 16}}]


def rms(x):
    return x.square().mean().sqrt().item()


@pytest.mark.parametrize("terminated", [True, False])
@torch.no_grad()
def test_the_figures_of_one_episode(terminated):
    policy, states = make("original").policy, torch.randn(4, 3)
    model, a, r = policy.model, torch.tensor(ACTIONS), torch.tensor([1.0, 2.0, 4.0])
    model.reward_scale.fill_(0.5)
    found = diagnose(policy, [Episode({"state": states.numpy()}, ACTIONS, r.numpy(), terminated)])

    z = model.encode({"state": states})
    one, first_rewards = model.next(z[:3], a)
    two, second_rewards = model.next(one[:2], a[1:])
    tail = 0 if terminated else 2 * model.q(z[3:], model.mean_action(z[3:])).mean().item()
    returns = np.array([1 + 0.9 * 2 + 0.81 * 4, 2 + 0.9 * 4, 4]) + 0.9 ** np.arange(3, 0, -1) * tail
    kept, spread = 3 if terminated else 2, rms(z - z.mean(0))
    expected = {
        "value_actual": returns[:kept].mean(),
        "value_predicted": 2 * model.q(z[:kept], a[:kept]).mean().item(),
        "reward_error_1": rms(2 * first_rewards - r),
        "reward_error_2": rms(2 * second_rewards - r[1:]),
        "latent_error_1": rms(one - z[1:]) / spread,
        "latent_error_2": rms(two - z[2:]) / spread,
        "latent_spread": spread / rms(z),
        "actions_at_bounds": 2 / 6,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"variant": "bmpc", "env.wrappers": CAMERA, "model.frames": 2, "workers": 2},
        {"env.id": None, "env.tasks": ["examples.reach:Reach-v0"], "variant": "tdmpc2"},
    ],
)
def test_they_leave_training_and_its_scores_as_they_were(settings):
    settings |= {"steps": 60, "eval_every": 40}
    plain = rlplatform.run(TINY, name="plain", diagnostics=False, **settings)
    run = rlplatform.run(TINY, diagnostics=True, **settings)
    saved = [checkpoint_manager.last(Store.open(each)) for each in (plain, run)]
    for name in ("policy", "agent"):
        assert_identical(*(each.read(name) for each in saved))
    assert [{k: x for k, x in row.items() if "diagnostics" not in k} for row in rows(run)] == rows(
        plain
    )
    assert run.metrics == plain.metrics
    names = "value_error", "reward_error_2", "latent_error_2", "latent_spread", "planner_gain"
    assert all(np.isfinite(rows(run)[-1][f"diagnostics/{name}"]) for name in names)


def test_the_planners_gain_is_over_the_policy_in_the_same_episodes():
    settings = {"steps": 40, "eval_episodes": 1, "diagnostics": True}
    run = rlplatform.run(TINY, **settings)
    alone = {"init_from": run, "planner.enabled": False, "steps": 0, "name": "alone"}
    (without,) = rows(rlplatform.run(TINY, **settings | alone))
    (best,) = (row for row in rows(run) if row.get("eval/return") == run.metrics["eval/return"])
    gain = best["eval/return"] - without["eval/return"]
    assert best["diagnostics/planner_gain"] == pytest.approx(gain, abs=1e-4) and gain
    assert "diagnostics/planner_gain" not in without
    assert all(name.startswith("eval/") for name in evaluate(run, {}).metrics)


@pytest.mark.integration
def test_they_are_the_same_on_ray(ray):
    settings = {"diagnostics": True, "steps": 40, "workers": 2, "eval_episodes": 5}
    here, there = (rlplatform.run(TINY, name=x, runtime=x, **settings) for x in ("local", "ray"))
    assert rows(here) == rows(there) and "diagnostics/planner_gain" in rows(here)[-1]
