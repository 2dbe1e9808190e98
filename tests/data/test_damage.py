"""Damaged datasets give the right frames, or a message with the file and the cause."""

import json
import re
import shutil
import socket
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from tests.data import files
from tests.data.files import (
    CAMERA,
    V3_EPISODES,
    V3_VIDEO,
    assert_aligned,
    numbers,
    prepared,
    report,
    shown,
)

START, STOP = (f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to"))
V2_DATA = "data/chunk-000/episode_000001.parquet"
V2_VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
V3_DATA = "data/chunk-000/file-000.parquet"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def assert_refused(root, message, bad):
    """Inspection and training both name it, and the rest trains once `bad` is left out."""
    found = report(root)
    assert any(re.search(message, warning) for warning in found.warnings), found.warnings
    assert found.bad_episodes == bad
    with pytest.raises(InputError, match=message) as refusal:
        prepared(root)
    assert_aligned(
        prepared(root, exclude=re.search(r"exclude=(.*)\.", str(refusal.value))[1]).load()
    )


def test_offsets_that_accumulate_rounding_still_give_every_frame():
    root = files.lerobot("set", lengths=[5] * 60)

    def add_up_rounded_durations(rows):
        for episode, row in enumerate(rows):
            row[START], row[STOP] = 0.17 * episode, 0.17 * (episode + 1)  # 5/30 s, rounded

    files.edit_rows(root / V3_EPISODES, add_up_rounded_durations)  # The last is 6 frames off.
    assert shown(root) == {episode: numbers(episode, 5) for episode in range(60)}
    assert shown(root, episodes="57") == {57: numbers(57, 5)}


def test_gaps_in_a_videos_clock_do_not_shift_its_episodes():
    root = files.lerobot("set", lengths=[5] * 4)
    ticks = [7 * episode + frame for episode in range(4) for frame in range(5)]
    files.write_video(root / V3_VIDEO, [n for e in range(4) for n in numbers(e, 5)], ticks=ticks)

    def follow_the_clock(rows):
        for episode, row in enumerate(rows):
            row[START], row[STOP] = 7 * episode / 30, (7 * episode + 5) / 30

    files.edit_rows(root / V3_EPISODES, follow_the_clock)
    assert shown(root) == {episode: numbers(episode, 5) for episode in range(4)}


def test_a_span_outside_its_video_names_the_episode_camera_and_file():
    root = files.lerobot("set")
    files.edit_rows(root / V3_EPISODES, lambda rows: rows[1].update({START: 90.0, STOP: 90.23}))
    assert_refused(root, f"episode 1, {CAMERA}: {V3_VIDEO} has 18 frames", [1])


def test_episodes_that_claim_the_same_frames_are_refused():
    root = files.lerobot("set", lengths=[5, 5, 5])
    files.edit_rows(root / V3_EPISODES, lambda rows: rows[2].update({START: 0.0, STOP: 5 / 30}))
    assert_refused(root, "gives to two episodes", [0, 2])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_wrong_length_is_a_warning(version):
    root = files.lerobot("set", version)
    if version == "v3.0":
        files.edit_rows(root / V3_EPISODES, lambda rows: rows[1].update(length=9))
    else:
        listing = root / "meta/episodes.jsonl"
        listing.write_text(listing.read_text().replace('"length": 7', '"length": 9'))
    (warning,) = report(root).warnings
    assert re.match(r"episode 1: meta/episodes.* length 9, and the episode has 7 rows", warning)
    assert shown(root)[2] == numbers(2, 6)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_partial_download_keeps_the_datasets_own_indices(version):
    root = files.lerobot("set", version)
    if version == "v3.0":
        files.edit_rows(root / V3_DATA, lambda rows: rows.__delitem__(slice(5, 12)))
    else:
        (root / V2_DATA).unlink()
    assert re.match("episode 1: data/.*partial download", report(root).warnings[0])
    assert shown(root) == {0: numbers(0, 5), 2: numbers(2, 6)}
    assert prepared(root, episodes="2").load()["observation/state"][0, 0] == 128
    with pytest.raises(InputError, match=r"asks for 1, and .* has episodes 0,2"):
        prepared(root, episodes="1")


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (V2_DATA, lambda data: data[:-300], "has no parquet footer"),
        (V2_DATA, lambda data: POINTER, "is a Git LFS pointer"),
        (V2_DATA, lambda data: b"", "is empty"),
        (V2_VIDEO, lambda data: POINTER, "is a Git LFS pointer"),
        (V2_VIDEO, lambda data: data[: len(data) // 2], "cannot be read as video"),
        (V2_VIDEO, lambda data: b"ffconcat version 1.0\nfile episode_000000.mp4\n", "cannot be"),
    ],
)
def test_a_file_that_is_not_whole_says_which_way(file, damage, cause):
    root = files.lerobot("set", "v2.1")
    (root / file).write_bytes(damage((root / file).read_bytes()))
    assert_refused(root, f"episode 1.*: {file} {cause}", [1])


def test_an_unfinalised_recording_says_so():
    root = files.lerobot("set")
    for name in (V3_DATA, V3_EPISODES):
        (root / name).write_bytes((root / name).read_bytes()[:-200])
    with pytest.raises(InputError, match=rf"no episodes[\s\S]*{V3_DATA} has no parquet footer"):
        report(root)


def test_a_few_bad_episodes_are_named_together_and_can_be_excluded():
    root = files.lerobot("set", "v2.1", lengths=[6] * 6)
    files.edit_rows(root / V2_DATA, lambda rows: rows[2].update({"observation.state": [np.nan, 0]}))
    (root / f"videos/chunk-001/{CAMERA}/episode_000002.mp4").unlink()
    files.write_video(root / f"videos/chunk-002/{CAMERA}/episode_000004.mp4", numbers(4, 4))
    assert_refused(root, r"episode 1, observation.state: .* NaN.* at frame 2", [1, 2, 4])
    assert_refused(root, r"episode 2, .*episode_000002.mp4 is missing", [1, 2, 4])
    assert_refused(root, r"episode 4, .*has 4 frames for the episode's 6 rows", [1, 2, 4])


@pytest.mark.parametrize("action", [[0.1], None, [0.1, np.inf]])
def test_a_bad_row_of_actions_is_named(action):
    root = files.lerobot("set")
    files.edit_rows(root / V3_DATA, lambda rows: rows[6].update(action=action))
    assert_refused(root, f"episode 1, action: {V3_DATA}", [1])


def test_a_fault_that_only_decoding_finds_is_named_before_training():
    root = files.lerobot("set", camera="binary")

    def spoil(rows):
        rows[6][CAMERA] = rows[6][CAMERA][:-40]
        rows[14][CAMERA] = files.encoded(np.zeros((20, 20, 3), np.uint8))

    files.edit_rows(root / V3_DATA, spoil)
    assert_refused(root, "episode 1, .* a picture that is damaged", [1, 2])
    assert_refused(root, r"episode 2, .* pictures of \[20, 20, 3\]", [1, 2])


def test_rows_that_were_filtered_out_leave_the_others_their_frames():
    root = files.lerobot("set", "v2.1")
    files.edit_rows(root / V2_DATA, lambda rows: rows.__delitem__(slice(2, 4)))
    assert shown(root)[1] == [64, 65, 68, 69, 70]
    assert any("matched by timestamp" in warning for warning in report(root).warnings)


@pytest.mark.parametrize("statistics", [None, "{}", '{"action": {"mean": [0]}}', "{broken"])
def test_statistics_are_optional(statistics):
    root = files.lerobot("set")
    if statistics:
        (root / "meta/stats.json").write_text(statistics)
    assert_aligned(prepared(root).load())
    assert len(report(root).warnings) == (statistics == "{broken")


def test_missing_videos_are_refused_and_the_states_can_still_be_read():
    root = files.lerobot("set")
    (root / V3_VIDEO).unlink()
    with pytest.raises(InputError, match=f"episodes 0-2, {CAMERA}: {V3_VIDEO} is missing"):
        prepared(root)
    assert list(prepared(root, observations={"top": None}).load())[-1] == "observation/state"


def test_depth_is_not_taken_for_colour():
    root = files.lerobot("set", camera="binary")
    depth = files.encoded(np.full((48, 64), 900, np.uint16))
    files.edit_rows(root / V3_DATA, lambda rows: [row.update({CAMERA: depth}) for row in rows])
    rows = prepared(root, picture_range={"top": [0, 1020]}).load()["observation/image0"]
    assert (rows.shape[1], np.unique(rows).tolist()) == (1, [225])
    video = {"dtype": "video", "shape": [48, 64, 1], "info": {"video.is_depth_map": True}}
    files.edit_json(root / "meta/info.json", features={CAMERA: video})
    with pytest.raises(InputError, match="holds depth"):
        prepared(root)


def test_a_folder_with_no_episodes_is_a_local_error(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It left the machine."))
    shutil.rmtree(files.lerobot("owner/name") / "data")
    with pytest.raises(InputError, match="owner/name has no episodes"):
        report("owner/name")


@pytest.mark.parametrize(
    ("key", "supported"),
    [("dataset.path", "a model.*LeRobot.*Minari.*D4RL"), ("init_from", "a run")],
)
def test_another_projects_policy_checkpoint_is_refused_first_with_what_is_supported(key, supported):
    Path("policy").mkdir()
    Path("policy/config.json").write_text('{"type": "act"}')
    Path("policy/model.safetensors").touch()
    settings = {"dataset.path": str(files.lerobot("set")), key: "policy"}
    with pytest.raises(InputError, match=supported):
        rlplatform.run("fowm", **settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"data_path": "../other/data/chunk-000/file-{file_index:03d}.parquet"},
        {"video_path": "/tmp/{video_key}.mp4"},
        {"video_path": "..\\other\\{video_key}.mp4"},
        {"features": {"../../other": {"dtype": "video", "shape": [48, 64, 3]}}},
    ],
)
def test_a_path_in_the_metadata_cannot_leave_the_folder(change):
    files.lerobot("other")
    files.edit_json(files.lerobot("set") / "meta/info.json", **change)
    with pytest.raises(InputError, match=r"info.json names .* outside the dataset's folder"):
        report("set")


