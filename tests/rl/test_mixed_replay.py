import numpy as np
import pytest

from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.rl.replay import Episode
from tests.data import files


def mixed(balanced=True, capacity=40, horizon=3, **settings):
    """The dataset's states are below 1000, and collected ones above."""
    root = files.lerobot("set", camera=None, lengths=(5, 7, 6, 2))
    return MixedReplay(files.prepared(root, **settings), balanced, capacity, horizon, 1, 1)


def collect(replay, length=5):
    state = (1000 + replay.end + np.arange(length + 1, dtype=np.float32))[:, None].repeat(2, 1)
    replay.add([Episode({"state": state}, np.zeros((length, 2)), np.zeros(length), True)])


def first_states(batch):
    return batch["observations"]["state"][:, 0, :, 0]


@pytest.mark.parametrize("seed", range(10))
def test_windows_of_either_part_stay_within_an_episode(seed):
    generator = np.random.default_rng(seed)
    replay = mixed(capacity=int(generator.integers(12, 40)), horizon=int(generator.integers(1, 8)))
    for length in generator.integers(1, 10, size=6):
        collect(replay, length)
    demos = [0, 16, None, *generator.integers(17, size=7)][seed]
    batch = replay.sample(seed, 4, 16, demos)
    stored = first_states(batch) < 1000
    assert (stored == (batch["row"] < 0)).all()
    assert demos is None or (stored.sum(1) == demos).all()
    # The dataset has no final observations, so there its state stays as it was.
    assert (batch["unseen"] == batch["terminated"] & stored[:, None]).all()
    steps = np.diff(batch["observations"]["state"][..., 0], axis=1)
    assert (steps == batch["mask"] & ~batch["unseen"]).all()


def test_each_part_has_its_own_priorities_and_weights():
    replay = mixed()
    collect(replay)
    replay.write({"priority": (np.array([-24, 0]), np.array([1000.0, 4.0]))})
    collect(replay)  # It takes the 4, and not the 1000.
    batch = replay.sample(0, 1, 20_000, 10_000)
    row, weight = batch["row"][0], batch["weight"][0]
    assert (row == -24).mean() == pytest.approx(0.5 * 1000 / 1019, abs=0.01)
    assert (row >= 6).mean() == pytest.approx(0.5 * 20 / 28, abs=0.01)
    assert (weight[row == -24][0], weight[row == 0][0]) == pytest.approx((0.001, 0.25))


def test_without_balance_it_is_one_buffer():
    replay = mixed(balanced=False)
    replay.write({"priority": (np.array([-24]), np.array([3.0]))})
    collect(replay)
    assert (replay.sample(0, 1, 20_000)["row"] >= 0).mean() == pytest.approx(15 / 37, abs=0.01)


def test_held_out_episodes_are_neither_trained_on_nor_measured():
    replay = mixed(holdout=0.5)
    trained = first_states(replay.sample(0, 1, 2000, 2000)).ravel()
    held_out = first_states(replay.sample_held_out(0, 2000)).ravel()
    episodes = [set((states // 64).tolist()) for states in (trained, held_out)]
    assert sorted([*episodes[0], *episodes[1]]) == [0, 1, 2, 3]
    assert len(episodes[1]) == 2
    found = replay.statistics()
    assert found["state_mean"][0] == pytest.approx(np.unique(trained).mean())
    assert found["state_std"][0] == pytest.approx(np.unique(trained).std())
