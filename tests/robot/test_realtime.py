"""Training in real time, with the robot in a process of its own."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import rlplatform
from rlplatform import InputError
from rlplatform.rl.realtime.process import RobotProcess
from rlplatform.tdmpc import FOWMAgent
from tests.helpers import COMMAND, LIGHT, alive, cli, record, rows, started, summary, wait_until
from tests.robot.samples import LIVE, SERVO, events, fail_at, replay_of, saved

RECORDING = "runs/tiny/recording"
# Slow enough for a busy machine, where the policy would otherwise be refused.
CONFIG = LIVE | {"env": LIVE["env"] | {"fps": 10, "max_episode_steps": 5}, "steps": 20}


def episodes_in_replay(run):
    stored = replay_of(run)
    return stored["observation/state"][stored["elapsed"] == 0, 2].tolist()


def episodes_recorded():
    return [each["observation.count"][0, 0] for each in saved(RECORDING)]


def robot_process():
    return psutil.Process(int([x for x in events() if x.startswith("built")][-1].split()[1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.allow_untrained": False}, "An untrained policy would move the arm"),
        ({"env.allow_untrained": False, "warmup_steps": 5}, "Random actions would move the arm"),
        ({"asynchronous": True}, "already learns while it acts"),
        ({"storage": "s3://bucket/runs"}, "a robot records to a disk"),
        ({"env.record": "s3://bucket/set"}, "Record into a folder"),
        ({"workers": 2}, "Set workers=1"),
    ],
)
def test_a_mistake_is_explained_before_the_robot_is_built(settings, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(CONFIG, **settings)
    assert not Path("robot.log").exists()


@pytest.mark.integration
def test_the_arm_rests_during_pretraining_and_then_never_waits_for_the_learner(monkeypatch):
    shown = SERVO | {"max_action_change": [0.1, 0.2], "fps": 10}
    record("set", 2, LIGHT | {"env": shown})
    Path("robot.log").unlink()
    update, offer, offered = FOWMAgent.update, RobotProcess.offer, []

    def slow_update(agent, *arguments):
        if agent.updates < 4:
            assert "reset" not in events()
        else:  # The robot plays on for its whole budget, and is then left alone.
            wait_until(lambda: len(saved(RECORDING)) == 4)
        return update(agent, *arguments)

    def noting(robot, weights, mode):
        offered.append({key: x.copy() for key, x in weights.items()})
        offer(robot, weights, mode)

    monkeypatch.setattr(FOWMAgent, "update", slow_update)
    monkeypatch.setattr(RobotProcess, "offer", noting)
    env = {"allow_untrained": False, "max_action_change": None, "kwargs": {"corrected": [4]}}
    result = rlplatform.run(CONFIG, env=env, offline_steps=4, utd=1, **{"dataset.path": "set"})

    last = rows(result, timings=True)[-1]
    assert (result.status, result.step, last["total/updates"]) == ("finished", 24, 4 + 4 * 4)
    assert events()[0] != f"built {os.getpid()}" and events()[-1] == "closed"
    assert events().count("step") == 20
    assert episodes_in_replay(result) == episodes_recorded() == [0, 1, 2, 3]
    assert events()[-2] == "reset"
    assert last["train/corrected"] == 0.2 and 0 <= last["time/late"] <= 1 and last["time/plan"] > 0
    assert any(not np.array_equal(x, offered[-1][key]) for key, x in offered[0].items())
    log = Path(result, "log.txt").read_text()
    for words in ("by [0.1, 0.2]", "cannot be repeated", "Episode 3 ended after 5 steps"):
        assert words in log


@pytest.mark.integration
def test_an_error_ctrl_c_and_kills_lose_no_episode_and_double_none():
    Path("live.yaml").write_text(yaml.safe_dump(CONFIG | {"steps": 50, "checkpoint_every": 1000}))
    command = "run", "live.yaml"

    fail_at(13)
    failed = cli(*command)
    assert failed.returncode == 1 and "the bus is down" in failed.stderr
    assert (summary("runs/tiny")["step"], episodes_recorded()) == (10, [0, 1])

    fail_at(7, signal.SIGINT)
    assert cli(*command).returncode == 130
    assert events()[-4:] == ["reset", "step", "step", "closed"]
    assert episodes_recorded() == [0, 1, 3]

    fail_at(None)
    for victim in ("run", "robot"):
        before = len(saved(RECORDING))
        with started([*COMMAND, *command]) as run:
            wait_until(lambda: len(saved(RECORDING)) > before)  # noqa: B023
            robot = robot_process()
            (run if victim == "run" else robot).kill()
            wait_until(lambda: not alive([robot]))  # noqa: B023
            assert run.wait() != 0
        assert (events()[-1] == "closed") == (victim == "run")

    assert cli(*command).returncode == 0
    assert episodes_in_replay("runs/tiny") == episodes_recorded()
    assert len(set(episodes_recorded())) == rows("runs/tiny")[-1]["total/episodes"] == 10

    scored = cli("eval", "runs/tiny", "--episodes", 1)
    assert "eval/length: 5" in scored.stdout and len(saved(RECORDING)) == 10
