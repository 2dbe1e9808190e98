"""`env.record` and `rlplatform deploy`: every episode that has ended is there, once."""

import errno
import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.core.errors import Failure
from rlplatform.data import inspection
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats import lerobot_writer
from rlplatform.data.formats.lerobot_appending import SavedEpisodes
from rlplatform.data.formats.lerobot_writer import LeRobotWriter
from rlplatform.rl.realtime import lookahead
from rlplatform.tdmpc import FOWMAgent
from tests.algorithms.imitation import samples as imitation
from tests.helpers import LIGHT, record, rows
from tests.robot.samples import SERVO, Scripted, events, fail_at, looping, replay_of, saved

CAMERA = SERVO | {"kwargs": {"camera": [24, 32], "corrected": [4]}}
RECORDED = LIGHT | {"env": CAMERA | {"record": "recording"}, "steps": 40, "warmup_steps": 40}
RECORDED |= {"eval_episodes": 1, "model": LIGHT["model"] | {"image_size": 16}}


@pytest.fixture(autouse=True)
def any_speed_will_do(monkeypatch):
    monkeypatch.setattr(lookahead, "MARGIN", 1e-6)


def write(folder, episodes):
    writer = LeRobotWriter(Path(folder), 10, {})
    writer.resume()
    for number in range(writer.episodes, episodes):
        for step in range(2 + number):
            picture = np.full((8, 8, 3), 9 + 10 * number + step, np.uint8)
            writer.add({"observation.images.top": picture, "action": np.float32([number, step])})
        writer.end_episode("reach")
        writer.save()


@pytest.mark.integration
def test_cut_off_before_any_file_is_written_it_goes_on_to_the_same_dataset(monkeypatch):
    monkeypatch.setattr(lerobot_writer, "FILE_BYTES", 150)  # The third episode starts a new file.
    monkeypatch.setattr(lerobot_writer, "_synchronise", lambda path: None)
    write("whole", 3)
    stats, publish = json.loads(Path("whole/meta/stats.json").read_text()), lerobot_writer._publish
    for moment in count():
        written, folder = [], f"cut{moment}"

        def cut(draft, path, written=written, moment=moment):
            if len(written) == moment:
                raise KeyboardInterrupt
            written.append(path.name)
            publish(draft, path)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(lerobot_writer, "_publish", cut)
            write(folder, 3)
            break
        assert len(saved(folder)) == written.count("info.json")
        write(folder, 3)
        np.testing.assert_equal(saved(folder), saved("whole"))
        for name, own in json.loads(Path(folder, "meta/stats.json").read_text()).items():
            assert all(np.allclose(own[key], stats[name][key]) for key in own)
        assert not inspection.inspect(DatasetConfig(path=folder), True, None).warnings
    assert moment > 20


def test_after_an_error_on_the_bus_the_robot_is_closed_and_its_episodes_are_saved():
    fail_at(25)
    arm = {"kwargs": {"camera": [240, 320]}, "fps": 200}
    with pytest.raises(ConnectionError), looping(Scripted(lambda _: [[0, 0]]), **arm) as loop:
        for number in range(5):
            loop.play(number, "Episode")
    assert events()[-1] == "closed"
    assert [len(each["action"]) for each in saved()] == [10, 10]
    pictures = np.array(
        list(SavedEpisodes(Path("recording")).pictures(1, "observation.images.top"))
    )
    assert pictures.shape == (10, 240, 320, 3)
    assert np.abs(pictures.mean((1, 2, 3)) - 20 * np.arange(10)).max() < 3
    assert not list(Path("recording").rglob("*.partial"))


def test_a_full_disk_stops_the_robot(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        pytest.raises(Failure, match="No space left"),
        looping(Scripted(lambda _: [[0, 0]])) as loop,
    ):
        monkeypatch.setattr(LeRobotWriter, "save", full)
        for number in range(100):
            loop.play(number, "Episode")
    assert events()[-1] == "closed" and events().count("reset") < 100