def test_a_path_in_a_row_or_an_hdf5_link_cannot_either():
    Path("secret.png").write_bytes(files.encoded(files.picture(7)))
    root = files.lerobot("set", camera="png")
    outside = {CAMERA: {"bytes": None, "path": "../secret.png"}}
    files.edit_rows(root / V3_DATA, lambda rows: rows[6].update(outside))
    assert_refused(root, "outside the dataset's folder", [1])

    link = h5py.ExternalLink(files.d4rl("secret.h5").absolute(), "rewards")
    with pytest.raises(InputError, match="rewards as a link"):
        report(files.d4rl("set.h5", rewards=link))


@pytest.mark.parametrize(
    "change",
    [
        {"codebase_version": "v1.6"},
        {"fps": 0},
        {"fps": [30]},
        {"features": []},
        {"features": {"action": None}},
        {"data_path": "{episode_index.__class__}"},
        {"data_path": "{episode_index:999999999d}"},
        {"data_path": 7},
    ],
)
def test_nonsense_in_info_is_refused_by_name(change):
    files.edit_json(files.lerobot("set") / "meta/info.json", **change)
    with pytest.raises(InputError, match=rf"info.json has .*{next(iter(change))[:7]}"):
        report("set")


def test_sizes_and_nesting_have_limits():
    root = files.lerobot("set")
    (root / "meta/info.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="cannot be read as JSON"):
        report(root)
    with h5py.File("huge.h5", "w") as file:
        for name in ("observations", "actions"):
            file.create_dataset(name, (10**12, 1), "f4", chunks=(1000, 1))
    with pytest.raises(InputError, match="needs 1 to 1,000,000,000"):
        report("huge.h5")


@pytest.mark.parametrize(
    "make",
    [
        lambda: files.lerobot("set"),
        lambda: files.lerobot("set", "v2.1", "png"),
        lambda: files.minari("set", "hdf5", lengths=(3, 4)),
        lambda: files.minari("set", "arrow", lengths=(3, 4)),
    ],
)
def test_no_cut_or_missing_file_gives_a_traceback_or_a_wrong_frame(make):
    root, generator = make(), np.random.default_rng(0)
    for path in sorted(each for each in root.rglob("*") if each.is_file()):
        whole = path.read_bytes()
        for cut in (None, 0, *generator.integers(len(whole), size=3)):
            path.unlink() if cut is None else path.write_bytes(whole[:cut])
            try:
                json.dumps(vars(report(root)), allow_nan=False)
                assert_aligned(prepared(root).load())
            except InputError as error:
                assert str(root.absolute()) in str(error)
        path.write_bytes(whole)
    assert_aligned(prepared(root).load())


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_rows_that_were_renumbered_without_their_videos_are_refused(version):
    root = files.lerobot("set", version, lengths=[6, 9, 8, 7, 7])
    if version == "v3.0":

        def delete_the_second(rows):
            del rows[6:15]
            for row in rows[6:]:
                row["episode_index"] -= 1

        files.edit_rows(root / V3_DATA, delete_the_second)
    else:
        for old, new in pairwise(sorted(root.glob("data/*/*"))[1:]):
            new.replace(old)
    assert_refused(root, "seems to show another episode", [1, 2, 3])


def test_a_wrong_frame_rate_is_noticed():
    files.edit_json(files.lerobot("set", camera="png", fps=10) / "meta/info.json", fps=30)
    assert "gives 30 fps, and the timestamps about 10" in report("set").warnings[0]
