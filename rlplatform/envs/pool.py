"""The learner's side of its collectors: sharing out episodes, and summing up how they went."""

import logging
from collections.abc import Sequence
from statistics import fmean, pstdev

import torch

from rlplatform.envs.collector import Mode, Outcome
from rlplatform.experiment import Context, Worker

log = logging.getLogger(__name__)
EVALUATION_BATCH = 10  # episodes that one collector plays side by side


class Pool:
    def __init__(self, collectors: Sequence[Worker], context: Context, film: bool) -> None:
        self._collectors, self._context, self._film = collectors, context, film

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
        return [outcome for call in calls for outcome in call.result()]

    def evaluate(self, policy: torch.nn.Module, seeds: Sequence[int]) -> dict[str, float]:
        share = -(-len(seeds) // len(self._collectors))
        outcomes = self.collect(policy, seeds, "evaluate", min(share, EVALUATION_BATCH))
        if outcomes[0].video:
            self._context.save_media("eval.mp4", outcomes[0].video)
        if outcomes[0].video_error:
            log.warning("There will be no videos, as rendering failed. %s", outcomes[0].video_error)
            self._film = False
        spread = pstdev(outcome.total_reward for outcome in outcomes)
        return summarise(outcomes, "eval") | {"eval/return_std": spread}


def summarise(outcomes: Sequence[Outcome], prefix: str) -> dict[str, float]:
    metrics = {
        f"{prefix}/return": fmean(outcome.total_reward for outcome in outcomes),
        f"{prefix}/max_reward": fmean(outcome.max_reward for outcome in outcomes),
        f"{prefix}/length": fmean(outcome.steps for outcome in outcomes),
    }
    if any(outcome.success is not None for outcome in outcomes):
        metrics[f"{prefix}/success"] = fmean(bool(outcome.success) for outcome in outcomes)
    return metrics
