"""Sound datasets in every format, and the ways in which people point at them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.data.config import DatasetConfig
from rlplatform.data.dataset import as_ranges
from rlplatform.data.formats.tables import Rows
from rlplatform.data.formats.video import Decoder, index_video
from tests.data import files
from tests.data.files import CAMERA, assert_aligned, numbers, prepared, report, shown

EXPECTED = {0: numbers(0, 5), 1: numbers(1, 7), 2: numbers(2, 6)}


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("camera", ["video", "png", "binary", "array"])
def test_lerobot_is_read_in_every_version_with_every_kind_of_camera(version, camera):
    root = files.lerobot("set", version, camera)
    found = report(root)
    assert (found.format, found.episodes, found.frames) == (f"lerobot-{version}", 3, 18)
    assert (found.cameras, found.tasks, found.warnings) == ([CAMERA], ["count"], [])
    assert found.labels["next.reward"] == {"0": 15, "1": 3}
    assert shown(root) == EXPECTED
    assert_aligned(prepared(root).load())


@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "libsvtav1"])
def test_any_frame_can_be_had_in_any_order(codec, monkeypatch):
    monkeypatch.setenv("SVT_LOG", "0")
    # Under root, SVT-AV1 gives its thread real-time priority, which later processes would inherit.
    with ThreadPoolExecutor() as apart:
        path = Path("a.mp4").absolute()
        apart.submit(files.write_video, path, range(60), codec=codec).result()
    video, decoder = index_video(path), Decoder()
    wanted = [*range(60), 59, 0, *np.random.default_rng(0).integers(60, size=60).tolist()]
    assert [files.number_in(decoder.picture(video, each)) for each in wanted] == wanted


def test_any_range_of_rows_can_be_had_in_any_order():
    path = files.lerobot("set", camera=None, lengths=[50]) / "data/chunk-000/file-000.parquet"
    rows = Rows(path, ["index"], batch=4)
    for ends in np.sort(np.random.default_rng(0).integers(51, size=(100, 2))).tolist():
        assert [x for batch in rows.take(*ends) for x in batch[0].to_pylist()] == [*range(*ends)]


def test_rows_in_any_order_keep_their_pictures():
    root = files.lerobot("set", camera="png")
    files.edit_rows(root / "data/chunk-000/file-000.parquet", np.random.default_rng(0).shuffle)
    assert shown(root) == EXPECTED
    assert_aligned(prepared(root).load())


def test_pictures_may_be_files_of_their_own_and_are_then_in_the_fingerprint():
    root = files.lerobot("set", camera="png")
    (root / "images").mkdir()

    def move_out(rows):
        for row in rows:
            (root / (name := f"images/{row['index']}.png")).write_bytes(row[CAMERA]["bytes"])
            row[CAMERA] = {"bytes": None, "path": name}

    files.edit_rows(root / "data/chunk-000/file-000.parquet", move_out)
    assert shown(root) == EXPECTED
    before = prepared(root).fingerprint
    shutil.copy(root / "images/0.png", root / "images/9.png")
    assert prepared(root).fingerprint != before


def test_a_dataset_as_people_save_it_reads_like_a_clean_one():
    root = files.lerobot("my [set] é", "v2.1")
    info, listing = root / "meta/info.json", root / "meta/episodes.jsonl"
    info.write_text(json.dumps(json.loads(info.read_text()), indent="\t"), "utf-16")
    listing.write_bytes(b"\xef\xbb\xbf" + listing.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for junk in ("._episode_000000.parquet", "episode_000000 (1).parquet", ".DS_Store"):
        (root / "data/chunk-000" / junk).write_bytes(b"junk")
    (root / "videos").rename("elsewhere")
    (root / "videos").symlink_to(Path("elsewhere").absolute())
    for path in (root, root / "meta", info):
        assert (report(path).warnings, shown(path)) == ([], EXPECTED)


@pytest.mark.parametrize("format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [True, False])
def test_minari_keeps_its_final_observation_and_drops_its_padding(format, jpeg):
    root = files.minari("set", format, jpeg)
    found = report(root)
    assert (found.format, found.frames, found.warnings) == (f"minari-{format}", 29, [])
    assert list(found.lengths) == list(range(11))  # 10 comes after 2
    assert found.columns["observations/matrix"]["shape"] == [2, 2]
    assert found.columns["actions"]["min"] == 1

    transitions = prepared(root, episodes="0-1")
    names = [(each.name, each.kind) for each in transitions.spaces.inputs]
    assert names == [
        ("image", "image"),
        ("matrix", "state"),
        ("pair/0", "state"),
        ("pair/1", "category"),
    ]
    rows = transitions.load()
    assert_aligned(rows)
    assert rows["observation/state"][:, 0].tolist() == numbers(0, 5) + numbers(1, 7)
    assert rows["observation/state"][1, -3:].tolist() == [0, 1, 0]
    assert np.flatnonzero(rows["terminated"]).tolist() == [3]
    assert not rows["unseen"].any()
    assert rows["action"][0].tolist() == [0.5, 0.5]  # within the space's bounds of ±2


def test_a_reward_from_minaris_infos_belongs_to_the_action_before_it():
    root = files.minari("set", lengths=[3])
    with h5py.File(root / "data/main_data.hdf5", "a") as file:
        file["episode_0/infos/success"] = [False, False, False, True]
    assert prepared(root, reward="success").load()["reward"].tolist() == [0, 0, 1, 0]


JUMPS = np.array([1, 2, 3, 99, 5, 6, 99, 8, 9, 99], np.float32)[:, None]


@pytest.mark.parametrize(
    ("arrays", "settings", "lengths", "terminations"),
    [
        ({"terminals": [2], "timeouts": [6]}, {}, [3, 4, 3], 1),
        ({"terminals": [2, 3], "episode_terminals": [3, 9]}, {}, [4, 6], 1),
        ({"terminals": [1]}, {"max_episode_steps": 3}, [2, 3, 3, 2], 1),
        ({"next_observations": JUMPS}, {}, [4, 3, 3], 0),
    ],
)
def test_d4rl_episodes_end_where_the_file_says(arrays, settings, lengths, terminations):
    path = files.d4rl("set.hdf5", **arrays)
    assert list(report(path, **settings).lengths.values()) == lengths
    assert prepared(path, **settings).load()["terminated"].sum() == terminations


def test_d4rl_takes_the_final_observation_from_next_observations():
    rows = prepared(files.d4rl("set.h5", next_observations=JUMPS, timeouts=[3, 6])).load()
    assert rows["observation/state"].ravel().tolist() == [0, 1, 2, 3, 99, 4, 5, 6, 99, 7, 8, 9, 99]


def test_d4rl_with_no_timeouts_needs_the_limit():
    with pytest.raises(InputError, match=r"no timeouts.*dataset\.max_episode_steps"):
        prepared(files.d4rl("set.h5"), episodes="0")


def test_a_wrong_path_gets_a_hint():
    root = files.lerobot("all/first", camera=None)
    Path("rlds").mkdir()
    Path("rlds/x-train.tfrecord-00000").touch()
    for path, hint in {
        "all": "such as .*all/first",
        "all/frist": "Did you mean first",
        root / "data": "lies inside one",
        "lerobot/pusht": "hf://lerobot/pusht",
        "rlds": "LeRobot conversion",
        "ftp://host/set": "here or at s3:// or gs://, or hf://",
        files.d4rl("other.h5", actions=None): "holds observations, rewards, terminals",
    }.items():
        with pytest.raises(InputError, match=hint):
            report(path)


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_episodes_are_chosen_alike_however_they_are_written(chosen, excluded):
    config = DatasetConfig(episodes=list(chosen), exclude=" , ".join(map(str, excluded)))
    assert config == DatasetConfig(episodes=as_ranges(chosen), exclude=as_ranges(excluded))
    assert {index for index in range(50) if config.takes(index)} == chosen - excluded
