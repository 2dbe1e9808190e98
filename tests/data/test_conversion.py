"""`rlplatform data convert`."""

import errno
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats import lerobot_writer
from rlplatform.data.formats.detect import open_dataset
from tests.data import files, layouts
from tests.data.test_joined import describe_feature
from tests.helpers import ROOT, snapshot

PUSHT = ROOT.parent / "shared/data/robot/pusht_human.zarr"


@pytest.fixture
def convert(call):
    def convert(*arguments):
        status, out, log = call("data", "convert", *arguments, "--json")
        assert status == 0, log
        return json.loads(out) | {"log": log}

    return convert


def content(path, **settings):
    """Each episode's columns and pictures."""
    config = DatasetConfig(path=str(path), **settings)
    with open_dataset(config) as dataset:
        return [
            each.read() | {x: np.stack(list(each.clip(x).decode())) for x in dataset.cameras}
            for each in dataset.episodes
            if config.takes(each.index)
        ]


def test_two_datasets_become_one_with_their_joints_tasks_and_rate(convert):
    files.lerobot("old", fps=20), files.lerobot("new", "v2.1", "png", lengths=(3, 4), fps=20)
    Path("new/meta/tasks.jsonl").write_text('{"task_index": 0, "task": "stack"}\n')
    describe_feature("old", "action", names=["pan", "lift"])
    describe_feature("new", "action", names=["lift", "pan"])
    files.edit_json(Path("old/meta/info.json"), robot_type="so101")
    made = convert("old", "new", "out", "dataset.exclude=1")
    report = files.report("out")
    assert (made["episodes"], made["frames"], report.fps, report.warnings) == (4, 18, 20, [])
    assert report.episodes_by_task == {"count": [0, 1], "stack": [2, 3]}
    assert report.joints == {"action": ["pan", "lift"]}
    assert json.loads(Path("out/meta/info.json").read_text())["robot_type"] == "so101"
    before = [*content("old", exclude="1"), *content("new")]
    for number, (ours, theirs) in enumerate(zip(content("out"), before, strict=True)):
        assert np.array_equal(ours["action"], theirs["action"][:, :: 1 if number < 2 else -1])
        for name in (files.CAMERA, "observation.state", "next.reward", "next.done"):
            assert np.array_equal(ours[name], theirs[name])


def test_minari_gets_lerobots_names_and_loses_only_its_final_observations(convert):
    convert(files.minari("source", lengths=(4, 3)), "out", "--fps", 5, "--task", "open")
    report, (ours, _) = files.report("out"), content("out")
    theirs = content("source")[0]
    assert (report.fps, report.tasks, report.warnings) == (5, ["open"], [])
    assert report.joints["observation.state"][3:] == ["matrix.3", "pair.0.0"]
    assert ours["observation.state"].tolist() == [[frame] * 5 for frame in range(4)]
    assert np.array_equal(ours["observation.images.image"], theirs["observations/image"][:-1])
    assert np.array_equal(ours["action"], theirs["actions"])
    assert ours["next.reward"].tolist() == [0, 1, 2, 3]
    assert ours["next.terminated"].tolist() == ours["next.done"].tolist() == [0, 0, 0, 1]
    with open_dataset(DatasetConfig(path="out")) as dataset:
        assert dataset.action_bounds == ([-2, -2], [2, 2])
        assert dataset.categories == {"observation.pair.1": (0, 2)}


def test_formats_with_other_names_are_joined_and_a_column_that_some_lack_is_left_out(convert):
    pair = np.ones((10, 2))
    files.d4rl("a.h5", observations=pair, actions=pair, terminals=[3], timeouts=[9])
    made = convert("a.h5", files.lerobot("b", camera=None), "out")
    assert made["columns"] == ["action", "next.reward", "observation.state", "next.done"]
    assert "Left out, as not every episode has good values: next.terminated" in made["log"]
    assert list(files.report("out").lengths.values()) == [4, 6, 5, 7, 6]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (layouts.buffer, "set.zarr"),
        (layouts.robomimic, "set.hdf5"),
        (layouts.aloha, "set"),
        (layouts.maniskill, "set.h5"),
    ],
)
def test_demonstrations_keep_each_picture_with_its_state_and_action(convert, write, name):
    made = convert(source := write(Path(name)), "out")
    assert not files.report("out").bad_episodes
    for number, (ours, theirs) in enumerate(zip(content("out"), content(source), strict=True)):
        shown = files.numbers(number, len(ours["action"]))
        assert np.array_equal(
            ours["action"], np.float32(theirs.get("action", theirs.get("actions")))
        )
        assert ours["observation.state"][:, 0].tolist() == shown
        assert list(map(files.number_in, ours[made["cameras"][0]])) == shown


