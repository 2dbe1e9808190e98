import csv
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlplatform.algorithms.diffusion import baselines, scores
from rlplatform.supervised.trainer import map_sharded
from tests.algorithms.diffusion.samples import REAL, data, needs_real


def on_ranks(count, work):
    """Each rank is a thread. tests/runtime has the same on Ray Train."""
    barrier, posted = threading.Barrier(count), [None] * count

    def run(rank):
        def gather(value):
            posted[rank] = value
            barrier.wait(30)
            return posted

        return work(SimpleNamespace(rank=rank, world_size=count, gather=gather))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@needs_real
@pytest.mark.parametrize(("size", "ranks"), [(1, 1), (32, 2), (256, 3), (1000, 7), (9999, 2)])
def test_the_published_predictions_score_the_same_at_any_batch_size_and_ranks(size, ranks):
    with (REAL / "crosstask_T3_predictions.csv").open() as file:
        table = np.array([row[1:] for row in list(csv.reader(file))[1:]], int)
    true, predicted = table[:, :3], torch.from_numpy(table[:, 3:, None])

    def score(context):
        found = map_sharded(predicted.__getitem__, np.arange(len(true)), size, context)
        return scores.measure(true, found.numpy())

    for figures in on_ranks(ranks, score):
        rounded = [
            round(figures[k], 2) for k in ("success_rate", "accuracy", "miou", "miou_pooled")
        ]
        assert rounded == [37.16, 64.85, 66.83, 54.14]
    if pooled := {1: 66.83, 32: 77.0, 9999: 100}.get(size):
        assert round(scores.pooled_miou(true, table[:, 3:], size), 2) == pooled


def test_the_figures_by_hand():
    true = np.array([[1, 2, 3], [1, 1, 4]])
    ranked = np.array([[[1, 0], [2, 0], [3, 0]], [[1, 0], [4, 1], [5, 0]]])
    assert scores.measure(true, ranked) == pytest.approx(
        {
            "success_rate": 50,
            "accuracy": 400 / 6,
            "top5_accuracy": 500 / 6,
            "first_accuracy": 100,
            "last_accuracy": 50,
            "miou": (100 + 200 / 3) / 2,
            "miou_pooled": 80,
        }
    )


def test_uncertainty_by_hand():
    samples, references = np.array([[0], [0], [0], [2]]), np.array([[0], [0], [1]])
    p, q = (np.exp(10 * np.array(f)) for f in ([2 / 3, 1 / 3, 0], [3 / 4, 0, 1 / 4]))
    p, q = p / p.sum(), q / q.sum()
    nll = -sum(a * math.log(b) for a, b in zip(p, q, strict=True))
    expected = [75, 200 / 3, nll, nll + sum(a * math.log(a) for a in p)]
    assert scores.uncertainty(samples, references, 3) == pytest.approx(expected)
    assert scores.uncertainty(references, references, 3)[::3] == [100, 0]


def test_the_interval_draws_videos_and_not_windows():
    video = np.arange(40).repeat(25)
    values = 100.0 * (video % 2)
    assert scores.interval(values, video) == pytest.approx((35, 65), abs=2.5)
    assert scores.interval(values, np.arange(1000)) == pytest.approx((46.9, 53.1), abs=0.5)


def test_the_baselines_by_hand():
    tasks = np.array([0, 0, 0, 0, 1])
    plans = np.array([[0, 1, 2, 3], [0, 2, 1, 3], [0, 2, 1, 3], [1, 3, 4, 5], [0, 6, 6, 3]])
    assert baselines.commonest_plan(tasks, plans, np.array([1, 0, 7])).tolist() == [
        [0, 6, 6, 3],
        [0, 2, 1, 3],
        [0, 2, 1, 3],
    ]
    found = baselines.lookup(tasks, plans, np.array([1, 0]), np.array([[0, 3], [2, 4]]))
    assert found.tolist() == [[0, 6, 6, 3], [2, 1, 3, 4]]


@pytest.mark.integration
@needs_real
@pytest.mark.parametrize(
    ("folder", "commonest", "lookup"),
    [("NIV", 14.07, 78.89), ("crosstask", 7.0, 61.92), ("coin", 17.9, 68.36)],
)
def test_the_baselines_are_within_their_ties_of_the_known_ones(folder, commonest, lookup):
    found = data(REAL / folder, **{"oracle": "ends", "dataset.validation": 0})
    windows, train, test = found.windows, found.windows_in("train"), found.windows_in("test")
    counted, true = (windows.task[train], windows.actions[train]), windows.actions[test]
    released = json.loads(next((REAL / folder).rglob("*_mlp_T3.json")).read_text())
    guesses = (
        baselines.commonest_plan(*counted, np.array([x["id"]["event_class"] for x in released])),
        baselines.lookup(*counted, windows.task[test], true[:, [0, -1]]),
    )
    rates = [100 * (guess == true).all(1).mean() for guess in guesses]
    assert rates[0] == pytest.approx(commonest, abs=0.25) and 0 <= round(rates[1] - lookup, 2) < 1
