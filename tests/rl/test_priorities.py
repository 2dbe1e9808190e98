import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.rl import priorities
from rlplatform.rl.priorities import Priorities, draw
from tests.rl.test_replay import filled


@pytest.fixture
def never_scans(monkeypatch):
    monkeypatch.setattr(priorities, "MOST_SCANNED", 0)


def holding(values, first=0, alpha=0.6):
    tree, rows = Priorities(len(values), alpha), range(first, first + len(values))
    tree.reserve(len(values))
    tree[np.array(rows)] = values
    return tree, rows


def as_released(values, alpha, uniform):
    """The positions that stored runs drew."""
    starts = np.flatnonzero(values)
    cumulative = (values[starts].astype(np.float64) ** alpha).cumsum()
    chosen = cumulative.searchsorted(uniform * cumulative[-1], side="right")
    return starts[chosen.clip(max=len(starts) - 1)]


def sparse(random, count):
    values = (random.lognormal(0, 3, count) * (random.random(count) < 0.7)).astype(np.float32)
    values[random.integers(count)] = 1
    return values


@given(st.integers(0, 2**32), st.sampled_from([1, 16, 17, 300, 4097]), st.sampled_from([0, 0.6, 1]))
def test_a_ring_and_a_dataset_draw_the_rows_that_stored_runs_drew(seed, count, alpha):
    random = np.random.default_rng(seed)
    stored, ring, uniform = sparse(random, 40), sparse(random, count), random.random((2, 100))
    parts = [holding(stored, -40, alpha), holding(ring, random.integers(3 * count), alpha)]
    numbers, values = np.r_[parts[0][1], parts[1][1]], np.r_[stored, ring]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(priorities, "scan", None)
        rows, mass = draw(parts, uniform)
        alone, _ = draw(parts[1:], uniform)
    expected = as_released(values, alpha, uniform)
    assert (rows == numbers[expected]).all()
    assert (mass == values[expected].astype(np.float64) ** alpha).all()
    assert (alone == numbers[40 + as_released(ring, alpha, uniform)]).all()


def edges(values):
    cumulative = (values.astype(np.float64) ** 0.6).cumsum()
    return np.r_[0, cumulative / cumulative[-1]].clip(max=1 - 2**-53)[None]


def test_a_draw_at_a_rows_very_edge_is_also_the_one_that_stored_runs_drew():
    values = sparse(np.random.default_rng(0), 300)
    part = holding(values, 1000)
    for uniform in edges(values).reshape(-1, 1, 1):
        assert draw([part], uniform)[0] - 1000 == as_released(values, 0.6, uniform)


@pytest.mark.parametrize("seed", range(5))
def test_rounding_never_draws_a_row_without_priority(never_scans, seed):
    values = np.pad(sparse(np.random.default_rng(seed), 1000), 100)
    rows, _ = draw([holding(values, 477)], edges(values))
    assert values[rows - 477].all()


def test_the_tree_depends_on_the_priorities_and_not_on_their_history(never_scans):
    random, grown = np.random.default_rng(0), Priorities(5000, 0.6)
    for size in (3, 16, 17, 250, 257, 4000, 5000):
        grown.reserve(size)
        assert grown.largest == grown[np.arange(size)].max()
        for scale in (1e20, 1):  # Small numbers would be lost in a sum that was kept running.
            grown[random.permutation(size)] = scale * sparse(random, size)
    fresh, rows = holding(values := grown[np.arange(5000)])
    assert (grown.total, grown.largest) == (fresh.total, values.max())
    np.testing.assert_equal(*(draw([(x, rows)], edges(values)) for x in (grown, fresh)))


def test_another_alpha_applies_to_the_restored_priorities():
    replay, uniform = filled([(9, False)]), filled([], alpha=0)
    replay.write({"priority": (np.array([0]), np.array([1e6]))})
    uniform.restore_rows(0, replay.read(0, replay.end))
    uniform.load_state_dict(replay.state_dict())
    shares = [(each.sample(0, 1, 5000)["row"] == 0).mean() for each in (replay, uniform)]
    assert shares == pytest.approx([1, 1 / 9], abs=0.02)


def test_having_nothing_to_draw_names_the_remedy():
    with pytest.raises(InputError, match=r"Raise replay\.capacity"):
        draw([holding(np.zeros(5))], np.zeros((1, 1)))
