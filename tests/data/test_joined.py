"""Several datasets read as one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rlplatform.core.errors import InputError
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.inspection import inspect
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.rl.replay import Episode
from rlplatform.rl.transitions import prepare_transitions
from tests.data import files

ROWS = "data/chunk-000/file-000.parquet"


def states(name, **settings):
    return str(files.lerobot(name, **{"camera": None} | settings))


def prepared(*path, expected=None, **settings):
    config = DatasetConfig(path=list(path), **{"holdout": 0} | settings)
    return prepare_transitions(config, None, None, 0, expected=expected)


def describe_feature(root, name, **feature):
    file = Path(root, "meta/info.json")
    features = json.loads(file.read_text())["features"]
    files.edit_json(file, features=features | {name: features.get(name, {}) | feature})


def test_episodes_are_numbered_through_with_their_weights_and_tasks():
    old, new = states("old"), states("new", version="v2.1", lengths=(3, 4, 2, 8))
    Path("new/meta/tasks.jsonl").write_text('{"task_index": 0, "task": "stack"}\n')
    Path("new/meta/episodes.jsonl").unlink()
    listed = [{"path": old, "exclude": "1"}, {"path": new, "weight": 3, "episodes": "1,3"}]
    with open_dataset(DatasetConfig(path=listed)) as dataset:
        found = [(e.index, e.frames, e.weight, e.task) for e in dataset.episodes]
    assert found == [(0, 5, 1, "count"), (2, 6, 1, "count"), (4, 4, 3, "stack"), (6, 8, 3, "stack")]
    assert (dataset.tasks, dataset.fps) == (["count", "stack"], 30)
    assert inspect(DatasetConfig(path=listed, exclude="2,6")).lengths == {0: 5, 4: 4}


def test_pictures_stay_with_their_rows_across_formats():
    old, new = states("old", camera="video"), states("new", camera="png", lengths=(4, 3))
    rows = prepared(old, new).load()
    files.assert_aligned(rows)
    assert len(rows["reward"]) == sum(len(prepared(each).load()["reward"]) for each in (old, new))


def test_a_fault_is_named_by_the_number_that_leaves_it_out():
    old, new = states("old"), states("new", version="v2.1")
    Path("new/data/chunk-000/episode_000001.parquet").write_bytes(b"")
    with pytest.raises(InputError, match=r"episode_000001.*\n.*dataset.exclude=4\.$"):
        prepared(old, new)
    assert prepared(old, new, exclude="4").lengths == (5, 7, 6, 5, 6)
    assert prepared(old, {"path": new, "exclude": "1"}).lengths == (5, 7, 6, 5, 6)


def test_other_rates_are_refused_unless_one_is_given():
    old, slow, close = states("old"), states("slow", fps=15), states("close", fps=29.97)
    with pytest.raises(InputError, match=r"slow has a rate of 15 fps, and .*old has 30 fps"):
        prepared(old, slow)
    assert prepared(old, slow, fps=20).spaces.pace == (20, 1)
    assert prepared(old, close).spaces.pace == (30, 1)
    assert prepared(old, slow, episodes="3-5").spaces.pace == (15, 1)


def test_the_same_joints_in_another_order_are_rearranged():
    old, new = states("old"), states("new")
    describe_feature(old, "observation.state", names=["pan", "lift"])
    as_stored = prepared(old, new).load()["observation/state"]
    describe_feature(new, "observation.state", names=["lift", "pan"])
    first, second = np.split(prepared(old, new).load()["observation/state"], 2)
    assert np.array_equal(first, as_stored[: len(first)])
    assert np.array_equal(second, first[:, ::-1])


def test_other_joints_are_named():
    old, new = states("old"), states("new")
    describe_feature(old, "action", names=["pan", "lift"])
    describe_feature(new, "action", names=["pan", "grip"])
    with pytest.raises(InputError, match=r"new has the joints pan, grip, and .*old has pan, lift"):
        prepared(old, new)


def test_another_number_of_joints_is_named_once():
    old, new = states("old"), states("new", lengths=(2,) * 5)
    files.edit_rows(Path(new, ROWS), lambda rows: [row["action"].append(0) for row in rows])
    with pytest.raises(InputError, match=r"new has the shape \[3\], and .*old has \[2\]") as error:
        prepared(old, new)
    assert str(error.value).count("action:") == 1


def test_other_columns_are_named():
    with pytest.raises(InputError, match=r"b\.h5 lacks this column, which .*old has. Only it has"):
        prepared(states("old"), str(files.d4rl("b.h5", timeouts=[4])))


def test_a_camera_that_one_lacks_is_named_and_may_be_left_out():
    old, new = states("old"), states("new", camera="png")
    with pytest.raises(InputError, match=r"images.top: .*old lacks this camera, which .*new has"):
        prepared(old, new)
    assert not prepared(old, new, observations={"top": None}).images


def test_pictures_of_another_size_are_named():
    def pictures(name, side):
        array = np.zeros((10, side, side, 3), np.uint8)
        return str(files.d4rl(name, observations=array, timeouts=[4]))

    with pytest.raises(InputError, match=r"\[16, 16, 3\], and .*a\.h5 has uint8 \[8, 8, 3\]"):
        prepared(pictures("a.h5", 8), pictures("b.h5", 16))


def test_an_episode_may_be_listed_only_once():
    old = states("old")
    with pytest.raises(InputError, match=r"Episode 1 of .*old would be read twice"):
        prepared(old, {"path": old, "episodes": "1"})
    parts = {"path": old, "exclude": "1"}, {"path": old, "episodes": "1", "weight": 5}
    assert prepared(*parts).weights == (1, 1, 5)


def test_paths_with_only_a_comma_between_them_get_a_hint():
    with pytest.raises(InputError, match=r"Write several as 'dataset.path=\[old, new\]'"):
        files.prepared(f"{states('old')},{states('new')}")


def test_the_fingerprint_survives_a_move_but_not_another_order():
    old, new = states("old"), states("new", lengths=(4, 3))
    known = prepared(old, new).fingerprint
    shutil.move(new, "moved")
    assert prepared(old, {"path": "moved", "weight": 2}).fingerprint == known
    with pytest.raises(InputError, match="has the fingerprint"):
        prepared("moved", old, expected=known)


@pytest.mark.parametrize("seed", range(3))
def test_replay_draws_by_weight_times_priority_and_corrects_only_the_priority(seed):
    generator = np.random.default_rng(seed)
    lengths, weights = generator.integers(2, 6, (3, 2)), generator.uniform(0.2, 5, 3)
    listed = [
        {"path": states(f"set{k}", lengths=lengths[k].tolist()), "weight": weights[k]}
        for k in range(3)
    ]
    dataset = prepared(*listed)
    replay, resumed = (MixedReplay(dataset, True, 40, 2, 0.5, 1) for _ in range(2))
    weight = np.repeat(weights, lengths.sum(1) + 2)
    starts = np.concatenate([np.arange(count + 1) < count for count in lengths.ravel()])
    rows, priority = np.arange(-len(weight), 0), generator.uniform(1, 9, len(weight)) * starts
    replay.write({"priority": (rows, priority)})
    resumed.load_state_dict(replay.state_dict())

    batch = replay.sample(seed, 1, 20_000, 20_000)
    row, mass = batch["row"][0], weight * priority**0.5
    assert (row == rows[:, None]).mean(1) == pytest.approx(mass / mass.sum(), abs=0.012)
    correction = priority[row] ** -0.5
    assert batch["weight"][0] == pytest.approx(correction / correction.max(), rel=1e-4)
    assert np.array_equal(resumed.sample(seed, 1, 20_000, 20_000)["row"][0], row)


def test_weights_leave_collected_episodes_their_share():
    dataset = prepared(states("old"), {"path": states("new"), "weight": 100})
    replay = MixedReplay(dataset, False, 40, 2, 1, 1)
    state = np.zeros((13, 2), np.float32)
    replay.add([Episode({"state": state}, np.zeros((12, 2)), np.zeros(12), True)])
    batch = replay.sample(0, 1, 20_000)
    assert (batch["row"] >= 0).mean() == pytest.approx(12 / (12 + 36), abs=0.01)
    assert batch["weight"] == pytest.approx(1)
