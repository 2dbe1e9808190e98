"""Asynchronous collection."""

import json
from itertools import count
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlplatform
from rlplatform.core.errors import InputError
from rlplatform.rl.async_collection import AsyncCollection
from rlplatform.rl.learner import Learner
from tests.helpers import TINY, rows


class Rollout(SimpleNamespace):
    __hash__ = object.__hash__


class Clockwork:
    """Collectors whose rollouts take given times, on a simulated clock."""

    def __init__(self, size, duration):
        self.size, self.duration, self.now, self.numbers = size, duration, 0, count()

    def start(self, collector):
        seeds = [next(self.numbers)]
        return Rollout(collector=collector, seeds=seeds, end=self.now + self.duration(collector))

    def first_done(self, requests):
        first = min(requests, key=lambda request: request.end)
        self.now = max(self.now, first.end) + 1
        return first


@given(st.integers(1, 5), st.integers(1, 3), st.integers(0, 99))
def test_no_rollout_is_taken_later_than_the_bound_or_twice(workers, max_age, seed):
    lengths, taken = Random(seed), []
    pool = Clockwork(workers, lambda collector: lengths.choice([0, 0, 0, 60]))
    collection = AsyncCollection(pool, max_age)
    for turn in range(20):
        collection.start_idle(pool.start, turn)
        request, began = collection.take()
        taken += request.seeds
        assert turn - began <= max_age * workers
    assert len(set(taken)) == 20


def test_a_slow_collector_holds_the_others_up_only_at_the_bound():
    pool = Clockwork(2, lambda collector: 10**3 * (collector == 0))
    collection, order = AsyncCollection(pool, 3), []
    for _ in range(6):
        collection.start_idle(pool.start, 0)
        order += collection.take()[0].seeds
    assert order == [1, 2, 3, 4, 5, 0]


@pytest.mark.integration
def test_collectors_act_while_the_learner_trains_and_the_ratio_holds(ray, monkeypatch):
    train_online, acting = Learner.train_online, []
    start_idle = AsyncCollection.start_idle
    monkeypatch.setattr(
        AsyncCollection, "start_idle", lambda self, *a: acting.append(self) or start_idle(self, *a)
    )
    under_way = []

    def counting(self, *arguments):
        under_way.append(sum(not each.calls[-1].done() for each in acting[-1]._running))
        return train_online(self, *arguments)

    monkeypatch.setattr(Learner, "train_online", counting)
    env = {"id": "tests.envs.samples:Slow", "kwargs": {"seconds": 0.005, "varied": True}}
    settings = {"asynchronous": True, "workers": 2, "env": env, "log_every": 1}
    first = rlplatform.run(TINY, runtime="ray", steps=300, **settings)
    assert min(under_way[:-1]) >= 1
    result = rlplatform.run(TINY, steps=500, **settings)
    assert result.resumed_from == first.step
    learning = [row for row in rows(result) if row["step"] >= 30]
    assert all(-1e-6 < 0.3 * row["step"] - row["total/updates"] < 1 + 1e-6 for row in learning)
    ages = [row["train/weight_age"] for row in learning[2:]]
    assert 0 < max(ages) <= 2 * 2 * 20 * 0.3 + 1
    assert json.loads(Path(result, "run.json").read_text())["status"] == "finished"


def test_a_robot_cannot_be_asynchronous():
    with pytest.raises(InputError, match="take turns"):
        rlplatform.run(TINY, asynchronous=True, env={"exclusive": True})
