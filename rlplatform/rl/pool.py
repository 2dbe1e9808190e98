"""The learner's side of its collectors: sharing out rollouts, and replacing those that die."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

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
from rlplatform.rl.collector import Collector, Round
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy
from rlplatform.rl.rollout import EpisodeResult
from rlplatform.rl.scores import EpisodeReport, summarise

if TYPE_CHECKING:
    from rlplatform.rl.recorder import RecordedEnv

log = logging.getLogger(__name__)
EVALUATION_BATCH = 10  # episodes of a task that one collector plays side by side
MOST_EVALUATION_ENVS = 50  # over all tasks, as long as each has one
MOST_REPLAYED = 4  # episodes of a task that the policy plays again, without its planner
Call = tuple[Any, ...]  # the name of a collector's method, and its arguments


@dataclass(eq=False)
class RolloutRequest:
    """A round that a collector has been asked for. Any collector would play it alike."""

    collector: int
    weights: dict[str, np.ndarray]
    call: Call
    restore: Call | None = None  # brings a new collector to where the round starts
    calls: list[Future] = field(default_factory=list)
    generation: int = 0  # how often its collector had been replaced when it was sent


class CollectorPool:
    def __init__(
        self,
        collectors: Sequence[Worker],
        context: Context,
        record_video: bool,
        side_by_side: int,
        period: float | None,
        retries: int = 0,
    ) -> None:
        """A decision on a robot has `period` seconds. A rollout gets `retries` new collectors."""
        self._collectors = collectors
        self._context, self._retries = context, retries
        self._period, self._side_by_side = period, side_by_side
        self.size, self._generations = len(collectors), [0] * len(collectors)
        self._unfinished: set[RolloutRequest] = set()
        self._in_position: set[int] = set()  # collectors that stand where their last round ended
        self._report = EpisodeReport(context, record_video)

    def start(
        self, collector: int, policy: Policy, call: Call, restore: Call | None = None
    ) -> RolloutRequest:
        self._send(request := RolloutRequest(collector, weights_of(policy), call, restore))
        return request

    def finish(self, request: RolloutRequest) -> Round:
        with self._playing():
            done = self._result(request)
        self._unfinished.discard(request)
        self._warn_if_late(done.results)
        return done

    def close(self) -> None:
        """Have the collectors leave any episodes under way, so that they are free to close."""
        self._in_position.clear()
        while self._unfinished:
            for call in self._unfinished.pop().calls:
                call.cancel()

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """A round can be played again, so a stop or an error can drop it and lose nothing."""
        try:
            with abandoning(lambda: self._context.stopping), leaves_state_intact():
                yield
        except BaseException:
            self.close()
            raise

    def _result(self, request: RolloutRequest) -> Round:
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
                    self._in_position.discard(request.collector)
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
            if request.restore and request.collector not in self._in_position:
                request.calls.append(collector.call(*request.restore))
            request.calls.append(collector.call(*request.call))
        if request.call[0] == "collect":
            self._in_position.add(request.collector)
        self._unfinished.add(request)
        request.generation = self._generations[request.collector]

    def evaluate(
        self, policy: Policy, seed: int, episodes: int, cut: int | None = None, keep: bool = False
    ) -> tuple[dict[str, float], Round]:
        """Play `episodes` of each task. Every agent meets the same ones for a given `seed`.

        Returns their scores, and the first few of them, with what was seen if it is to `keep` that.
        """
        seeds = [derive_seed(seed, episode) for episode in range(episodes)]
        batch = min(-(-episodes // self.size), self._side_by_side)
        weights, requests = weights_of(policy), []
        for turn, start in enumerate(range(0, episodes, batch)):
            video = self._report.wants_video and turn == 0
            call = "play", seeds[start : start + batch], "evaluate", video, cut, keep and turn == 0
            requests.append(RolloutRequest(turn % self.size, weights, call))
            self._send(requests[-1], with_weights=turn < self.size)
        rounds = [self.finish(request) for request in requests]
        results = [result for done in rounds for result in done.results]
        self._report.add(results, cut)
        return summarise(results, "eval"), rounds[0]

    def planner_gain(self, policy: Policy, seed: int, first: Round, cut: int | None) -> float:
        """The return that the policy alone loses in an evaluation's `first` episodes.

        Where each episode has its own seed, a few of them are enough to play again.
        """
        count = len(first.results) // max(1, len(policy.spaces.tasks))
        seeds = [derive_seed(seed, episode) for episode in range(count)]
        if all(result.seed for result in first.results):
            seeds = seeds[: min(MOST_REPLAYED, -(-count // 2))]
        alone = self.finish(self.start(0, policy, ("play_without_planner", seeds, cut))).results
        planned = [result for result in first.results if result.seed in (None, *seeds)]
        return fmean(x.total_reward for x in planned) - fmean(x.total_reward for x in alone)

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
    config: OffPolicyConfig,
    context: Context,
    inputs: TaskInputs,
    make_policy: Callable[[], Policy],
    recorded: "RecordedEnv | None" = None,
) -> CollectorPool:
    """`recorded` is the robot, if its episodes are to be recorded."""
    assert inputs.env_info
    device, period = _collector_device(config), None
    here = config.runtime == "local" or inputs.robot
    where = str(device) if here else device.type  # On an actor, Ray picks the GPU's index.
    recipe = Collector, inputs.factories, make_policy, where, config.threads, inputs.reward_model
    collectors: list[Worker]
    if inputs.robot:
        # A robot stays on the machine that it is wired to, where a stop reaches it first.
        inputs.robot.stopping = lambda: context.stopping
        collectors = [LocalWorker(*recipe, inputs.robot, recorded)]
        if inputs.env_info.rates:
            period = config.env.action_repeat / inputs.env_info.rates[0]
        else:
            log.warning("Set env.fps, to be told when the policy is too slow for the robot.")
    else:
        share = gpu_share(collector_resources(config).gpus, config.workers)
        collectors = [
            context.spawn(*recipe, cpus=config.threads, gpus=share) for _ in range(config.workers)
        ]
    video = config.eval_video and (inputs.env_info.renders or len(inputs.factories) > 1)
    side_by_side = max(1, min(EVALUATION_BATCH, MOST_EVALUATION_ENVS // len(inputs.factories)))
    if inputs.robot:
        side_by_side = 1
    elif all(factory.batched for factory in inputs.factories):
        side_by_side = max(side_by_side, config.envs_per_worker)
    return CollectorPool(collectors, context, video, side_by_side, period, config.recovery.restarts)


def _collector_device(config: OffPolicyConfig) -> torch.device:
    return named_device("cpu" if config.collector_device == "cpu" else config.device)


def weights_of(policy: Policy) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy() for key, value in policy.state_dict().items()}


def _given_up(error: Exception, request: RolloutRequest, failures: int) -> Failure:
    if isinstance(error, Hung):
        return Hung(str(error))
    where = "the same round"
    if request.call[0] == "play":
        seeds = " or ".join(f"reset(seed={seed})" for seed in request.call[1][:3])
        where = f"the episode that {seeds} starts"
    return Failure(
        f"A collector died {failures} time(s) in {where}: the environment crashes or exits there, "
        "hangs in compiled code, or runs out of memory. runtime=local shows more. Repeat the "
        "command to go on."
    )
