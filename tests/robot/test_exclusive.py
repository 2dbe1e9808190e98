"""Runs on an environment that stands for one physical robot."""

import signal
from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.robot import RobotEnv
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from rlplatform.tdmpc import FOWMAgent
from tests.helpers import TINY, assert_same_run, record, rows, summary

ROBOT = "tests.envs.samples:Robot"


def train(kwargs=None, **overrides):
    Path("robot.log").unlink(missing_ok=True)
    env = {"id": ROBOT, "exclusive": True, "kwargs": kwargs or {}, "max_episode_steps": 20}
    config = {"preset": "tdmpc", "env": env, "name": "tiny", "runtime": "local"}
    config |= {"tracking.uri": "off", "batch_size": 8, "utd": 0.3, "model.hidden": 16}
    config |= {"steps": 60, "warmup_steps": 0, "eval_episodes": 2, "planner.iterations": 1}
    return rlplatform.run(config, **overrides)


def events():
    return Path("robot.log").read_text().splitlines()


def test_one_instance_serves_checks_collection_and_evaluation():
    record("set")
    result = train(offline_steps=10, **{"dataset.path": "set"})
    assert (result.status, rows(result)[-1]["phase"]) == ("finished", "online")
    assert events().count("reset") == rows(result)[-1]["total/episodes"] + 3 * 2
    assert [event.startswith("closed") for event in events()].index(True) == len(events()) - 1
    assert "reset\nreset" not in Path("robot.log").read_text()  # One episode ends before the next.
    assert list(Path(result, "media").glob("*.mp4"))


def test_with_evaluation_off_it_only_collects_and_the_last_weights_are_the_best():
    result = train(eval_episodes=0)
    assert events().count("step") == result.step == summary(result)["best_step"]
    assert not [key for row in rows(result) for key in row if key.startswith("eval/")]


def test_ctrl_c_closes_it_within_a_step_and_before_the_save():
    with pytest.raises(KeyboardInterrupt):
        train({"fails_at": 45, "signal": signal.SIGINT.value}, eval_episodes=0)
    assert events().count("step") == 45
    assert events()[-1].endswith("step0 as the last checkpoint")
    assert checkpoint_manager.last(Store.open("runs/tiny")).step > 20


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_so_does_ctrl_c_or_an_error_while_it_learns(monkeypatch, error):
    whole, update = train(name="a", eval_episodes=0), FOWMAgent.update

    def failing(*arguments):
        signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0
        return update(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(FOWMAgent, "update", failing)
        train(eval_episodes=0)
    assert events()[-1].endswith("step0 as the last checkpoint")
    assert_same_run(train(eval_episodes=0), whole)


def test_after_an_error_it_is_closed_and_not_started_again():
    with pytest.raises(ConnectionError):
        train({"fails_at": 5})
    assert events()[-2] == "step"
    assert events()[-1].startswith("closed")
    assert summary("runs/tiny")["status"] == "failed"


def test_replay_holds_the_action_that_was_executed():
    result = train({"limit": 0}, warmup_steps=60)  # The first force runs from -1 to 3.
    last = checkpoint_manager.last(Store.open(result))
    stored = last.read_shard(last.read("replay")["shards"][0][2])
    actions = stored["action"][stored["remaining"] > 0]
    assert actions[:, 0].max() == -0.5
    assert actions[:, 1].max() > 0.8
    assert rows(result)[-1]["train/overridden"] == pytest.approx(
        np.mean(actions[:, 0] == -0.5), abs=0.15
    )


@pytest.mark.parametrize(("fps", "warnings"), [(1e5, 1), (0.01, 0)])
def test_planning_is_timed_against_the_control_period(fps, warnings):
    result = train(**{"env.fps": fps})
    row = rows(result, timings=True)[-1]
    assert 0 < row["time/plan"] <= row["time/plan_max"]
    assert Path(result, "log.txt").read_text().count("control period of 0.01 ms") == warnings


def test_a_second_user_of_the_robot_is_refused():
    robot = RobotEnv(EnvFactory.resolve(EnvConfig(id=ROBOT)), render=False)
    with pytest.raises(InputError, match="another process is using"):
        train()
    robot.close()
    with pytest.raises(InputError, match="Set workers=1"):
        rlplatform.run(TINY, workers=2, env={"exclusive": True})


@pytest.mark.parametrize(("limit", "warnings"), [(None, 1), (0.1, 0)])
def test_it_warns_before_an_untrained_agent_moves_without_a_limit(limit, warnings):
    result = train(steps=1, **{"env.max_action_change": limit})
    assert Path(result, "log.txt").read_text().count("may cross its whole range") == warnings
