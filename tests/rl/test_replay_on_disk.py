import errno
import os
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from rlplatform.core import machine
from rlplatform.core.errors import Failure
from rlplatform.rl.replay import Episode, Replay
from rlplatform.rl.ring import PictureSpace

ROW = 3 * 37 * 41  # bytes, which are not a whole number of pages


@pytest.fixture(autouse=True)
def on_a_disk(monkeypatch):
    """The tests' own folder may be in memory."""
    monkeypatch.setattr(machine, "is_in_memory", lambda folder: folder.name == "shm")


def limited(rows, capacity=100, folder="pictures"):
    return Replay(capacity, 2, 0.6, 0.4, 3, None, PictureSpace(rows * 2 * ROW, Path(folder)))


def noise(seed, length):
    pixels = np.random.default_rng(seed).integers(256, size=(2, length + 1, 3, 37, 41), dtype="u1")
    cameras = {"image0": pixels[0], "image1": pixels[1]}
    return Episode(cameras, np.zeros((length, 1)), np.arange(length), False)


def mapped_files():
    folder = str(Path("pictures").absolute())
    return [each for each in psutil.Process().memory_maps() if each.path.startswith(folder)]


@pytest.mark.parametrize("rows_in_memory", [0, 30])
def test_pictures_on_disk_are_drawn_and_restored_as_those_in_memory_are(rows_in_memory):
    replay, reference = limited(rows_in_memory), Replay(100, 2, 0.6, 0.4, 3)
    for seed, length in enumerate([9, 9, 25, 40, 30, 130, 7]):
        for each in (replay, reference):
            each.add([noise(seed, length)])
        assert Path("pictures").exists() == (replay.end > rows_in_memory)
        restored = limited(rows_in_memory)
        restored.restore_rows(replay.first, replay.read(replay.first, replay.end))
        restored.load_state_dict(replay.state_dict())
        for each in (replay, restored):
            np.testing.assert_equal(each.sample(seed, 2, 8), reference.sample(seed, 2, 8))


def test_memory_is_taken_neither_for_pictures_on_disk_nor_for_rows_that_are_not_filled():
    replay, episode = limited(100, capacity=10**12), noise(0, 49)
    tracemalloc.start()
    for _ in range(40):
        replay.add([episode])
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50 * 2 * ROW and peak < 200 * 2 * ROW < replay.end * 2 * ROW / 9


@pytest.mark.skipif(not psutil.LINUX, reason="It lists a process's memory maps.")
def test_the_files_have_no_name_that_a_killed_run_would_leave_and_closing_frees_them():
    replay, descriptors = limited(0), psutil.Process().num_fds()
    replay.add([noise(0, 5)])
    assert len(mapped_files()) == 2 and not list(Path("pictures").iterdir())
    replay.close()
    assert not mapped_files() and psutil.Process().num_fds() <= descriptors


def test_a_full_disk_is_an_error_that_names_the_key(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    replay = limited(0)
    replay.add([noise(0, 5)])
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(Failure, match=r"No space left on device\. Set replay\.folder"):
        replay.add([noise(1, 5)])


def test_a_folder_in_memory_is_no_place_for_pictures_beyond_memory():
    with pytest.raises(Failure, match="itself in memory"):
        limited(0, folder="shm").add([noise(0, 5)])
