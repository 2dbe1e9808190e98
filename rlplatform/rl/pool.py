"""The learner's side of its collectors: sharing out episodes, and summing up how they went."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import numpy as np
import torch

from rlplatform.core.devices import gpu_share, named_device
from rlplatform.core.errors import Failure
from rlplatform.core.faults import is_worker_death, leaves_state_intact
from rlplatform.core.seeding import derive_seed
from rlplatform.core.stopping import abandoning
from rlplatform.core.watchdog import Hung
from rlplatform.experiment.interface import Context, Future, Resources, Worker
from rlplatform.experiment.local_worker import LocalWorker
from rlplatform.rl.collector import Collector, EpisodeResult, Mode
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy

log = logging.getLogger(__name__)
EVALUATION_BATCH = 10  # episodes that one collector plays side by side


@dataclass(eq=False)
class RolloutRequest:
    """Episodes that a collector has been asked for. Any collector would play them alike."""

    collector: int
    weights: dict[str, np.ndarray]
    arguments: tuple[Sequence[int], Mode, bool]
    calls: list[Future] = field(default_factory=list)
    generation: int = 0  # how often its collector had been replaced when it was sent


class CollectorPool:
    def __init__(
        self,
        collectors: Sequence[Worker],
        context: Context,
        record_video: bool,
        exclusive: bool,
        period: float | None,
        retries: int = 0,
    ) -> None:
        """A decision on a robot has `period` seconds. A rollout gets `retries` new collectors."""
        self._collectors = collectors
        self._context, self._record_video, self._retries = context, record_video, retries
        self._period, self._side_by_side = period, 1 if exclusive else EVALUATION_BATCH
        self.size, self._generations = len(collectors), [0] * len(collectors)
        self._unfinished: set[RolloutRequest] = set()

    def collect(
        self, policy: Policy, seeds: Sequence[int], mode: Mode, batch: int
    ) -> list[EpisodeResult]:
        """Play an episode for each seed, `batch` at a time in each collector."""
        weights, requests = _weights(policy), []
        record_video = self._record_video and mode == "evaluate"
        for turn, start in enumerate(range(0, len(seeds), batch)):
            arguments = seeds[start : start + batch], mode, record_video and turn == 0
            requests.append(RolloutRequest(turn % self.size, weights, arguments))
            self._send(requests[-1], with_weights=turn < self.size)
        return [result for request in requests for result in self.finish(request)]

    def start(self, collector: int, policy: Policy, seeds: list[int], mode: Mode) -> RolloutRequest:
        self._send(request := RolloutRequest(collector, _weights(policy), (seeds, mode, False)))
        return request

    def finish(self, request: RolloutRequest) -> list[EpisodeResult]:
        with self._playing():
            results = self._results(request)
        self._unfinished.discard(request)
        self._warn_if_late(results)
        return results

    def close(self) -> None:
        """Have the collectors leave any episodes under way, so that they are free to close."""
        while self._unfinished:
            for call in self._unfinished.pop().calls:
                call.cancel()

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """An episode follows from its seed, so a stop or an error can drop it and lose nothing."""
        try:
            with abandoning(lambda: self._context.stopping), leaves_state_intact():
                yield
        except BaseException:
            self.close()
            raise

    def _results(self, request: RolloutRequest) -> list[EpisodeResult]:
        collector, failures = self._collectors[request.collector], 0
        while True:
            try:
                self._context.wait(request.calls[-1:])
                return [call.result() for call in request.calls][-1]
            except Exception as error:
                replaceable = is_worker_death(error) or isinstance(error, Hung)
                if self._context.stopping or not replaceable:
                    raise
                if request.generation == self._generations[request.collector]:
                    if (failures := failures + 1) > self._retries:
                        raise _given_up(error, request, failures) from error
                    cause = f"{error}" if isinstance(error, Hung) else "A collector died."
                    log.warning("%s Another collector plays its episodes again.", cause)
                    collector.restart()
                    self._generations[request.collector] += 1
                self._send(request)

    def first_done(self, requests: Sequence[RolloutRequest]) -> RolloutRequest:
        with self._playing():
            done = self._context.wait([request.calls[-1] for request in requests])
        return next(request for request in requests if request.calls[-1] in done)

    def _send(self, request: RolloutRequest, with_weights: bool = True) -> None:
        collector = self._collectors[request.collector]
        with self._playing():  # A collector in this process plays as it is called.
            request.calls = [collector.call("set_weights", request.weights)] if with_weights else []
            request.calls.append(collector.call("play", *request.arguments))
        self._unfinished.add(request)
        request.generation = self._generations[request.collector]

    def evaluate(self, policy: Policy, seed: int, episodes: int) -> dict[str, float]:
        """Every agent meets the same episodes for a given `seed`."""
        seeds = [derive_seed(seed, episode) for episode in range(episodes)]
        share = -(-len(seeds) // len(self._collectors))
        results = self.collect(policy, seeds, "evaluate", min(share, self._side_by_side))
        if results[0].video:
            self._context.save_media("eval.mp4", results[0].video)
        if results[0].video_error:
            log.warning("There will be no videos, as rendering failed. %s", results[0].video_error)
            self._record_video = False
        spread = pstdev(result.total_reward for result in results)
        return summarise(results, "eval") | {"eval/return_std": spread}

    def _warn_if_late(self, results: Sequence[EpisodeResult]) -> None:
        """It warns once. An episode's first decision does not count, as nothing is moving yet."""
        latencies = [seconds for result in results for seconds in result.latencies[1:]]
        if self._period and (late := sum(seconds > self._period for seconds in latencies)):
            log.warning(
                f"Deciding took longer than the control period of {1e3 * self._period:.3g} ms in "
                f"{late} of {len(latencies)} decisions: {1e3 * fmean(latencies):.3g} ms on "
                f"average, and {1e3 * max(latencies):.3g} ms at most. Use a faster device or a "
                "smaller policy. In TD-MPC, lower planner.iterations or planner.samples."
            )
            self._period = None


