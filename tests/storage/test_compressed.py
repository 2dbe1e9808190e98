"""A compressed cache gives the right pictures in any order, and keeps none of them in memory."""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from rlplatform import InputError
from rlplatform.algorithms.classifier.examples import open_examples
from rlplatform.algorithms.classifier.sampling import hash_episodes
from rlplatform.algorithms.classifier.setup import open_training_data
from rlplatform.data import frames
from rlplatform.data.config import SourceConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.stats import DatasetStats
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.storage import cache, compressed, eviction, parts
from tests.algorithms.classifier import samples
from tests.data import files
from tests.data.files import CAMERA, assert_aligned, prepared

STORED = Path(__file__).parent / "compressed_v1"


def scene(part, count, sides=(21, 33)):
    """Synthetic waves that drift, [count, 3, h, w]. No two pictures or channels are alike."""
    t, c, y, x = np.ogrid[:count, :3, : sides[0], : sides[1]]
    return (128 + 100 * np.sin(x / 7 + y / (5 + part) + 0.6 * t + 2 * c + part)).astype(np.uint8)


def built(counts, codec, piece=3, made=None, sides=(21, 33)):
    """`counts` has each part's number of pictures."""
    chosen = list(counts.items())

    def make(numbers):
        for number in numbers:
            pictures = scene(*chosen[number], sides)
            (made if made is not None else []).append(chosen[number][0])
            yield from ((number, pictures[i : i + piece]) for i in range(0, len(pictures), piece))

    layout = {"frames": ((sum(counts.values()), 3, *sides), "uint8")}
    described = [(each, each[1]) for each in chosen]
    entry = parts.PartedEntry({"of": chosen}, layout, "", described, make, "", codec=codec)
    entry.build()
    return entry.parts


def error(found, expected):
    """The mean error of the worst picture, out of 255."""
    return np.abs(found.astype(int) - expected).mean((-3, -2, -1)).max(initial=0)


def cached(path, camera, **settings):
    config = SourceConfig(path=str(path), **settings)
    with open_dataset(config) as dataset:
        source = frames.CameraFrames(DatasetStats(dataset, config), camera, cache.file_digest)
        image, kept = source.as_input(None), {e: np.arange(n) for e, n in source.counts.items()}
        (entry := source.entry(image, image.picture_shape[1:], kept)).build()
    return entry


def arrays(name, pictures):
    return files.d4rl("set.h5", len(pictures), observations=None, timeouts=[5], **{name: pictures})


@pytest.mark.parametrize(("codec", "tolerance"), [("h264", 4), ("zlib", 0)])
@pytest.mark.parametrize("seed", range(4))
def test_any_rows_in_any_order_are_the_pictures_that_were_stored(codec, tolerance, seed):
    generator = np.random.default_rng(seed)
    counts, sides = dict(enumerate([1, *generator.integers(1, 14, 4).tolist()])), (8 + seed, 33)
    built({1: counts[1], 3: counts[3]}, codec, sides=sides)  # So there are two packs.
    stored = pickle.loads(pickle.dumps(built(counts, codec, sides=sides))).load()
    whole = stored[:]
    assert (whole.shape, whole.dtype) == (stored.shape, np.uint8)
    assert error(whole, np.concatenate([scene(*x, sides) for x in counts.items()])) <= tolerance
    for shape in ((), (0,), (1,), (40,), (5, 3)):
        rows = generator.integers(-len(whole), len(whole), shape)
        assert np.array_equal(stored[rows], whole[rows])


def test_a_part_is_the_same_however_it_came_into_the_cache(monkeypatch):
    counts, made = {0: 9, 1: 6, 2: 5, 3: 7}, []
    together = built(counts, "h264").load()[:]
    shutil.rmtree(eviction.entries_folder())
    monkeypatch.setattr(parts, "MOST_PACKS", 2)
    for part in (2, 0, 1):
        built({part: counts[part]}, "h264", piece=1, made=made)
    merged = built(counts, "h264", made=made)
    assert (made, len({pack for pack, _ in merged.places.values()})) == ([2, 0, 1, 3], 2)
    assert np.array_equal(merged.load()[:], together)


@pytest.mark.parametrize(("codec", "tolerance"), [("h264", 4), ("zlib", 0)])
def test_a_pack_of_version_1_still_opens(codec, tolerance):
    pack = compressed.CompressedPack(STORED / codec)
    assert error(pack.take(np.arange(6), axis=0), scene(0, 6, (8, 9))) <= tolerance


@pytest.mark.parametrize("codec", ["h264", "zlib"])
def test_damaged_packets_are_reported(codec):
    stored = built({0: 6}, codec)
    np.load(next(cache.cache_root().glob("*/*/packets.npy")), mmap_mode="r+")[:] = 0
    with pytest.raises(InputError, match="data cache --clear"):
        stored.load()[5]


