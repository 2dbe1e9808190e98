"""The papers' metrics, in percent. Each takes all windows at once, so ranks cannot affect it."""

import numpy as np
from scipy.special import log_softmax

POOLED = 256  # windows in a batch of the pooled mIoU, as the papers evaluate
RESAMPLES = 2000


def by_window(true: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """Each window's own metrics [N], from plans [N, T]."""
    right = true == predicted
    pairs = zip(true.tolist(), predicted.tolist(), strict=True)
    return {
        "success_rate": 100.0 * right.all(1),
        "accuracy": 100 * right.mean(1),
        "first_accuracy": 100.0 * right[:, 0],
        "last_accuracy": 100.0 * right[:, -1],
        "miou": np.array([_iou(set(one), set(other)) for one, other in pairs]),
    }


def measure(true: np.ndarray, ranked: np.ndarray) -> dict[str, float]:
    """`ranked` [N, T, ≤5] has each position's highest-scoring actions, the prediction first."""
    metrics = {name: float(x.mean()) for name, x in by_window(true, ranked[..., 0]).items()}
    return metrics | {
        "top5_accuracy": 100 * float((ranked == true[..., None]).any(2).mean()),
        "miou_pooled": pooled_miou(true, ranked[..., 0]),
    }


def pooled_miou(true: np.ndarray, predicted: np.ndarray, size: int = POOLED) -> float:
    """The papers' mIoU1, which pools the actions of a batch and therefore depends on `size`."""
    batches = [slice(start, start + size) for start in range(0, len(true), size)]
    values = [_iou(set(true[each].flat), set(predicted[each].flat)) for each in batches]
    return float(np.average(values, weights=[len(true[each]) for each in batches]))


def interval(values: np.ndarray, video: np.ndarray) -> tuple[float, float]:
    """A 95% bootstrap interval of the mean. It resamples videos, because windows overlap."""
    member = np.unique(video, return_inverse=True)[1]
    sums, counts = np.bincount(member, values), np.bincount(member)
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    low, high = np.percentile([sums[d].sum() / counts[d].sum() for d in draws], [2.5, 97.5])
    return float(low), float(high)


UNCERTAINTY = ("mode_precision", "mode_recall", "nll", "kl")


def uncertainty(samples: np.ndarray, references: np.ndarray, actions: int) -> list[float]:
    """One window's `UNCERTAINTY` metrics: its samples [S, T] against the true plans [R, T]."""
    drawn, known = (list(map(tuple, plans.tolist())) for plans in (samples, references))
    distinct_drawn, distinct_known = set(drawn), set(known)
    log_p, log_q = (_log_distribution(plans, actions) for plans in (references, samples))
    return [
        100 * sum(plan in distinct_known for plan in drawn) / len(drawn),
        100 * sum(plan in distinct_drawn for plan in known) / len(known),
        float(-(np.exp(log_p) * log_q).sum(1).mean()),
        float((np.exp(log_p) * (log_p - log_q)).sum(1).mean()),
    ]


def _log_distribution(plans: np.ndarray, actions: int) -> np.ndarray:
    frequencies = np.stack([np.bincount(row, minlength=actions) for row in plans.T]) / len(plans)
    return log_softmax(10 * frequencies, axis=1)


def _iou(one: set[int], other: set[int]) -> float:
    return 100 * len(one & other) / len(one | other)
