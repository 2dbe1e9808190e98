"""The classifier's metrics, which stay informative when successes are rare."""

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.classifier.examples import Examples
from rlplatform.algorithms.classifier.model import success_log_odds


def choose_threshold(score: np.ndarray, positive: np.ndarray, rate: float) -> float:
    """The threshold with the most recall, among those with at most this false positive `rate`.

    It lies halfway between the lowest positive that passes and the next negative below that.
    """
    negatives = np.sort(score[~positive])[::-1]
    least = negatives[int(rate * len(negatives))]
    passing = score[positive & (score > least)]
    if not len(passing):
        return float(negatives[0]) + 1e-3
    return float(passing.min() + negatives[negatives < passing.min()][0]) / 2


def predicted_classes(logits: Tensor, success: int, threshold: float) -> np.ndarray:
    """The success class where it passes the threshold, and elsewhere the likeliest other class."""
    others = logits.index_fill(1, torch.tensor(success), -torch.inf).argmax(1)
    return torch.where(success_log_odds(logits, success) > threshold, success, others).numpy()


def measure(
    logits: Tensor, examples: Examples, indices: np.ndarray, threshold: float
) -> dict[str, float]:
    """With more than two classes, average precision and AUROC are means over the classes."""
    label, success, K = examples.label[indices], examples.success, len(examples.classes)
    predicted = predicted_classes(logits, success, threshold)
    confusion = np.bincount(K * label + predicted, minlength=K * K).reshape(K, K)
    totals, hits = confusion.sum(1), confusion.diagonal()
    averaged = [success] if K == 2 else range(K)
    ranked = [(label == k, success_log_odds(logits, k).numpy()) for k in averaged]
    ranked = [(truth, score) for truth, score in ranked if 0 < truth.sum() < len(truth)]
    flagged, present = confusion[:, success].sum(), totals > 0
    metrics = {
        "loss": float(F.cross_entropy(logits.double(), torch.from_numpy(label))),
        "accuracy": hits.sum() / len(label),
        "majority_accuracy": totals.max() / len(label),
        "balanced_accuracy": np.mean(hits[present] / totals[present]),
        "average_precision": _ratio(sum(average_precision_score(*x) for x in ranked), len(ranked)),
        "auroc": _ratio(sum(roc_auc_score(*x) for x in ranked), len(ranked)),
        "precision": _ratio(hits[success], flagged),
        "recall": _ratio(hits[success], totals[success]),
        "false_positive_rate": _ratio(flagged - hits[success], len(label) - totals[success]),
        "positives": int(totals[success]),
    }
    if not examples.files:
        early = _early_triggers(label == success, predicted == success, examples.episode[indices])
        metrics |= {"early_triggers": early.mean(), "early_trigger_episodes": (early > 0).mean()}
    for (true, guess), count in np.ndenumerate(confusion):
        metrics[f"confusion/{examples.classes[true]} as {examples.classes[guess]}"] = int(count)
    return metrics


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else np.nan


def _early_triggers(positive: np.ndarray, flagged: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """Count, in each episode, the predicted successes that come before the first true one."""
    starts = np.flatnonzero(np.diff(episode)) + 1
    pairs = zip(np.split(positive, starts), np.split(flagged, starts), strict=True)
    return np.array([guesses[truth.cumsum() == 0].sum() for truth, guesses in pairs])