def test_a_rate_that_is_only_assumed_is_not_passed_on_to_training(convert):
    made = convert(files.d4rl("a.h5", timeouts=[4]), "out")
    assert "--fps" in made["log"]
    assert json.loads(Path("out/meta/info.json").read_text())["fps"] == 30
    assert (files.report("out").fps, files.report("out").tasks) == (None, ["out"])


def test_colour_in_any_layout_becomes_video_and_depth_stays_an_array(convert):
    colour = np.stack([files.picture(n) for n in range(10)])
    depth = np.random.default_rng(0).random((10, 8, 8, 1), np.float32)
    seen = {"observations/rgb": colour.transpose(0, 3, 1, 2) / 255, "observations/depth": depth}
    convert(files.d4rl("a.h5", observations=None, timeouts=[], **seen), "out")
    (ours,) = content("out")
    assert files.report("out").columns["observation.images.rgb"]["codec"] == "h264"
    assert np.array_equal(ours["observation.images.rgb"], colour)
    assert np.array_equal(ours["observation.images.depth"], depth)


@pytest.mark.parametrize("width", [64, 61])
def test_lossy_videos_still_show_each_frame(convert, width):
    colour = np.stack([files.picture(n)[:, :width] for n in range(10)])
    colour[..., 0] = 4 * np.arange(width)
    convert(files.d4rl("a.h5", observations=colour, timeouts=[]), "out", "--lossy")
    ours = content("out")[0]["observation.images.camera"]
    assert 0 < np.abs(ours.astype(int) - colour).mean((1, 2, 3)).max() < 4


def test_many_episodes_fill_several_files(convert):
    convert(files.d4rl("a.h5", rows=210, timeouts=list(range(1, 210, 2))), "out")
    assert len(list(Path("out/data").rglob("*.parquet"))) == 2
    states = np.concatenate([each["observation.state"].ravel() for each in content("out")])
    assert states.tolist() == list(range(210))


def test_a_damaged_camera_is_refused_unless_it_is_left_out(call, convert):
    Path(files.lerobot("set"), files.V3_VIDEO).unlink()
    status, _, log = call("data", "convert", "set", "out")
    assert (status, Path("out").exists()) == (2, False)
    assert "dataset.observations" in log
    assert convert("set", "out", "dataset.observations.top=null")["cameras"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "slow"], "slow exists, and nothing is overwritten"),
        (["a", "a/meta/info.json"], "exists, and nothing is overwritten"),
        (["a", "a/meta/info.json/out"], "Cannot write in"),
        (["a", "s3://lab/out"], "OUT is an address"),
        (["a", "dataset.episodes=0"], "Give the new dataset's folder before settings"),
        (["a", "slow", "out"], "has a rate of 15 fps"),
        (["[a, slow: 2]", "out"], "cannot hold weights"),
        (["a", "out", "--fps", "1e9"], "Give --fps, from"),
        (["a", "out", "dataset.stride=2"], "applies to training alone"),
        (["a", "out", "dataset.observations.x=action"], "can only leave things out"),
    ],
)
def test_a_bad_request_changes_nothing(call, arguments, message):
    files.lerobot("a", camera=None), files.lerobot("slow", camera=None, fps=15)
    before = snapshot(".")
    status, _, log = call("data", "convert", *arguments)
    assert (status, snapshot("."), Path("out").exists()) == (2, before, False)
    assert message in log


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def use_out():
    Path("there/out").mkdir(exist_ok=True)
    Path("there/out/notes").write_text("mine")


@pytest.mark.parametrize(
    ("event", "status", "left"),
    [
        (fill_the_disk, 1, []),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, []),
        (use_out, 1, ["out", "notes"]),
    ],
)
def test_a_conversion_that_ends_early_leaves_nothing(call, monkeypatch, event, status, left):
    end_episode = lerobot_writer.LeRobotWriter.end_episode

    def interrupted(writer, *arguments):
        end_episode(writer, *arguments)
        assert not list(Path("there").rglob("info.json"))  # so not even SIGKILL leaves a dataset
        if writer.episodes == 2:
            event()

    monkeypatch.setattr(lerobot_writer.LeRobotWriter, "end_episode", interrupted)
    assert call("data", "convert", files.lerobot("set"), "there/out")[0] == status
    assert [each.name for each in Path("there").rglob("*")] == left


@pytest.mark.integration
@pytest.mark.skipif(not PUSHT.exists(), reason="the dataset is absent")
def test_pushts_demonstrations_survive_exactly(convert):
    convert(PUSHT, "out", "--fps", 10, "dataset.episodes=0,205")
    names = {"action": "action", "state": "observation.state", "img": "observation.images.img"}
    names["keypoint"] = "complementary_info.keypoint"
    for ours, theirs in zip(content("out"), content(PUSHT, episodes="0,205"), strict=True):
        assert all(np.array_equal(ours[new], theirs[old]) for old, new in names.items())
