import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from rlplatform import InputError
from rlplatform.data.formats.video import Decoder
from rlplatform.storage import cache, eviction
from tests.data import files
from tests.data.files import prepared

LAYOUT = {"x": ((4,), "int64")}


def counting(append):
    append("x", np.arange(4))


def entries():
    return sorted(path.parent.name for path in cache.cache_root().glob("*/*/*.npy"))


def test_video_is_decoded_once_and_in_order_wherever_the_dataset_moves(monkeypatch):
    decode, asked = Decoder.picture, []
    monkeypatch.setattr(Decoder, "picture", lambda *a: asked.append(a[2]) or decode(*a))
    first = prepared(files.lerobot("set"))
    assert asked == [0, *range(18)]  # one look at the size, and then the pass
    again = prepared(shutil.copytree("set", "copy"), reward_scale=2)
    assert asked[19:] == [0]
    assert (again.fingerprint, again.images) == (first.fingerprint, first.images)
    frames = again.load()["observation/image0"]
    assert frames.dtype == np.uint8
    assert isinstance(frames.base, np.memmap)


def test_other_files_or_other_preprocessing_get_another_entry():
    root = files.lerobot("set")
    settings = [{}, {"image_size": 16}, {"crop": {"top": [0, 0, 16, 16]}}, {"stride": 2}]
    settings += [{"crop": {"top": [1, 0, 16, 16]}}, {"exclude": "1"}]
    found = [prepared(root, **each) for each in settings]
    times = (root / files.V3_VIDEO).stat()
    files.write_video(root / files.V3_VIDEO, range(18))
    os.utime(root / files.V3_VIDEO, ns=(times.st_atime_ns, times.st_mtime_ns))
    found.append(prepared(root))
    assert len({each.images["image0"] for each in found}) == 7
    assert found[-1].fingerprint != found[0].fingerprint


def test_a_build_that_is_killed_or_interrupted_leaves_no_entry():
    program = f"""
import os, numpy
from rlplatform.storage.cache import Entry
Entry({{}}, {LAYOUT}, lambda append: (append("x", numpy.ones(2)), os.kill(os.getpid(), 9))).build()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not cache.Entry({}, LAYOUT, counting).is_complete()

    def interrupted(append):
        append("x", np.ones(2))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.Entry({}, LAYOUT, interrupted).build()
    assert entries() == []
    (entry := cache.Entry({}, LAYOUT, counting)).build()
    assert cache.load(entry.folder)["x"].tolist() == [0, 1, 2, 3]


def test_concurrent_builds_make_one_entry_once():
    builds = []

    def slowly(append):
        builds.append(time.sleep(0.2))
        counting(append)

    def build(_):
        (entry := cache.Entry({}, LAYOUT, slowly)).build()
        return cache.load(entry.folder)["x"].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(4))) == [[0, 1, 2, 3]] * 4
    assert len(builds) == len(entries()) == 1


def test_an_entry_that_was_cut_short_is_built_again():
    root = files.lerobot("set")
    prepared(root)
    os.truncate(next(cache.cache_root().glob("*/*/frames.npy")), 1000)
    files.assert_aligned(prepared(root).load())


def test_free_space_is_checked_first(monkeypatch):
    root = files.lerobot("set")
    prepared(root, image_size=8)
    before = entries()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=eviction.SPARE_BYTES))
    with pytest.raises(InputError, match=r"takes 0.27 GB.*RLPLATFORM_CACHE.*cache=compressed"):
        prepared(root)
    assert entries() == before
    assert prepared(root, image_size=8).load()  # What is there already needs no room.
