"""Baselines that only count the training plans, and never look at a video."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cache

import numpy as np


def commonest_plan(tasks: np.ndarray, plans: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """For each task in `asked`, its commonest training plan, or else the commonest overall."""
    by_task = _commonest(tasks.tolist(), plans)
    overall = _commonest([0] * len(plans), plans)[0]
    return np.array([by_task.get(task, overall) for task in asked.tolist()])


def lookup(tasks: np.ndarray, plans: np.ndarray, asked: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """An oracle: the commonest plan with the true task and `ends` [N, 2], or else `viterbi`'s."""
    known = _commonest(zip(tasks.tolist(), *plans[:, [0, -1]].T.tolist(), strict=True), plans)
    keys = zip(asked.tolist(), *ends.T.tolist(), strict=True)
    others = viterbi(tasks, plans, asked, ends)
    return np.array([known.get(key, other) for key, other in zip(keys, others, strict=True)])


def viterbi(
    tasks: np.ndarray, plans: np.ndarray, asked: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """An oracle: the likeliest path between the true ends, under the task's transition counts."""

    @cache
    def path(task: int, first: int, last: int) -> list[int]:
        own = plans[tasks == task]
        states = np.unique(np.append(own, [first, last]))
        own, (start, goal) = states.searchsorted(own), states.searchsorted([first, last])
        counts = np.full((len(states), len(states)), 1e-3)
        np.add.at(counts, (own[:, :-1], own[:, 1:]), 1)
        log_p = np.log(counts / counts.sum(1, keepdims=True))
        best, came_from = log_p[start], []
        for _ in range(plans.shape[1] - 2):
            through = best[:, None] + log_p
            best = through.max(0)
            came_from.append(through.argmax(0))
        found = [goal]
        for before in reversed(came_from):
            found.append(before[found[-1]])
        return states[[start, *found[::-1]]].tolist()

    return np.array([path(*key) for key in zip(asked.tolist(), *ends.T.tolist(), strict=True)])


def _commonest(keys: Iterable[Hashable], plans: np.ndarray) -> dict[Hashable, tuple[int, ...]]:
    """A tie goes to the plan that comes first."""
    counts: dict[Hashable, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for key, plan in zip(keys, plans.tolist(), strict=True):
        counts[key][tuple(plan)] += 1
    return {key: counter.most_common(1)[0][0] for key, counter in counts.items()}
