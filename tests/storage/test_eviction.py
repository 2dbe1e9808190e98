"""The cache keeps each episode once, and stays within its bound."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import psutil
import pytest

from rlplatform import InputError
from rlplatform.algorithms.classifier.experiment import RewardClassifier
from rlplatform.data import frames
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.rl.inputs import open_task
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.storage import cache, eviction, parts
from tests.algorithms.classifier import samples
from tests.data import files
from tests.data.files import CAMERA, assert_aligned, prepared
from tests.helpers import tdmpc_config

MB = 10**6
CLOCK = count(10**9)


@pytest.fixture
def decoded(monkeypatch):
    """The episodes whose pictures are decoded."""
    pictures, found = frames.CameraFrames.pictures, []
    monkeypatch.setattr(
        frames.CameraFrames, "pictures", lambda *a: found.append(a[1]) or pictures(*a)
    )
    return found


def built(name):
    """An entry of one megabyte, which was used after those before it."""
    layout = {"x": ((MB,), "uint8")}
    entry = cache.Entry({"name": name}, layout, lambda append: append("x", np.zeros(MB)), name)
    entry.build()
    os.utime(entry.folder, (when := next(CLOCK), when))
    return entry


def held():
    return [item.about() for item in eviction.items()]


def numbered(numbers, made):
    """Part n has two rows of the number n."""

    def make(missing):
        made.extend(numbers[each] for each in missing)
        return ((each, np.full((2, 1), numbers[each])) for each in missing)

    layout = {"x": ((2 * len(numbers), 1), "int64")}
    entry = parts.PartedEntry({"of": numbers}, layout, "", [(n, 2) for n in numbers], make, "")
    entry.build()
    return entry.parts


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_another_selection_decodes_and_stores_nothing_twice(version, decoded):
    root = files.lerobot("set", version, lengths=[5, 7, 6, 4])
    for settings in (
        {"episodes": "1,3"},
        {"exclude": "2"},
        {},
        {"exclude": "1"},
        {"episodes": "3"},
    ):
        found = prepared(root, **settings)
        assert_aligned(found.load())
    assert decoded == [1, 3, 0, 2]
    assert sum(len(np.load(x)) for x in cache.cache_root().glob("*/*/frames.npy")) == 22 + 4
    batch = MixedReplay(prepared(root), True, 8, 2, 0.6, 0.4).sample(0, 1, 16, 16)["observations"]
    assert_aligned({f"observation/{k}": x.reshape(48, *x.shape[3:]) for k, x in batch.items()})


def test_sound_episodes_are_not_decoded_again_once_a_damaged_one_is_left_out(decoded):
    root = files.lerobot("set", camera="binary")
    files.edit_rows(root / "data/chunk-000/file-000.parquet", lambda x: x[7].update({CAMERA: b"?"}))
    for _ in range(2):
        with pytest.raises(InputError, match="exclude=1"):
            prepared(root)
    assert_aligned(prepared(root, exclude="1").load())
    assert decoded == [0, 1, 2, 1]


def test_episodes_of_one_number_and_length_but_other_rows_are_told_apart():
    pictures = np.arange(12, dtype=np.uint8)[:, None, None] + np.full((8, 8), 9, np.uint8)
    path = files.d4rl("set.h5", 12, observations=pictures, terminals=[4])
    for limit, first in ((2, 5), (3, 8)):  # In both, it is episode 3.
        rows = prepared(path, max_episode_steps=limit, exclude="0-2,4-9", stride=limit - 1).load()
        assert rows["observation/image0"][0, 0, 0, 0] == 9 + first


def test_an_entry_of_the_first_release_is_used_and_serves_other_selections(decoded):
    """The key, the layout and the record are written as that release wrote them."""
    root = files.lerobot("set", camera="png", lengths=[2, 3])
    expected = np.array(prepared(root).load()["observation/image0"])
    shutil.rmtree(eviction.entries_folder())
    data = cache.file_digest(root / "data/chunk-000/file-000.parquet")
    rows = [(0, cache.digest([0, 1, 1])), (1, cache.digest([0, 1, 2, 2]))]
    source = cache.digest([[0, "", data], [1, "", data]])
    key = {"camera": CAMERA, "source": source, "rows": cache.digest(rows), "crop": None}
    folder = cache.cache_root() / "v1" / cache.digest([key, {"frames": (expected.shape, "uint8")}])
    folder.mkdir()
    np.save(folder / "frames.npy", expected)
    status = (folder / "frames.npy").stat()
    record = {"format_version": 1, "key": key}
    record["files"] = {"frames": [status.st_size, status.st_mtime_ns]}
    (folder / "entry.json").write_text(json.dumps(record))
    decoded.clear()
    assert_aligned(prepared(root).load())
    assert_aligned(prepared(root, episodes="1").load())
    assert (decoded, "frames" in held()) == ([], True)


def test_any_number_of_parts_and_builds_needs_few_open_files():
    made, before = [], psutil.Process().num_fds()
    for last in range(100, 100 + parts.MOST_PACKS + 2):
        rows = numbered(list(range(last)), made)
    rows = rows.load()
    assert psutil.Process().num_fds() - before <= parts.MOST_PACKS
    assert made == list(range(last))
    assert np.array_equal(rows[:].ravel(), np.arange(last).repeat(2))
    assert rows.take(np.array([[-1], [2]]), axis=0).tolist() == [[[last - 1]], [[1]]]
    assert numbered([7, 101, 7], made).load()[::2].ravel().tolist() == [7, 101, 7]


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setenv("RLPLATFORM_CACHE_GB", "0.0035")
    for name in "abcad":
        built(name)
    assert held() == ["c", "a", "d"]


def test_unused_entries_make_room_on_a_full_disk(monkeypatch):
    built("a"), built("b")
    monkeypatch.setattr(eviction, "_free_bytes", lambda: eviction.SPARE_BYTES + 9)
    eviction.require_free_bytes(MB)
    built("c")
    assert held() == ["b", "c"]


def test_what_is_in_use_stays_even_beyond_the_bound(monkeypatch, caplog, call):
    monkeypatch.setenv("RLPLATFORM_CACHE_GB", "0")
    with eviction.holding():
        built("a"), built("b")
        assert "Removed 0 of 2" in call("data", "cache", "--clear")[1]
    assert (sorted(held()), caplog.text.count("raise RLPLATFORM_CACHE_GB")) == (["a", "b"], 1)
    built("c")
    assert held() == ["c"]


def test_a_run_holds_its_data_for_as_long_as_its_inputs_are_open():
    root = files.lerobot("set", camera="png")
    prepared(root, episodes="1")
    config = tdmpc_config(**{"env.id": None, "dataset.path": str(root), "offline_steps": 1})
    with open_task(config, StartInfo("train", None)) as inputs:
        assert len(eviction.remove(eviction.items())) == 1  # the states of the other selection
        assert_aligned(inputs.dataset.load())
    eviction.remove(eviction.items())
    assert held() == []


def test_a_classifier_holds_its_frames_too():
    samples.dataset()
    config = resolve("classifier-cnn", samples.QUICK).config
    with RewardClassifier.open_inputs(config, StartInfo("train", None)):
        assert eviction.items() and not eviction.remove(eviction.items())


@pytest.mark.integration
def test_another_process_holds_its_entries_until_it_is_killed(call):
    program = f"""
