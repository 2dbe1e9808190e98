"""The metrics that sum up how some episodes went."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from rlplatform.core.means import Means
from rlplatform.rl.rollout import EpisodeResult


def summarise(results: Sequence[EpisodeResult], prefix: str) -> dict[str, float]:
    """With several tasks, each has its own figures, and the usual ones are the mean over tasks."""
    by_task, means = dict[str, float](), Means()
    for task in dict.fromkeys(result.task for result in results):
        figures = _figures([result for result in results if result.task == task])
        if prefix != "eval":
            del figures["return_std"]
        means.add(figures)
        if task:
            by_task |= {f"{task}/{k}": x for k, x in figures.items() if k in ("return", "success")}
    return {f"{prefix}/{name}": value for name, value in (means.pop() | by_task).items()}


def _figures(results: Sequence[EpisodeResult]) -> dict[str, float]:
    figures = {
        "return": fmean(result.total_reward for result in results),
        "max_reward": fmean(result.max_reward for result in results),
        "length": fmean(result.steps for result in results),
    }
    if any(result.success is not None for result in results):
        figures["success"] = fmean(bool(result.success) for result in results)
    if results[0].classifier_return is not None:
        figures["classifier_return"] = fmean(each.classifier_return or 0 for each in results)
        figures["classifier_success"] = fmean(bool(each.classifier_return) for each in results)
        if "success" in figures:
            fooled = (bool(each.classifier_return) and not each.success for each in results)
            figures["classifier_fooled"] = fmean(fooled)
    if any(result.overridden is not None for result in results):
        figures["overridden"] = fmean((each.overridden or 0) / each.steps for each in results)
    return figures | {"return_std": pstdev(result.total_reward for result in results)}
