"""The learner's side of its collectors: sharing out episodes, and summing up how they went."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from rlplatform.core.errors import Failure
from rlplatform.core.faults import is_worker_death
from rlplatform.core.seeding import derive_seed
from rlplatform.core.watchdog import Hung
from rlplatform.experiment.interface import Context, Worker
from rlplatform.rl.collector import EpisodeResult, Mode

log = logging.getLogger(__name__)
EVALUATION_BATCH = 10  # episodes that one collector plays side by side


@dataclass(eq=False)
class RolloutRequest:
    """Episodes that a collector has been given. They follow from these alone, on any collector."""

    collector: int
    weights: dict[str, np.ndarray]
    arguments: tuple[Sequence[int], Mode, bool]
    calls: list[Any] = field(default_factory=list)
    generation: int = 0  # how often its collector had been replaced when it was sent

    def done(self) -> bool:
        return self.calls[-1].done()


class CollectorPool:
    def __init__(
        self,
        collectors: Sequence[Worker],
        context: Context,
        film: bool,
        exclusive: bool,
        period: float | None,
        retries: int = 0,
    ) -> None:
        """
        Args:
            period: The seconds that a decision may take, where time does not wait.
            retries: How often a collector that dies or hangs is replaced for one play.
        """
        self._collectors: Sequence[Any] = collectors
        self._context, self._film, self._retries = context, film, retries
        self._period, self._side_by_side = period, 1 if exclusive else EVALUATION_BATCH
        self.size, self._generations = len(collectors), [0] * len(collectors)

    def collect(
        self, policy: torch.nn.Module, seeds: Sequence[int], mode: Mode, batch: int
    ) -> list[EpisodeResult]:
        """Play an episode for each seed, `batch` at a time in each collector."""
        weights, film, plays = _weights(policy), self._film and mode == "evaluate", []
        for turn, start in enumerate(range(0, len(seeds), batch)):
            arguments = seeds[start : start + batch], mode, film and turn == 0
            plays.append(RolloutRequest(turn % self.size, weights, arguments))
            self._send(plays[-1], with_weights=turn < self.size)
        return [outcome for play in plays for outcome in self.finish(play)]

    def start(
        self, collector: int, policy: torch.nn.Module, seeds: list[int], mode: Mode
    ) -> RolloutRequest:
        self._send(play := RolloutRequest(collector, _weights(policy), (seeds, mode, False)))
        return play

    def finish(self, play: RolloutRequest) -> list[EpisodeResult]:
        collector, failures = self._collectors[play.collector], 0
        while True:
            try:
                outcomes = [call.result() for call in play.calls][-1]
                self._warn_if_late(outcomes)
                return outcomes
            except Exception as error:
                if self._context.stopping or not (
                    is_worker_death(error) or isinstance(error, Hung)
                ):
                    raise
                if play.generation == self._generations[play.collector]:
                    if (failures := failures + 1) > self._retries:
                        raise _given_up(error, play, failures) from error
                    cause = f"{error}" if isinstance(error, Hung) else "A collector died."
                    log.warning("%s Another collector plays its episodes again.", cause)
                    collector.restart()
                    self._generations[play.collector] += 1
                self._send(play)

    def first_done(self, plays: Sequence[RolloutRequest]) -> RolloutRequest:
        done = self._context.wait([play.calls[-1] for play in plays])
        return next(play for play in plays if play.calls[-1] in done)

    def _send(self, play: RolloutRequest, with_weights: bool = True) -> None:
        collector = self._collectors[play.collector]
        play.calls = [collector.call("set_weights", play.weights)] if with_weights else []
        play.calls.append(collector.call("play", *play.arguments))
        play.generation = self._generations[play.collector]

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

    def _warn_if_late(self, outcomes: Sequence[EpisodeResult]) -> None:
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


def _weights(policy: torch.nn.Module) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy() for key, value in policy.state_dict().items()}


def _given_up(error: Exception, play: RolloutRequest, failures: int) -> Failure:
    if isinstance(error, Hung):
        return Hung(str(error))
    seeds = " or ".join(f"reset(seed={seed})" for seed in play.arguments[0][:3])
    return Failure(
        f"A collector died {failures} time(s) in the episode that {seeds} starts: the environment "
        "crashes there, hangs in compiled code, or runs out of memory. runtime=local shows more. "
        "Repeat the command to go on from the last checkpoint."
    )


def latency(outcomes: Sequence[EpisodeResult]) -> dict[str, float]:
    seconds = [each for outcome in outcomes for each in outcome.latencies]
    return {"time/plan": fmean(seconds), "time/plan_max": max(seconds)} if seconds else {}


def summarise(outcomes: Sequence[EpisodeResult], prefix: str) -> dict[str, float]:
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
