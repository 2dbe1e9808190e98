"""The learner's side of its collectors: sharing out episodes, and summing up how they went."""

import logging
from collections.abc import Sequence
from statistics import fmean, pstdev

import torch

from rlplatform.envs.collector import Mode, Outcome
from rlplatform.experiment import Context, Worker
from rlplatform.seeding import derive_seed

log = logging.getLogger(__name__)
EVALUATION_BATCH = 10  # episodes that one collector plays side by side


class Pool:
    def __init__(
        self,
        collectors: Sequence[Worker],
        context: Context,
        film: bool,
        exclusive: bool,
        period: float | None,
    ) -> None:
        """`period` is the seconds that a decision may take, where time does not wait."""
        self._collectors, self._context, self._film = collectors, context, film
        self._period, self._side_by_side = period, 1 if exclusive else EVALUATION_BATCH

    def collect(
        self, policy: torch.nn.Module, seeds: Sequence[int], mode: Mode, batch: int
    ) -> list[Outcome]:
        """Play an episode for each seed, `batch` at a time in each collector."""
        weights = {key: value.cpu().numpy() for key, value in policy.state_dict().items()}
        sent = [collector.call("set_weights", weights) for collector in self._collectors]
        film = self._film and mode == "evaluate"
        calls = [
            self._collectors[turn % len(self._collectors)].call(
                "play", seeds[start : start + batch], mode, film and turn == 0
            )
            for turn, start in enumerate(range(0, len(seeds), batch))
        ]
        for call in sent:
            call.result()
        outcomes = [outcome for call in calls for outcome in call.result()]
        self._warn_if_late(outcomes)
        return outcomes

    def evaluate(self, policy: torch.nn.Module, seed: int, episodes: int) -> dict[str, float]:
        """Every agent meets the same episodes for a given `seed`."""
        seeds = [derive_seed(seed, episode) for episode in range(episodes)]
        share = -(-len(seeds) // len(self._collectors))
        outcomes = self.collect(policy, seeds, "evaluate", min(share, self._side_by_side))
        if outcomes[0].video:
            self._context.save_media("eval.mp4", outcomes[0].video)
        if outcomes[0].video_error:
            log.warning("There will be no videos, as rendering failed. %s", outcomes[0].video_error)
            self._film = False
        spread = pstdev(outcome.total_reward for outcome in outcomes)
        return summarise(outcomes, "eval") | {"eval/return_std": spread}

    def _warn_if_late(self, outcomes: Sequence[Outcome]) -> None:
        """Once. An episode's first decision does not count, as nothing is moving yet."""
        latencies = [seconds for outcome in outcomes for seconds in outcome.latencies[1:]]
        if self._period and (late := sum(seconds > self._period for seconds in latencies)):
            log.warning(
                f"Planning took longer than the control period of {1e3 * self._period:.3g} ms in "
                f"{late} of {len(latencies)} decisions: {1e3 * fmean(latencies):.3g} ms on "
                f"average, and {1e3 * max(latencies):.3g} ms at most. Lower planner.iterations "
                "or planner.samples, or use a faster device."
            )
            self._period = None


def latency(outcomes: Sequence[Outcome]) -> dict[str, float]:
    seconds = [each for outcome in outcomes for each in outcome.latencies]
    return {"time/plan": fmean(seconds), "time/plan_max": max(seconds)} if seconds else {}


def summarise(outcomes: Sequence[Outcome], prefix: str) -> dict[str, float]:
    metrics = {
        f"{prefix}/return": fmean(outcome.total_reward for outcome in outcomes),
        f"{prefix}/max_reward": fmean(outcome.max_reward for outcome in outcomes),
        f"{prefix}/length": fmean(outcome.steps for outcome in outcomes),
    }
    if any(outcome.success is not None for outcome in outcomes):
        metrics[f"{prefix}/success"] = fmean(bool(outcome.success) for outcome in outcomes)
    if outcomes[0].judged is not None:
        metrics[f"{prefix}/classifier_return"] = fmean(each.judged or 0 for each in outcomes)
        metrics[f"{prefix}/classifier_success"] = fmean(bool(each.judged) for each in outcomes)
        if f"{prefix}/success" in metrics:
            fooled = (bool(each.judged) and not each.success for each in outcomes)
            metrics[f"{prefix}/classifier_fooled"] = fmean(fooled)
    if any(outcome.overridden is not None for outcome in outcomes):
        shares = ((outcome.overridden or 0) / outcome.steps for outcome in outcomes)
        metrics[f"{prefix}/overridden"] = fmean(shares)
    return metrics
