"""Windows of demonstrations, and the coordinates that the network sees them in."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rlplatform.algorithms.imitation.coordinates import Conventions, Coordinates, nearest_turn
from rlplatform.algorithms.imitation.windows import Demonstrations, Windows

EPISODES = st.lists(
    st.tuples(st.integers(1, 9), st.sampled_from([0.25, 1.0, 3.0]), st.booleans()), max_size=5
).map(lambda some: [*some, (4, 1.0, False)])


def windows_of(episodes, history=1, chunk=1):
    """Each row's state is its number, and its action is minus that."""
    lengths, weights, held_out = map(np.array, zip(*episodes, strict=True))
    numbers, rows = np.arange(len(lengths)), np.arange(lengths.sum(), dtype=np.float32)[:, None]
    data = Demonstrations(None, (), numbers, lengths, numbers, weights, held_out)
    with patch("rlplatform.storage.cache.load", lambda table: {"state": rows, "action": -rows}):
        return Windows(data, history, chunk), numbers.repeat(lengths)


@settings(max_examples=40)
@given(EPISODES, st.integers(1, 4), st.integers(1, 12))
def test_a_window_never_leaves_its_episode(episodes, history, chunk):
    windows, episode = windows_of(episodes, history, chunk)
    batch = windows.batch(np.arange(len(episode)))
    for row in range(len(episode)):
        first, last = np.flatnonzero(episode == episode[row])[[0, -1]]
        past, future = range(row - history + 1, row + 1), range(row, row + chunk)
        assert batch["states"][row, :, 0].tolist() == [max(each, first) for each in past]
        assert batch["chunks"][row, :, 0].tolist() == [-min(each, last) for each in future]
        assert batch["real"][row].tolist() == [each <= last for each in future]
        assert batch["task"][row] == episode[row]
        assert windows.previous_actions(np.array([row])) == -max(row - 1, first)


@settings(max_examples=40)
@given(EPISODES)
def test_rows_are_drawn_by_their_weights_and_never_from_held_out_episodes(episodes):
    windows, episode = windows_of(episodes)
    expected = np.array([weight * (not held_out) for _, weight, held_out in episodes])[episode]
    counts = np.bincount(windows.training_rows(np.linspace(0, 1, 4000)), minlength=len(episode))
    assert counts == pytest.approx(4000 * expected / expected.sum(), abs=2)
    assert not counts[expected == 0].any()


@settings(max_examples=30)
@given(
    st.sets(st.integers(0, 3)).map(sorted).map(tuple),
    st.sets(st.integers(0, 2)).map(sorted).map(tuple),
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from(["deviation", "range"]),
)
def test_decoding_undoes_encoding(state_angles, action_angles, origins, scaling):
    torch.manual_seed(0)
    states, chunks = 5 * torch.randn(50, 2, 4), 5 * torch.randn(50, 6, 3)
    coordinates = Coordinates(Conventions(state_angles, action_angles, origins), (2, 4), (6, 3))
    coordinates.fit(states, chunks, scaling)
    encoded = coordinates.encode_chunks(chunks, states)
    decoded = nearest_turn(coordinates.decode_chunks(encoded, states), chunks, action_angles)
    assert_close(decoded, chunks, atol=1e-4, rtol=0)
    for x in (encoded, coordinates.encode_states(states)):
        size = x.abs().amax(0) if scaling == "range" else x.std(0, correction=0)
        assert_close(size, torch.ones_like(size))


def test_a_whole_turn_and_a_move_of_the_origin_change_nothing():
    torch.manual_seed(0)
    states, chunks = torch.randn(9, 2, 2), torch.randn(9, 4, 2)
    coordinates = Coordinates(Conventions((1,), (1,), (0,)), (2, 2), (4, 2))
    turn, move = torch.tensor([0, math.tau]), torch.tensor([7.0, 0])
    assert_close(coordinates.encode_states(states + turn), coordinates.encode_states(states))
    moved = coordinates.encode_chunks(chunks + move - turn, states + move)
    assert_close(moved, coordinates.encode_chunks(chunks, states))


def test_a_joint_that_never_moved_is_ignored_and_kept_still():
    coordinates = Coordinates(Conventions(), (1, 1), (2, 1))
    coordinates.fit(torch.full((5, 1, 1), 2048.1), torch.full((5, 2, 1), 0.3), "deviation")
    assert coordinates.encode_states(torch.full((1, 1, 1), 2049.0)) == 0
    assert_close(coordinates.decode_chunks(torch.randn(1, 2, 1), None), torch.full((1, 2, 1), 0.3))