def collector_resources(config: OffPolicyConfig) -> Resources:
    """Replay reserves nothing. Collectors on a GPU share half of it, beside the learner."""
    if config.env.exclusive or not config.env._is_set:
        return Resources(workers=0)
    gpus = 0.5 if _collector_device(config).type == "cuda" else 0
    return Resources(cpus=config.workers * config.threads, gpus=gpus, workers=config.workers)


def spawn_collectors(
    config: OffPolicyConfig, context: Context, inputs: TaskInputs, make_policy: Callable[[], Policy]
) -> CollectorPool | None:
    """Returns None if the run has no environment."""
    if not (inputs.factory and inputs.env_info):
        return None
    device, period = _collector_device(config), None
    here = config.runtime == "local" or inputs.robot
    where = str(device) if here else device.type  # On an actor, Ray picks the GPU's index.
    recipe = Collector, inputs.factory, make_policy, where, config.threads, inputs.reward_model
    collectors: list[Worker]
    if inputs.robot:
        # A robot stays on the machine that it is wired to, where a stop reaches it first.
        inputs.robot.stopping = lambda: context.stopping
        collectors = [LocalWorker(*recipe, inputs.robot)]
        if inputs.env_info.rates:
            period = config.env.action_repeat / inputs.env_info.rates[0]
        else:
            log.warning("Set env.fps, to be told when the policy is too slow for the robot.")
    else:
        share = gpu_share(collector_resources(config).gpus, config.workers)
        collectors = [
            context.spawn(*recipe, cpus=config.threads, gpus=share) for _ in range(config.workers)
        ]
    video, restarts = inputs.env_info.renders and config.eval_video, config.recovery.restarts
    return CollectorPool(collectors, context, video, config.env.exclusive, period, restarts)


def _collector_device(config: OffPolicyConfig) -> torch.device:
    return named_device("cpu" if config.collector_device == "cpu" else config.device)


def _weights(policy: Policy) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy() for key, value in policy.state_dict().items()}


def _given_up(error: Exception, request: RolloutRequest, failures: int) -> Failure:
    if isinstance(error, Hung):
        return Hung(str(error))
    seeds = " or ".join(f"reset(seed={seed})" for seed in request.arguments[0][:3])
    return Failure(
        f"A collector died {failures} time(s) in the episode that {seeds} starts: the environment "
        "crashes or exits there, hangs in compiled code, or runs out of memory. runtime=local "
        "shows more. Repeat the command to go on."
    )


def latency(results: Sequence[EpisodeResult]) -> dict[str, float]:
    seconds = [each for result in results for each in result.latencies]
    return {"time/plan": fmean(seconds), "time/plan_max": max(seconds)} if seconds else {}


def summarise(results: Sequence[EpisodeResult], prefix: str) -> dict[str, float]:
    metrics = {
        f"{prefix}/return": fmean(result.total_reward for result in results),
        f"{prefix}/max_reward": fmean(result.max_reward for result in results),
        f"{prefix}/length": fmean(result.steps for result in results),
    }
    if any(result.success is not None for result in results):
        metrics[f"{prefix}/success"] = fmean(bool(result.success) for result in results)
    if results[0].classifier_return is not None:
        metrics[f"{prefix}/classifier_return"] = fmean(
            each.classifier_return or 0 for each in results
        )
        metrics[f"{prefix}/classifier_success"] = fmean(
            bool(each.classifier_return) for each in results
        )
        if f"{prefix}/success" in metrics:
            fooled = (bool(each.classifier_return) and not each.success for each in results)
            metrics[f"{prefix}/classifier_fooled"] = fmean(fooled)
    if any(result.overridden is not None for result in results):
        shares = ((result.overridden or 0) / result.steps for result in results)
        metrics[f"{prefix}/overridden"] = fmean(shares)
    return metrics
