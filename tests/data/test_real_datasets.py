"""Other people's datasets, against figures computed apart from this project.

They are not distributed with it, and these tests skip without them.
"""

import json
import math
import re
from itertools import islice

import pytest

from rlplatform import InputError
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.inspection import inspect
from tests.data.files import prepared
from tests.helpers import ROOT

FOLDER = ROOT.parent / "shared/data/robot"
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the datasets are absent")
WARNINGS = {
    "d4rl_style_cartpole": ["terminals inside episodes", "actions are discrete"],
    "d4rl_style_pendulum": [],
    "derived_image_v21": [],
    "derived_image_v30": [],
    "g1_av1_v21": ["episodes 0,3,6-99: .* is absent"],
    "gr00t_picknplace_v20": ["egoview/episode_000000.mp4 is missing", "paired by position"],
    "hilserl_gamepad_v30": [],
    "minari_door_human": ["limits episodes to 200 steps"],
    "rebot_state_v30": ["one episode"],
    "rm75_success_v30": ["success is always 0"],
    "so101_cloth_v21": ["episodes 5-24", "paired by position", "stored as float64"],
    "so101_novideo_v30": ["front/chunk-000/file-000.mp4 is missing"],
    "studio_image_v21": ["stored as float64"],
}


@pytest.mark.parametrize("name", WARNINGS)
def test_the_figures_and_the_warnings(name):
    facts = json.loads((FOLDER / "facts.json").read_text())[name]
    config = DatasetConfig(path=str(FOLDER / name))
    found = inspect(config, decode=False)

    def assert_sum(column, expected, rows=found.frames):
        each = found.columns[column]
        total = each["mean"] * rows * math.prod(each["shape"])
        assert total == pytest.approx(expected, rel=1e-7, abs=1e-3)

    assert bool(found.warnings) == bool(WARNINGS[name])
    for pattern in WARNINGS[name]:
        assert re.search(pattern, "\n".join(found.warnings))
    lengths = list(found.lengths.values())
    if "keys" in facts:
        for column, (shape, _, total) in facts["keys"].items():
            if shape:
                assert [found.frames, *found.columns[column]["shape"]] == shape
                assert_sum(column, total)
        assert [sum(lengths[: n + 1]) - 1 for n in range(5)] == facts[
            "first_ends_episode_terminals"
        ]
    elif "reward_sum" in facts:
        assert lengths == facts["lengths"]
        assert_sum("actions", facts["action_sum"])
        assert_sum("rewards", facts["reward_sum"])
        assert_sum("truncations", facts["truncations"])
        assert_sum("infos/success", facts["success_sum"], found.frames + found.episodes)
    else:
        assert {str(index): n for index, n in found.lengths.items()} == facts["lengths"]
        assert (found.format, found.fps) == (f"lerobot-{facts['version']}", facts["fps"])
        assert_sum("action", facts["action_sum"])
        for column, label in facts["labels"].items():
            assert found.labels[column].get("1", 0) == label["nonzero"]

    cameras = {key: each for key, each in facts.get("cameras", {}).items() if each != "no files"}
    assert set(found.cameras) == set(cameras)
    with open_dataset(config) as dataset:
        episodes = {episode.index: episode for episode in dataset.episodes}
        for camera, expected in cameras.items():
            for place, mean in expected["mean_pixel"].items():
                episode, frame = map(int, re.findall(r"\d+", place))
                picture = next(islice(episodes[episode].clip(camera).decode(), frame, None))
                assert list(picture.shape[:2]) == expected["size"]
                assert picture.mean() == pytest.approx(mean, abs=0.5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("d4rl_style_cartpole", "actions are discrete"),
        ("rebot_state_v30", "no reward"),
        ("rm75_success_v30", "dataset.reward=success"),
        ("so101_novideo_v30", "file-000.mp4 is missing"),
    ],
)
def test_those_that_cannot_be_trained_on_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        prepared(FOLDER / name)


@pytest.mark.integration
def test_every_success_of_a_real_recording_survives_as_a_termination():
    rows = prepared(FOLDER / "hilserl_gamepad_v30", image_size=16).load()
    assert rows["terminated"].sum() == rows["reward"][rows["terminated"]].sum() == 29
    assert (rows["remaining"] > 0).sum() == 1417 - 1  # Episode 0 ran out of time.


def test_the_demonstrations_of_pusht_have_their_known_figures():
    config = DatasetConfig(path=str(FOLDER / "pusht_human.zarr"))
    found = inspect(config, decode=False)
    assert (found.episodes, found.frames, found.warnings) == (206, 25650, [])
    means = [found.columns[name]["mean"] for name in ("action", "state")]
    assert means == pytest.approx([261.114366, 208.620015], abs=1e-3)
    with open_dataset(config) as dataset:
        first = next(dataset.episodes[0].clip("img").decode())
    assert (first.shape, first.mean()) == ((96, 96, 3), pytest.approx(249.051, abs=1e-3))
