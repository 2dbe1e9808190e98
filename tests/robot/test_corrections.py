"""A person takes over: how environments say so, and what agents learn from it."""

from enum import Enum
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.imitation.setup import open_training_data
from rlplatform.algorithms.imitation.windows import Windows
from rlplatform.core.stopping import Stop
from rlplatform.envs.overrides import BadOverride, read_override
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.record import recording, sources
from rlplatform.rl.replay import Episode, Replay
from rlplatform.runs.curves import learning_curve
from tests.helpers import LIGHT, assert_same_run, record, rows
from tests.robot.samples import SERVO, Servo, replay_of, saved

Events = Enum("Events", {"IS_INTERVENTION": "is_intervention"})
CORRECTED = LIGHT | {"env": SERVO | {"kwargs": {"corrected": [2, 3]}}, "steps": 40}


def servos(num_envs):
    limited = lambda: gym.wrappers.TimeLimit(Servo(corrected=[2, 3]), 10)  # noqa: E731
    return gym.vector.SyncVectorEnv([limited] * num_envs)


@pytest.mark.parametrize(
    ("info", "action", "corrected"),
    [
        ({}, None, None),
        ({"executed_action": [1, 2]}, [1, 2], None),
        ({"is_intervention": True, "teleop_action": [1, 2]}, [1, 2], True),
        ({Events.IS_INTERVENTION: np.True_, "teleop_action": torch.ones(1, 2)}, [1, 1], True),
        ({"is_intervention": False, "teleop_action": [1, 2]}, None, False),
        ({"teleop_action": [1, 2]}, None, None),
        ({"intervene_action": [1, 2]}, [1, 2], True),
        ({"intervene_action": [1, 2], "executed_action": [1, 0]}, [1, 0], True),
    ],
)
def test_each_convention_is_understood(info, action, corrected):
    found = read_override(info, (2,), np.float32)
    assert (None if found.action is None else found.action.tolist()) == action
    assert found.corrected is corrected


@pytest.mark.parametrize(
    ("info", "problem"),
    [
        ({"is_intervention": True}, "not what that person did"),
        ({"is_intervention": "yes"}, "gave is_intervention as 'yes'"),
        ({"is_intervention": 1, "teleop_action": {"x": 1}}, "gave the teleop_action"),
        ({"intervene_action": [1, np.nan]}, "gave the intervene_action"),
        ({"intervene_action": [1, 2, 3]}, r"in the shape \[2\]"),
    ],
)
def test_a_correction_that_cannot_be_stored_is_refused(info, problem):
    with pytest.raises(BadOverride, match=problem):
        read_override(info, (2,), np.float32)


@pytest.mark.parametrize("env", [{}, {"env.id": f"{__name__}:servos", "env.kwargs": {}}])
def test_replay_holds_the_persons_action_and_the_flag(env):
    result = rlplatform.run(CORRECTED, **env)
    stored = replay_of(result)
    decided = stored["remaining"] > 0
    theirs = np.isin(stored["observation/state"][:, 3], [2, 3]) & decided
    assert theirs.any() and np.array_equal(stored["corrected"], theirs)
    assert np.array_equal((stored["action"] == [0.5, -0.5]).all(1), theirs)
    assert rows(result)[-1]["train/corrected"] == pytest.approx(0.2)


@pytest.mark.integration
def test_a_run_with_corrections_resumes_exactly():
    uncounted = [{"id": "FilterObservation", "kwargs": {"filter_keys": ["angles"]}}]
    train = partial(rlplatform.run, CORRECTED, eval_every=50, **{"env.wrappers": uncounted})
    whole, _ = train(name="whole", steps=100), train(steps=50)
    assert_same_run(train(steps=100), whole)


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=12))
def test_the_demonstrations_share_is_drawn_from_the_corrections_that_are_still_held(flags):
    replay, again = (Replay(32, horizon=2, alpha=0.6, beta=0.4) for _ in range(2))
    for each in map(np.array, flags):
        states = {"state": np.zeros((len(each) + 1, 1), np.float32)}
        replay.add([Episode(states, each[:, None], 0 * each, False, corrected=each)])
        replay.write({"priority": (np.array([replay.end - 2]), np.array([3.0]))})
    held = replay.read(replay.first, replay.end)
    again.restore_rows(replay.first, held)
    again.load_state_dict(replay.state_dict())

    sample = replay.sample(0, 2, 8, demos=5)
    assert np.array_equal(sample["row"], again.sample(0, 2, 8, demos=5)["row"])
    if held["corrected"].any():
        assert sample["action"][:, 0, :5].all()
    else:
        assert np.array_equal(sample["row"], replay.sample(0, 2, 8)["row"])


def test_the_learning_curve_shows_the_share_of_corrected_steps():
    plain = [{"step": step, "phase": "online", "train/return": step} for step in range(3)]
    corrected = [row | {"train/corrected": 0.5} for row in plain]
    assert learning_curve(corrected, "train/return", "") != learning_curve(
        plain, "train/return", ""
    )


def test_a_recording_has_the_persons_action_and_the_flag():
    (episode,) = saved(record("set", 1, CORRECTED))
    assert np.flatnonzero(episode["is_intervention"]).tolist() == [2, 3]
    assert episode["action"][2:4].tolist() == [[1, -1]] * 2


def imitated(path, **settings):
    config = resolve("imitation", {"dataset": {"path": path, "holdout": 0} | settings}).config
    windows = Windows(open_training_data(config, StartInfo("train", None)).demonstrations, 1, 4)
    return np.unique(windows.training_rows(np.linspace(0, 1, 500))).tolist()


def test_imitation_learns_from_demonstrations_and_corrections_but_not_from_the_policy():
    record("shown", 1, LIGHT | {"env": SERVO})
    for name, config in [("corrected", CORRECTED), ("alone", LIGHT | {"env": SERVO})]:
        source = sources.untrained_source("random", config, {})
        recording.record(source, Path(name).absolute(), 1, 0, None, Stop(), "deploy")
    assert imitated(["shown", "alone", "corrected"]) == [*range(10), 22, 23]
    assert imitated("corrected", corrections_only=False) == [*range(10)]
    with pytest.raises(InputError, match="no person corrected"):
        imitated("alone")