@pytest.mark.parametrize("repeat", [1, 3])
def test_a_resumed_run_learns_from_what_was_recorded_after_its_checkpoint(monkeypatch, repeat):
    settings = {"env.action_repeat": repeat, "checkpoint_every": 1000, "env.max_episode_steps": 10}
    whole = rlplatform.run(RECORDED, name="whole", **settings, **{"env.record": "other"})
    Path("robot.log").unlink()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FOWMAgent, "update", lambda *arguments: 1 / 0)  # It cannot save after this.
        rlplatform.run(RECORDED, **settings)
    assert [each["is_evaluation"][0] for each in saved()] == [True] + [False] * 4

    result = rlplatform.run(RECORDED, **settings)
    assert events().count("reset") == len(saved()) == 6  # Only the last evaluation is new.
    assert (result.step, rows(result)[-1]["total/episodes"]) == (40, 4)
    # A recording lacks the observation after the last step, so the last decision is left out.
    ours, theirs = replay_of(result), replay_of(whole)
    for key in ("observation/state", "observation/image0"):
        assert np.array_equal(ours[key], theirs[key][theirs["remaining"] > 0])
    for key in ("action", "reward", "corrected"):
        assert np.allclose(ours[key][ours["remaining"] > 0], theirs[key][theirs["remaining"] > 1])


def test_a_recording_belongs_to_one_run_and_may_move_or_begin_anew():
    short = RECORDED | {"eval_episodes": 0}
    rlplatform.run(short, steps=20)
    shutil.copytree("recording", "early")
    rlplatform.run(short, name="resumed", steps=0, **{"env.record": None})
    for name in ("new", "resumed"):
        with pytest.raises(InputError, match="another run's episodes"):
            rlplatform.run(short, name=name)
    Path("recording").rename("moved")
    rlplatform.run(short, steps=30, **{"env.record": "moved"})
    with pytest.raises(InputError, match="fewer episodes than this run"):
        rlplatform.run(short, **{"env.record": "early"})
    with pytest.raises(InputError, match="holds another dataset"):
        rlplatform.run(short, **{"env.record": record("shown", 1)})
    result = rlplatform.run(short)
    assert "If the recording has moved" in Path(result, "log.txt").read_text()
    assert (len(saved("moved")), len(saved()), rows(result)[-1]["total/episodes"]) == (3, 1, 4)


@pytest.fixture
def mimic():
    record("set", 2, LIGHT | {"env": CAMERA | {"max_action_change": [0.1, 0.2], "kwargs": {}}})
    return imitation.train().run


def deploy(call, *words):
    env = [f"env.{key}={json.dumps(value)}" for key, value in SERVO.items()]
    return call("deploy", "runs/mimic", *env, "--episodes", 2, *words)


def test_deploy_takes_its_limit_from_the_demonstrations_and_adds_to_its_recording(call, mimic):
    for _ in range(2):
        status, output, error = deploy(call, "--json", "env.kwargs.corrected=[4]")
        assert status == 0, error
    assert "Each step may change an action by [0.1, 0.2]" in error
    assert (json.loads(output)["episodes"], json.loads(output)["corrected"]) == (2, 0.1)
    assert len(saved("deployments/mimic")) == 4
    for each in saved("deployments/mimic"):
        change = np.abs(each["action"] - each["observation.angles"])[~each["is_intervention"]]
        assert (change <= np.array([0.1, 0.2]) + 1e-5).all()
    again = imitation.train(name="dagger", **{"dataset.path": ["set", "deployments/mimic"]})
    assert "24 of 60 frames are imitated" in Path(again, "log.txt").read_text()

    status, _, error = deploy(call, "env.kwargs.camera=[8,8]")
    assert status == 2 and "and this environment has 200 fps" in error
    shutil.rmtree("set")
    status, _, error = deploy(call)
    assert status == 2 and "Set env.max_action_change" in error
    assert len(saved("deployments/mimic")) == 4


def test_nothing_random_or_untrained_is_deployed_unless_asked_for(call):
    config = LIGHT | {"env": SERVO | {"max_action_change": 0.1}}
    rlplatform.run(config, name="mimic", steps=10, eval_episodes=0)  # That is within the warm-up.
    Path("robot.log").unlink()
    random = "data", "record", "random", "out", f"env.id={SERVO['id']}", "env.realtime=true"
    for status, _, error in (deploy(call), call(*random)):
        assert status == 2 and "would move the arm" in error
    assert not Path("robot.log").exists()
    assert deploy(call, "env.allow_untrained=true")[0] == 0


def test_a_recording_that_failed_in_its_first_episode_can_be_repeated():
    fail_at(3)
    with pytest.raises(ConnectionError):
        record("set", 1, LIGHT | {"env": CAMERA})
    fail_at(None)
    assert len(saved(record("set", 1, LIGHT | {"env": CAMERA}))) == 1