def test_transitions_from_compressed_video_line_up_with_their_states():
    root = files.lerobot("set")
    assert_aligned(prepared(root, cache="compressed", episodes="1").load())
    found = prepared(root, cache="Compressed")
    assert not list(cache.cache_root().glob("*/*/frames.npy"))
    batch = MixedReplay(found, True, 8, 2, 0.6, 0.4).sample(0, 1, 16, 16)["observations"]
    assert_aligned({f"observation/{k}": x.reshape(48, *x.shape[3:]) for k, x in batch.items()})


def test_sound_episodes_are_kept_when_another_is_damaged(monkeypatch):
    monkeypatch.setattr(frames.CameraFrames, "_is_in_colour", lambda *_: True)
    monkeypatch.setattr(frames, "_BATCH_BYTES", 1)
    root = files.lerobot("set", camera="binary", lengths=[5, 20, 6])
    files.edit_rows(root / samples.DATA, lambda rows: rows[22].update({CAMERA: b"?"}))
    with pytest.raises(InputError, match="exclude=1"):
        prepared(root, cache="compressed")
    monkeypatch.setattr(frames.CameraFrames, "pictures", None)
    assert_aligned(prepared(root, cache="compressed", exclude="1").load())


def test_auto_shares_the_raw_cache_up_to_a_size_and_compresses_beyond_it(monkeypatch):
    root, size = files.lerobot("set"), 18 * 48 * 64 * 3
    monkeypatch.setattr(frames, "MOST_RAW_BYTES", size)
    raw, auto = cached(root, CAMERA), cached(root, CAMERA, cache="auto")
    assert auto.parts.places == raw.parts.places
    assert np.array_equal(auto.parts.load()[[17, 0, 3]], raw.parts.load()[[17, 0, 3]])
    monkeypatch.setattr(frames, "MOST_RAW_BYTES", size - 1)
    assert [cached(root, CAMERA, cache=x).codec for x in ("raw", "auto")] == [None, "h264"]


COLOUR = scene(0, 6).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("name", "pictures", "exact"),
    [
        ("top", COLOUR, False),
        ("top", COLOUR * (np.arange(6) > 2).astype(np.uint8)[:, None, None, None], False),
        ("top", COLOUR[..., :1], True),
        ("top", COLOUR[..., [0, 0, 0]], True),
        ("top", COLOUR[..., [0, 1, 2, 0]], True),
        ("top", COLOUR[..., :1].astype(np.uint16) * 40, True),
        ("top_depth", COLOUR, True),
        ("top_seg", COLOUR, True),
    ],
)
def test_only_colour_photographs_are_changed(name, pictures, exact):
    path = arrays(camera := f"observations/{name}", pictures)
    raw, small = (cached(path, camera, cache=x).parts.load()[:] for x in ("raw", "compressed"))
    assert np.array_equal(raw, small) == exact
    assert error(small, raw) < 4


@pytest.mark.skipif(sys.platform != "linux", reason="It lists the process's memory maps.")
@pytest.mark.parametrize("setting", ["raw", "auto", "compressed"])
def test_only_the_raw_setting_maps_pictures_into_memory(setting):
    process, entry = psutil.Process(), cached(files.lerobot("set"), CAMERA, cache=setting)
    before, stored = process.num_fds(), entry.parts.load()
    assert files.number_in(stored[6].transpose(1, 2, 0)) == 65
    maps = [x for x in process.memory_maps() if x.path.startswith(str(cache.cache_root()))]
    assert bool(maps) == (setting == "raw")
    del stored
    assert process.num_fds() <= before


def classifier_config(setting, **more):
    overrides = samples.QUICK | {"dataset.cache": setting} | more
    return resolve("classifier-cnn", overrides).config


def test_a_classifier_recognises_its_episodes_however_they_are_cached():
    files.lerobot("set", lengths=[5, 19, 11])
    hashes = []
    for setting in ("raw", "compressed"):
        with open_examples(classifier_config(setting)) as (examples, entries):
            for entry in entries:
                entry.build()
        hashes.append(hash_episodes(examples))
    assert (entries[0].codec, len(hashes[0])) == ("h264", 3)
    assert hashes[0] == hashes[1]


@pytest.mark.integration
def test_features_of_compressed_frames_are_near_those_of_raw_ones():
    files.lerobot("set", lengths=[9] * 6)
    found = []
    for setting in ("raw", "compressed"):
        config = classifier_config(setting, **{"model.backbone": samples.backbone()})
        found.append(open_training_data(config, StartInfo("train", None)).embeddings.plain[0])
    raw, small = (each.load()[:] for each in found)
    assert 0 < np.abs(small - raw).mean() < 0.2 * raw.std(0).mean()
