"""The three public layouts: real labels where they are present, and generated features."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.algorithms.diffusion.data import features as reader
from rlplatform.algorithms.diffusion.data.procedures import AnnotatedVideo, Step
from rlplatform.algorithms.diffusion.data.windows import build_windows
from rlplatform.algorithms.diffusion.examples import Observations, batch_indices
from tests.algorithms.diffusion.samples import (
    REAL,
    STEPS,
    annotations,
    data,
    features,
    needs_real,
    public,
    write,
    write_features,
)

LABELS = {"oracle": "ends", "dataset.validation": 0}
COUNTS = {
    "NIV": {3: (698, 270), 4: (599, 229)},
    "crosstask": {3: (10942, 4583), 4: (9271, 3901), 5: (7789, 3296), 6: (6548, 2805)},
    "coin": {3: (15538, 6379), 4: (12270, 5022)},
}
# These videos' CSV files count seconds at another frame rate than their window files do.
CLOCKS = {"repot_0003": 25 / 30, "repot_0008": 25 / 30, "repot_0010": 25 / 30}
CLOCKS |= {"repot_0019": 24 / 30, "repot_0021": 24 / 30, "repot_0004": 24 / 25}


@pytest.mark.integration
@needs_real
@pytest.mark.parametrize(("folder", "horizon"), [(k, t) for k in COUNTS for t in COUNTS[k]])
def test_windows_have_the_papers_counts_and_equal_the_released_files(folder, horizon):
    found = data(REAL / folder, horizon=horizon, **LABELS)
    windows, names = found.windows, list(found.parts)
    assert (len(found.windows_in("train")), len(found.windows_in("test"))) == COUNTS[folder][
        horizon
    ]
    sizes = {"NIV": (48, 5), "crosstask": (105, 18), "coin": (778, 180)}
    assert found.sizes[1:3] == sizes[folder]
    for file in (REAL / folder).rglob(f"*_split_T{horizon}.json"):
        released = [each["id"] for each in json.loads(file.read_text())]
        chosen, ranges = (
            found.windows_in(file.name.partition("_")[0]),
            [x["legal_range"] for x in released],
        )
        video, ours, theirs = windows.video[chosen], windows.spans[chosen], np.array(ranges)
        assert [names[each] for each in video] == [Path(x["feature"]).stem for x in released]
        assert windows.task[chosen].tolist() == [x["task_id"] for x in released]
        assert np.array_equal(windows.actions[chosen], theirs[..., 2])
        # An end may be cut at L − 1, which is then the latest time that the video has.
        latest = np.zeros(len(names), int)
        np.maximum.at(latest, video, theirs[..., 1].max(1))
        clock = np.array([CLOCKS.get(name, 1) for name in names])[video, None, None]
        ours = ours * clock
        ours[..., 1] = np.minimum(ours[..., 1], latest[video, None])
        assert (abs(ours - theirs[..., :2]) <= (clock != 1)).all()


@pytest.mark.integration
@needs_real
@pytest.mark.parametrize("name", ["niv", "crosstask", "coin"])
def test_the_released_window_files_and_embeddings_are_read_from_the_datasets_parent(name):
    settings = LABELS | {"dataset.name": name, "noise.mask": "multi"}
    built = data(REAL, **settings)
    read = data(REAL, **settings | {"dataset.windows": "released"})
    assert np.array_equal(built.windows.actions, read.windows.actions)
    assert not np.array_equal(built.windows.spans, read.windows.spans)
    assert read.embeddings.shape == (read.sizes.actions, 512)


@pytest.mark.parametrize("kind", ["niv", "crosstask", "coin"])
def test_each_layout_gives_the_same_windows_observations_and_embeddings(kind):
    found = data(public(kind), **{"noise.mask": "single"})
    assert (found.tasks, found.steps, tuple(found.sizes)) == (
        ["Tea", "Toast"],
        STEPS,
        (3, 8, 2, 48),
    )
    assert Counter(found.parts.values()) == {"train": 14, "validation": 2, "test": 8}
    assert found.windows.actions[:4].tolist() == [[1, 0, 2], [0, 2, 3], [4, 5, 6], [5, 6, 7]]
    rows = features(list(annotations())[1][2], seed=1)
    start, goal = Observations(found)(np.array([3]))
    assert np.array_equal(start[0], rows[4:7].ravel()) and np.array_equal(
        goal[0], rows[13:].ravel()
    )
    assert np.allclose(found.embeddings, np.random.default_rng(0).normal(size=(8, 12)))


def test_pickles_are_read_once_into_a_mapped_table(monkeypatch):
    first = data(root := public("coin"))
    monkeypatch.setattr(reader, "read_numpy", None)
    assert data(root).fingerprint == first.fingerprint
    assert isinstance(first.table.open().base.base, np.memmap)


def test_videos_are_dropped_by_the_papers_rules(caplog):
    steps = next(annotations())[2]  # The last runs from 12.4 to 14.6.
    for kind, file, kept, dropped in [
        ("crosstask", "processed_data/700_-v_0.npy", 13, 12),
        ("coin", "full_npy/Tea_0_v0.npy", 15, 14),
        ("niv", "processed_data/v0.npy", 2, None),
    ]:
        root = public(kind)
        write_features(root / file, steps, length=kept)
        assert data(root).windows.spans[1, -1].tolist() == [12, kept - 1]
        if dropped:
            write_features(root / file, steps, length=dropped)
            assert 0 not in data(root).windows.video and "left out" in caplog.text
        (root / file).unlink()
        assert len(data(root).windows.video) == 46 and "1 of 24 videos have no" in caplog.text


def test_base_features_niv_with_no_csvs_and_no_taxonomy():
    root = public("crosstask")
    (root / "crosstask_features").mkdir()
    for video, _, steps in annotations():
        np.save(root / f"crosstask_features/-v_{video}.npy", features(steps, 0, width=5))
    (root / "crosstask_taxonomy_105.json").unlink()
    found = data(root / "crosstask_release", **{"dataset.features": "crosstask_features"})
    assert found.sizes == (3, 8, 2, 15) and found.steps[7] == "step 7"
    before = data(root := public("niv")).fingerprint
    shutil.rmtree(root / "csvs")
    assert data(root).fingerprint == before


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("processed_data/v3.npy", {"frames_features": np.zeros((0, 16))}, "v3.npy is empty"),
        ("processed_data/v3.npy", np.full((20, 16), np.nan), "v3.npy holds NaN"),
        ("processed_data/v3.npy", np.full((20, 16), 1e300), "v3.npy holds NaN"),
        ("processed_data/v3.npy", np.ones((20, 5)), "v3.npy has 5 features a second"),
        ("processed_data/v3.npy", np.ones(20), r"v3.npy has the shape \[20\]"),
        ("processed_data/v3.npy", {"features": 1}, "v3.npy has no frames_features"),
        ("processed_data/v3.npy", Path("x"), "v3.npy is a pickle that calls 'pathlib"),
        ("processed_data/v3.npy", b"\x80\x04junk", "v3.npy cannot be read"),
        ("niv_act_embeddings.pickle", {0: np.ones(3)}, "there are 8 steps"),
        ("csvs/v3.csv", "SLISE,1,2", "has the step 'SLISE'.*nearest is slice"),
        ("csvs/v3.csv", "SLICE,1,nan", "v3.csv cannot be read.*from 1 to nan"),
        ("test30.json", '[{"feature": "v0.npy", "task_id": 0}]', "list 'v0' 2 times"),
        ("test30.json", '[{"feature": "v20.npy"}]', "test30.json needs 'task_id'"),
        ("test30.json", '[{"feature": "nope.npy", "task_id": 0}]', "nope.csv is missing"),
        ("train70.json", "[" * 100_000, "train70.json cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_by_name(file, content, message):
    root = public("niv")
    write(root / file, content if isinstance(content, str | bytes) else pickle.dumps(content))
    with pytest.raises(InputError, match=message):
        data(root, **{"noise.mask": "single"})


def test_a_wrong_folder_is_refused_with_the_remedy():
    shutil.rmtree(public("niv") / "processed_data")
    public("coin")
    for path, settings, message in [
        ("niv", {}, "no features in .*diffusion-oracle needs none"),
        ("niv", {"dataset.name": "coin"}, "holds niv, not coin"),
        (".", {}, "holds coin and niv, so name one"),
        ("coin", {"dataset.windows": "released"}, "There is no .*train_split_T3.json"),
        ("coin/full_npy", {}, "is not a dataset of procedures"),
        ("nowhere", {}, "there is nothing at"),
    ]:
        with pytest.raises(InputError, match=message):
            data(path, **settings)


def test_validation_is_whole_videos_of_every_task_whatever_the_runs_seed():
    root, share = public("coin"), {"dataset.validation": 0.25}
    parts = data(root, **share).parts
    held = [name for name, part in parts.items() if part == "validation"]
    assert Counter(name[:3] for name in held) == {"Tea": 2, "Toa": 2}
    assert data(root, seed=5, **share).parts == parts
    assert data(root, **share | {"dataset.split_seed": 1}).parts != parts


TIMES = st.floats(0, 30)


@given(st.lists(st.tuples(TIMES, TIMES), max_size=8), st.integers(2, 6), st.integers(1, 30))
def test_windows_slide_pad_and_read_rows_of_their_own_video(times, horizon, length):
    steps = [Step(min(pair), max(pair), action) for action, pair in enumerate(times)]
    lengths = np.array([7, length])
    found = build_windows(
        [AnnotatedVideo("none", 0, []), AnnotatedVideo("v", 0, steps)], horizon, lengths
    )
    assert len(found.video) == (max(1, len(steps) - horizon + 1) if steps else 0)
    for first, (plan, *rows) in enumerate(zip(found.actions, *found.rows(lengths), strict=True)):
        padding = max(0, horizon - len(steps))
        assert plan.tolist() == [max(0, first + i - padding) for i in range(horizon)]
        s, e = int(steps[plan[0]].start), max(2, min(np.ceil(steps[plan[-1]].end), length - 1))
        seconds = list(range(7, 7 + length)) + [6 + length] * (3 - length)
        assert rows[0].tolist() == (seconds[s : s + 3] if s + 3 <= length else seconds[-3:])
        assert rows[1].tolist() == seconds[int(e) - 2 : int(e) + 1]


@given(st.integers(1, 40), st.integers(1, 100), st.integers(0, 5))
def test_every_pass_is_a_fresh_shuffle_even_if_a_batch_is_larger_than_the_data(count, size, seed):
    drawn = np.concatenate([batch_indices(step, size, count, seed) for step in range(3 * count)])
    passes = drawn.reshape(-1, count)
    assert (np.sort(passes) == np.arange(count)).all()
    assert count < 10 or len(np.unique(passes, axis=0)) > 2
