import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.experiment.local_worker import LocalWorker
from rlplatform.rl.replay import Episode, Replay, load_replay, save_replay
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store

episodes = st.lists(st.tuples(st.integers(1, 50), st.booleans()), min_size=1, max_size=8)


def episode(number, length, terminated=False):
    """Every value says which episode and which time it is from."""
    time = np.arange(length + 1)
    state = np.stack([np.full(length + 1, number), time], 1).astype(np.float32)
    image = state.astype(np.uint8).reshape(-1, 2, 1, 1)
    return Episode({"state": state, "image0": image}, state[:-1], time[:-1] + 0.5, terminated)


def filled(shapes, capacity=1000, horizon=3, frames=1, alpha=0.6):
    replay = Replay(capacity, horizon, alpha, 0.4, frames)
    for number, shape in enumerate(shapes):
        replay.add([episode(number, *shape)])
    return replay


@given(episodes, st.integers(32, 120), st.integers(1, 5), st.integers(1, 4))
def test_a_window_is_consecutive_and_stays_in_its_episode(shapes, capacity, horizon, frames):
    replay = filled(shapes, capacity, horizon, frames)
    chunk = replay.sample(seed=0, batches=2, size=16)
    assert chunk["row"].min() >= sum(length + 1 for length, _ in shapes) - capacity
    for k, b in np.ndindex(2, 16):
        state = chunk["observations"]["state"][k, :, b]
        number, start = state[0].astype(int)
        length, terminated = shapes[number]
        time, real = start + np.arange(horizon), start + np.arange(horizon) < length
        assert real[0]
        assert (chunk["mask"][k, :, b] == real).all()
        assert state.tolist() == [[number, min(start + t, length)] for t in range(horizon + 1)]
        assert (chunk["action"][k, real, b] == state[:-1][real]).all()
        assert (chunk["reward"][k, real, b] == time[real] + 0.5).all()
        assert (chunk["terminated"][k, :, b] == ((time == length - 1) & terminated)).all()
        stack = np.arange(start - frames + 1, start + horizon + 1).clip(0, length)
        images = chunk["observations"]["image0"][k, :, b, :, 0, 0]
        assert images.tolist() == [[number, t] for t in stack]


def test_draws_and_weights_follow_the_priorities():
    replay, priority = filled([(4, False)]), np.array([1, 2, 4, 8], np.float32)
    replay.write({"priority": (np.arange(4), priority)})
    chunk = replay.sample(seed=0, batches=1, size=100_000)
    P = priority**0.6 / (priority**0.6).sum()
    np.testing.assert_allclose(np.bincount(chunk["row"][0]) / 100_000, P, atol=0.005)
    weight = (4 * P) ** -0.4
    np.testing.assert_allclose(chunk["weight"][0], (weight / weight.max())[chunk["row"][0]], 1e-5)


def test_uniform_replay_still_skips_the_rows_that_start_no_window():
    chunk = filled([(2, True), (2, False)], alpha=0).sample(seed=0, batches=1, size=200)
    assert set(chunk["row"][0]) == {0, 1, 3, 4}
    assert (chunk["weight"] == 1).all()


def test_new_data_gets_the_largest_current_priority():
    replay = filled([(2, False)])
    assert replay.state_dict()["priority"].tolist() == [1, 1, 0]
    replay.write({"priority": (np.arange(2), np.array([0.25, 0.5]))})
    replay.add([episode(1, 1)])
    assert replay.state_dict()["priority"].tolist() == [0.25, 0.5, 0, 0.5, 0]


def test_statistics_leave_out_the_padding():
    found = filled([(2, False)]).statistics()
    assert (found["reward_rms"], found["reward_max"]) == (np.sqrt((0.25 + 2.25) / 2), 1.5)
    assert found["state_mean"].tolist() == [0, 1]


def test_a_restored_buffer_samples_alike_and_no_row_is_written_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("rlplatform.rl.replay.SHARD_BYTES", 400)
    run, random = Store.open(tmp_path), np.random.default_rng(0)
    run.write_json("attempts/0001-aa.json", {})
    writer = checkpoint_manager.CheckpointWriter(run, "0001-aa", None, keep=2)
    replay, listed, written = Replay(64, 3, 0.6, 0.4, 2), [], set()
    for step in range(25):
        replay.add([episode(step, random.integers(1, 40)) for _ in range(random.integers(4))])
        if replay.end:
            replay.write(
                {"priority": (replay.sample(step, 1, 8)["row"][0], random.random(8) + 0.1)}
            )
        checkpoint = writer.begin(step)
        listed = save_replay(LocalWorker(lambda held: held, replay), checkpoint, listed)
        writer.commit(checkpoint, {"best": None, "metrics": {}})
        written |= set(listed)

        twin = Replay(64, 3, 0.6, 0.4, 2)
        assert (
            load_replay(LocalWorker(lambda held: held, twin), checkpoint_manager.last(run))
            == listed
        )
        if replay.end:
            np.testing.assert_equal(twin.sample(1, 2, 32), replay.sample(1, 2, 32))
    stored = [row for start, stop, _ in written for row in range(start, stop)]
    assert len(stored) == len(set(stored)) > 10 * 64 / 2
    assert len(run.names("replay")) < len(written) / 3  # Shards that no checkpoint needs are gone.
