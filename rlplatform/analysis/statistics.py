"""Statistics for few runs, as `rliable` (Agarwal et al., 2021) defines them.

Scores come as one array for each task, with that task's runs on the last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Scores = Sequence[np.ndarray]
RESAMPLES = 5000


def iqm(values: Any) -> Any:
    """The interquartile mean over the last axis: without the lowest and the highest quarter."""
    ordered = np.sort(values)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


def pooled_iqm(scores: Scores) -> Any:
    return iqm(np.concatenate(scores, -1))


def improvement(ours: Scores, theirs: Scores) -> Any:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts half."""
    signs = (np.sign(x[..., None] - y[..., None, :]) for x, y in zip(ours, theirs, strict=True))
    return np.mean([(each.mean((-2, -1)) + 1) / 2 for each in signs], 0)


def interval(statistic: Callable[..., Any], *methods: Scores) -> tuple[float, float]:
    """A 95% percentile bootstrap interval. Each method's runs are resampled within each task."""
    generator, values = np.random.default_rng(0), []
    for _ in range(RESAMPLES // 100):
        drawn = ([generator.choice(runs, (100, len(runs))) for runs in each] for each in methods)
        values.append(statistic(*drawn))
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
