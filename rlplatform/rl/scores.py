"""How some episodes went: their metrics, their videos and what to warn of."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

from rlplatform.core.means import Means
from rlplatform.experiment.interface import Context
from rlplatform.rl.replay import Episode
from rlplatform.rl.rollout import EpisodeResult

log = logging.getLogger(__name__)
Diagnose = Callable[[Sequence[Episode]], dict[str, float]]  # from fresh episodes to named figures


class Collected(NamedTuple):
    """What a round has brought."""

    episodes: list[Episode]  # whole, or in pieces
    steps: int
    metrics: dict[str, float]


class EpisodeReport:
    """Saves the videos of evaluations, and gives each warning about them once."""

    def __init__(self, context: Context, wants_video: bool) -> None:
        self._context, self.wants_video, self._warned_of_cuts = context, wants_video, False

    def add(self, results: Sequence[EpisodeResult], cut: int | None) -> None:
        self._context._episodes = [  # type: ignore[attr-defined]
            {"task": x.task, "seed": x.seed, "steps": x.steps, "return": x.total_reward}
            | {"max_reward": x.max_reward, "success": x.success}
            for x in results
        ]
        for result in results:
            if result.video:
                name = f"eval-{result.task}.mp4" if result.task else "eval.mp4"
                self._context.save_media(name, result.video)
            if result.video_error and self.wants_video:
                log.warning("There will be no videos, as rendering failed. %s", result.video_error)
                self.wants_video = False
            if result.cut and not self._warned_of_cuts:
                log.warning(
                    f"An episode has no time limit and did not end, so evaluation scores its first "
                    f"{cut} steps. To score it otherwise, set env.max_episode_steps."
                )
                self._warned_of_cuts = True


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
    for name in ("overridden", "corrected"):
        if any(getattr(result, name) is not None for result in results):
            figures[name] = fmean((getattr(each, name) or 0) / each.steps for each in results)
    return figures | {"return_std": pstdev(result.total_reward for result in results)}
