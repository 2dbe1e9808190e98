"""Episodes that arrive in pieces are replayed as if they had arrived whole."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.rl.replay import Episode, Replay
from tests.rl.test_replay import episode

EXTRAS = {"mean": (2,)}


def whole(number, length, terminated=False, unseen=False):
    plain = episode(number, length, terminated)
    return replace(plain, extras={"mean": -plain.actions}, number=number, final_unseen=unseen)


def piece(of, start, stop, ended=False):
    return Episode(
        {key: x[start : stop + 1] for key, x in of.observations.items()},
        of.actions[start:stop],
        of.rewards[start:stop],
        of.terminated and start < stop == len(of),
        {key: x[start:stop] for key, x in of.extras.items()},
        of.number,
        ended,
        of.final_unseen,
    )


def by_start(replay):
    """Every window, by its episode and time. Where the rows lie is left out."""
    chunk = replay.sample(0, 1, 20 * (replay.end - replay.first))
    arrays = chunk.pop("observations") | chunk.pop("extras") | chunk
    keys = arrays.keys() - {"row", "rows", "weight"}
    _, unique = np.unique(chunk["row"][0], return_index=True)
    found = {
        tuple(arrays["state"][0, 0, b].tolist()): {k: arrays[k][0, :, b].tolist() for k in keys}
        for b in unique
    }
    assert len(found) == len(unique)  # No transition starts two windows.
    return found


def restored(replay):
    twin = Replay(replay.capacity, replay.horizon, 0, 0, replay.frames, EXTRAS)
    if replay.end:
        twin.restore_rows(replay.first, replay.read(replay.first, replay.end))
    twin.load_state_dict(replay.state_dict())
    return twin


@given(st.integers(0, 2**32), st.sampled_from([24, 50, 500]), st.integers(1, 5), st.integers(1, 4))
def test_interleaved_pieces_give_the_windows_of_whole_episodes(seed, capacity, horizon, frames):
    random = np.random.default_rng(seed)
    episodes = [whole(n, random.integers(1, 14), *random.random(2) < 0.5) for n in range(5)]
    replay, arrived, stored = Replay(capacity, horizon, 0, 0, frames, EXTRAS), [0] * 5, []
    for _ in range(random.integers(1, 7)):
        pieces = []
        for n in random.integers(5, size=random.integers(1, 9)):
            start, length = arrived[n], len(episodes[n])
            arrived[n] = stop = min(start + random.choice([1, 1, 2, 5]), length)
            # An episode that is cut short may say so only in a further piece, with no decision.
            ended = stop == length and (episodes[n].terminated or start == stop)
            pieces.append(piece(episodes[n], start, stop, ended))
            stored += [(n, t, t < stop) for t in range(start, stop + 1) if start < stop]
        replay.add(pieces)
        replay = restored(replay) if random.random() < 0.3 else replay

    reference = Replay(500, horizon, 0, 0, frames, EXTRAS)
    reference.add(
        [piece(each, 0, stop, True) for each, stop in zip(episodes, arrived, strict=True)]
    )
    held = {(n, t) for n, t, decided in stored[-capacity:] if decided}
    expected = {
        (n, t): window
        for (n, t), window in by_start(reference).items()
        if (n, t) in held and (n, max(0, t - frames + 1)) in held
    }
    if expected:
        assert by_start(replay) == expected
    assert np.count_nonzero(replay.state_dict()["priority"]) == len(expected)
    if not replay.first:
        for key, value in reference.statistics().items():
            np.testing.assert_allclose(replay.statistics()[key], value, atol=1e-12)


def test_extras_are_written_across_pieces_and_an_unseen_end_is_marked():
    replay, long = Replay(32, 3, 0, 0, 1, EXTRAS), whole(0, 3, terminated=True, unseen=True)
    replay.add([piece(long, 0, 1), whole(1, 1, terminated=True), piece(long, 1, 3, True)])
    chunk = replay.sample(0, 1, 64)
    b = np.flatnonzero(chunk["row"][0] == 0)[0]
    assert chunk["rows"][0, :, b].tolist() == [0, 4, 5]
    assert (chunk["unseen"] == (chunk["rows"] == 5)).all()
    replay.write({"extra/mean": (chunk["rows"][0, :, b], np.full((3, 2), 7))})
    assert by_start(replay)[0, 1]["mean"][:2] == [[7, 7], [7, 7]]


def test_abandoned_episodes_are_forgotten_and_those_in_play_are_not(monkeypatch):
    monkeypatch.setattr("rlplatform.rl.replay.MOST_OPEN", 4)
    replay, long = Replay(100, 20, 0, 0, 1, EXTRAS), whole(0, 20)
    for t in range(20):
        replay.add([piece(long, t, t + 1), piece(whole(t + 1, 2), 0, 1)])
    assert len(replay.state_dict()["open"]) == 4
    assert all(by_start(replay)[0, 0]["mask"])


def test_a_termination_without_its_decision_is_refused():
    with pytest.raises(ValueError, match="piece that has its decision"):
        Replay(32, 1, 0, 0).add([replace(piece(whole(0, 1), 1, 1, True), terminated=True)])