import pathlib
from rlplatform.storage import eviction
with eviction.holding():
    eviction.hold(pathlib.Path({str(built("a").folder)!r}))
    print(flush=True)
    input()
"""
    built("b")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        left = json.loads(call("data", "cache", "--clear", "--json")[1])["entries"]
        process.kill()
    assert [(each["about"], each["in_use"]) for each in left] == [("a", True)]
    assert json.loads(call("data", "cache", "--clear", "--json")[1])["entries"] == []


def test_the_command_lists_entries_and_clears_those_that_are_named(call, monkeypatch):
    assert "holds 0.0 MB" in call("data", "cache", "--clear")[1]
    first = built("first").folder.name
    prepared(files.lerobot("set", camera="png"))
    (mine := cache.cache_root() / "v1/notes.txt").touch()
    text = call("data", "cache")[1]
    assert f"48×64 frames of {CAMERA} in " in text and "50.0 GB" in text
    status, _, error = call("data", "cache", "--clear", first[:8], "nothing")
    assert (status, "No entries" in error, "first" in held()) == (2, True, True)
    found = json.loads(call("data", "cache", "--clear", first[:8], "--json")[1])
    assert (found["removed"], len(found["entries"])) == ([first], 3)
    assert found["bytes"] == sum(each["bytes"] for each in found["entries"]) > 18 * 48 * 64 * 3
    call("data", "cache", "--clear")
    assert (held(), mine.exists(), list(cache.cache_root().rglob("*.npy"))) == ([], True, [])
    monkeypatch.setenv("RLPLATFORM_CACHE_GB", "lots")
    assert "RLPLATFORM_CACHE_GB is 'lots'" in call("data", "cache")[2]
