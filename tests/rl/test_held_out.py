"""Offline, the policy that would be deployed is the one that is scored, and it can stay near."""

import json

import h5py
import numpy as np
import pytest
import torch

import rlplatform
from rlplatform import InputError
from tests.helpers import LIGHT, rows

SETTINGS = LIGHT | {"env": {}, "dataset": {"path": "arm.h5"}, "steps": 0, "offline_steps": 60}
SETTINGS |= {"batch_size": 32, "log_every": 60, "eval_every": 60, "checkpoint_every": 60}
SPEED = np.array([2.0, 0.5])  # of the two joints, in their own units for each step


@pytest.fixture(autouse=True)
def demonstrations():
    """Synthetic: in each episode, two joints move at a steady speed to where they are told."""
    time = np.arange(6 * 50) % 50
    positions = np.float32(time[:, None] * SPEED)
    with h5py.File("arm.h5", "w") as file:
        file["observations"], file["actions"] = positions, positions + np.float32(SPEED)
        file["rewards"], file["terminals"] = np.float32(time == 49), time == 49
        file["timeouts"] = np.zeros(len(time), bool)


def test_a_planner_that_leaves_the_data_is_scored_and_warned_of(capfd, call):
    result = rlplatform.run(SETTINGS)
    scores = result.metrics
    assert scores["eval/recorded_action_change"] == pytest.approx(SPEED.mean(), rel=1e-3)
    assert scores["eval/deployed_action_change"] > 10 * SPEED.mean()
    assert scores["eval/deployed_action_error"] > 5 * scores["eval/action_error"]
    assert capfd.readouterr().err.count("would shake a real robot. Train with the preset") == 1

    assert "would shake" in call("eval", result.run)[2]
    _, answer, said = call("eval", result.run, "planner.enabled=false", "--json")
    assert json.loads(answer)["metrics"]["eval/deployed_action_change"] < 2 * SPEED.mean()
    assert "would shake" not in said


def test_in_a_trust_region_plans_stay_near_the_data_and_a_resume_is_exact(capfd):
    result = rlplatform.run(SETTINGS, name="whole", **{"planner.trust_region": 1})
    assert result.metrics["eval/deployed_action_change"] < 2 * SPEED.mean()
    assert "would shake" not in capfd.readouterr().err

    policy, seen = rlplatform.load(result), torch.tensor(np.arange(50)[:, None] * SPEED).float()
    alone = policy.to_environment(policy.model.mean_action(policy.model.encode({"state": seen})))
    strayed = (policy({"observation": seen})[0] - alone).abs().amax(0)
    np.testing.assert_allclose(strayed.detach(), SPEED, rtol=1e-3)

    rlplatform.run(SETTINGS, offline_steps=30, **{"planner.trust_region": 1})
    resumed = rlplatform.run(SETTINGS, **{"planner.trust_region": 1})
    assert (resumed.resumed_from, rows(resumed)[-1]["step"]) == (30, 60)
    assert resumed.metrics == result.metrics


def test_a_trust_region_needs_a_dataset():
    with pytest.raises(InputError, match="measured on a dataset"):
        rlplatform.run(LIGHT, **{"planner.trust_region": 1})
