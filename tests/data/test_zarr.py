"""The replay buffers of Diffusion Policy and UMI."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from rlplatform import InputError
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from tests.data import files, layouts
from tests.data.files import assert_aligned, numbers, prepared, report, shown

EXPECTED = {0: numbers(0, 5), 1: numbers(1, 7), 2: numbers(2, 6)}
ALL = [number for episode in EXPECTED.values() for number in episode]
REWARD = np.arange(18.0)


def opened(path):
    return open_dataset(DatasetConfig(path=str(path)))


@pytest.mark.parametrize(
    ("version", "packing"), [(2, "folder"), (3, "folder"), (2, "zip"), (3, "zipped folder")]
)
def test_a_buffer_is_read_as_a_folder_or_a_zip(version, packing):
    path = layouts.buffer("set.zarr", version=version, reward=REWARD, n_contacts=REWARD)
    if packing != "folder":
        path = shutil.make_archive("set", "zip", *([path] if packing == "zip" else [".", path]))
    found = report(path)
    assert (found.format, found.lengths, found.warnings) == ("zarr", {0: 5, 1: 7, 2: 6}, [])
    assert shown(path, "img") == EXPECTED
    transitions = prepared(path)
    assert [each.name for each in transitions.spaces.inputs] == ["img", "state"]
    assert_aligned(transitions.load())


def test_episodes_are_cut_right_wherever_the_chunks_end(monkeypatch):
    monkeypatch.setattr("rlplatform.data.formats.zarr._BLOCK_BYTES", 100)
    random = np.random.default_rng(0)
    for _ in range(6):
        lengths, chunks = random.integers(1, 9, 4), tuple(random.integers(2, 12, 2).tolist())
        options = {"state": {"chunks": chunks}}
        path = layouts.buffer("set", lengths, options=options, img=None, action=None)
        with opened(path) as dataset:
            for index in random.permutation(4):
                expected = layouts.states(numbers(index, lengths[index]), 5)
                assert np.array_equal(dataset.episodes[index].read()["state"], expected)


def test_a_run_without_the_camera_does_not_depend_on_its_chunks():
    path = layouts.buffer("set", reward=REWARD, img=layouts.pictures(ALL).astype(np.float32))
    before = prepared(path, observations={"img": None}).fingerprint
    for chunk in path.glob("data/img/[1-9]*"):
        chunk.write_bytes(b"damaged")
    assert prepared(path, observations={"img": None}).fingerprint == before
    with pytest.raises(InputError, match="cannot be read as zarr, in the chunks of data/img"):
        prepared(path)


def test_the_fingerprint_follows_the_values_and_not_the_place():
    path = layouts.buffer("set", reward=REWARD)
    fingerprints = [prepared(path).fingerprint]
    assert prepared(shutil.copytree(path, "moved")).fingerprint == fingerprints[0]
    for name in ("state", "img"):
        zarr.open_array(path / "data" / name)[17] = 7
        fingerprints.append(prepared(path).fingerprint)
    assert len(set(fingerprints)) == 3


def umi():
    pose = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_end_pose": 6}
    arrays = {f"robot0_{name}": layouts.states(ALL, size) for name, size in pose.items()}
    return layouts.buffer("umi", state=None, action=None, reward=REWARD, **arrays)


def test_umi_has_no_actions_so_each_is_the_next_pose():
    with opened(umi()) as dataset:
        assert dataset.episodes[0].read()["action"][:, 0].tolist() == [1, 2, 3, 4, 4]
        assert dataset.joints["action"][::6] == ["robot0_eef_pos.x", "robot0_gripper_width"]
    assert prepared("umi").load()["observation/state"].shape[1] == 7  # It is not told the end.


def test_jpeg_xl_is_read_and_without_its_library_only_the_camera_is_lost(monkeypatch):
    pytest.importorskip("imagecodecs")
    path = layouts.jpeg_xl("set", reward=REWARD)
    with monkeypatch.context() as patch:
        patch.setattr("rlplatform.data.formats.zarr.find_spec", lambda name: None)
        assert not prepared(path, observations={"img": None}).images
        with pytest.raises(InputError, match=r"pip install 'rlplatform\[umi\]'"):
            prepared(path)
    assert shown(path, "img") == EXPECTED


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "place", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}]
)
def test_nothing_is_unpickled(place):
    path = layouts.buffer("set", options={"state": {"compressors": None}})
    files.edit_json(path / "data/state/.zarray", **place)
    (path / "data/state/0.0").write_bytes(pickle.dumps(Touch()))
    assert "pickle" in report(path).warnings[0]
    assert not Path("unpickled").exists()


def resized(name, **changes):
    return lambda path: files.edit_json(path / name / ".zarray", **changes)


def removed(name):
    return lambda path: (path / name).unlink()


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (removed("data/state/2.0"), "episode 1, state: .*lacks chunks"),
        (removed("data/img/4.0.0.0"), "episode 2, img: .*lacks chunks"),
        (removed("data/state/.zarray"), "has no header for data/state"),
        (resized("data/state", shape=[16, 5]), "16 rows of state, and its episodes end at 18"),
        (resized("data/state", shape=[20, 5]), "2 rows after the last episode"),
        (resized("data/state", chunks=[2**30, 5]), "chunks of over 1 GB"),
        (resized("data/state", compressor={"id": "unheard-of"}), "unheard-of"),
        (lambda path: (path / "data/state/4.0").write_text("cut"), "episode 2: .*cannot be read"),
    ],
)
def test_damage_is_named(damage, warning):
    damage(path := layouts.buffer("set"))
    assert re.search(warning, report(path).warnings[0])


def test_what_cannot_be_cut_into_episodes_is_refused():
    path = layouts.buffer("set")
    zarr.open_array(path / "meta/episode_ends")[:] = layouts.LENGTHS
    with pytest.raises(InputError, match="not its length"):
        report(path)
    zarr.open_array(path / "meta/episode_ends")[:] = 5, 12, 10**15
    with pytest.raises(InputError, match="its episodes end at 1000000000000000"):
        report(path)
    (path / "meta/episode_ends/0").unlink()
    with pytest.raises(InputError, match="lacks chunks of meta/episode_ends"):
        report(path)
    (path / "meta/episode_ends/.zarray").unlink()
    with pytest.raises(InputError, match="with its hidden files"):
        report(path)


def test_a_zip_that_was_cut_short_is_refused():
    path = layouts.zipped(layouts.buffer("set"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read as a zip"):
        report(path)


@pytest.mark.parametrize("given", ["all", "all/set.zarr/data"])
def test_a_path_near_a_buffer_leads_to_it(given):
    layouts.buffer("all/set.zarr", img=None)
    with pytest.raises(InputError, match=r"[Gg]ive .*all/set\.zarr\."):
        report(given)
