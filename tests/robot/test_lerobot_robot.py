"""The adapter for LeRobot's robots. `benchmarks/lerobot_robot.py` uses their real base class."""

import json
from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.data.formats.lerobot_writer import LeRobotWriter
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.robot import RobotEnv
from rlplatform.rl.realtime import lookahead
from tests.algorithms.imitation import samples as imitation
from tests.helpers import LIGHT
from tests.robot.samples import HERE, Follower, saved

ROBOT = f"lerobot:{HERE}:Follower"
FREE = {"max_action_change": 100}
RANGE = {"action_low": [0, 0], "action_high": [4, 40], "joints": ["pan", "lift"]}


def make(kwargs=RANGE, **settings):
    config = EnvConfig(**{"id": ROBOT, "fps": 2000, "kwargs": kwargs} | FREE | settings)
    return EnvFactory.resolve(config).make()


def demonstrations():
    """Their order of joints is not the robot's."""
    joints = dict.fromkeys(["action", "observation.state"], ["pan", "lift"])  # noqa: RUF024
    writer = LeRobotWriter(Path("set").absolute(), 100, {}, joints)
    for step in range(10):
        state, picture = np.float32([1 + step / 10, 20 + step]), np.full((16, 16, 3), 99, np.uint8)
        frame = {"observation.state": state, "observation.images.front": picture}
        writer.add(frame | {"action": state + np.float32([0.1, 1])})
    writer.end_episode("lift")
    writer.save()


def test_joints_go_by_name_and_the_robots_own_limit_is_reported():
    env = make(RANGE | {"state_joints": ["pan.pos", "lift.pos"]})
    assert Follower.latest.is_connected and not Follower.latest.sent
    assert env.reset()[0]["state"].tolist() == [1, 20]
    observation, *_, info = env.step(np.float32([2, 35]))
    assert observation["state"].tolist() == info["executed_action"].tolist() == [2, 30]
    env.close()
    assert not Follower.latest.is_connected


def test_a_reset_goes_home_within_the_limit(monkeypatch):
    monkeypatch.setattr("rlplatform.envs.lerobot_robot.HOMING_SPEED", 1e6)
    make(RANGE | {"home": [3, 10]}, max_action_change=[1, 0.5]).reset()
    path = np.array([[1, 20], *([x["pan.pos"], x["lift.pos"]] for x in Follower.latest.sent)])
    assert path[-1].tolist() == [3, 10]
    assert (np.abs(np.diff(path, axis=0)) <= [1, 0.5]).all()


def test_a_stop_ends_the_way_home_at_once():
    config = EnvConfig(id=ROBOT, fps=2000, kwargs=RANGE | {"home": [3, 10]}, **FREE)
    robot = RobotEnv(EnvFactory.resolve(config), render=False)
    robot.stopping = lambda: len(Follower.latest.sent) == 3
    with pytest.raises(InterruptedError):
        robot.reset()
    assert (len(Follower.latest.sent), Follower.latest.is_connected) == (3, False)


def test_an_arm_that_has_other_units_than_its_dataset_is_not_moved():
    env = make(RANGE | {"action_low": 1000, "action_high": 3000, "home": 2000})
    with pytest.raises(InputError, match="far outside"):
        env.reset()
    assert not Follower.latest.sent


@pytest.mark.parametrize("trained", ["imitation", "fowm"])
def test_a_deployment_takes_the_order_the_range_and_the_rate_from_the_dataset(
    call, monkeypatch, trained
):
    monkeypatch.setattr(lookahead, "MARGIN", 1e-6)
    demonstrations()
    if trained == "imitation":
        imitation.train()
    else:
        config = LIGHT | {"env": {}, "dataset": {"path": "set", "reward": "success", "holdout": 0}}
        rlplatform.run(config, name="mimic", offline_steps=2)
    words = f"env.id={ROBOT}", "env.max_episode_steps=5", "env.record=recording", "--episodes", 1
    status, _, error = call("deploy", "runs/mimic", *words)
    assert status == 0, error
    assert all(
        1 <= x["pan.pos"] <= 2.01 and 20 <= x["lift.pos"] <= 30 for x in Follower.latest.sent
    )
    info = json.loads(Path("recording/meta/info.json").read_text())
    assert (info["fps"], info["features"]["action"]["names"]) == (100, ["pan", "lift"])
    assert saved()[0]["observation.state"][0].tolist() == [1, 20]
    assert "observation.images.front" in info["features"]
    again = imitation.train(name="dagger", **{"dataset.path": ["set", "recording"]})
    assert rlplatform.load(again).tasks == ()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kwargs": {}}, "does not say how far"),
        ({"kwargs": RANGE | {"joints": ["pan", "grip"]}}, "actions are pan, grip, and the robot's"),
        ({"kwargs": RANGE | {"home": [1, 2, 3]}}, "env.kwargs.home is"),
        ({"kwargs": RANGE | {"home": [2000, 2000]}}, "far outside the range"),
        ({"kwargs": {"robot": {"unit": ".vel"}}}, "is not a position"),
        ({"id": "lerobot:builtins:dict"}, "has no connect"),
        ({"id": "lerobot:so101"}, "Name the function"),
        ({"fps": None}, "needs a control rate"),
    ],
)
def test_a_mistake_is_explained_before_the_robot_is_connected(settings, message):
    Follower()
    with pytest.raises(InputError, match=message):
        make(**settings)
    assert not Follower.latest.is_connected
