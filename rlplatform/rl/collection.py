"""Online collection in rounds, as the learner sees it, and the state that lets it be resumed.

A round is whole episodes, each of which follows from its seed. Or it is a few decisions in each
environment, whose episodes stay open. Those are resumed by sending their commands again.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from rlplatform.config.base import budget
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import Context
from rlplatform.rl.async_collection import AsyncCollection
from rlplatform.rl.batched_policy import Mode
from rlplatform.rl.collector import Position, Round
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy
from rlplatform.rl.pool import RolloutRequest, spawn_collectors
from rlplatform.rl.scores import Collected, Diagnose, summarise

log = logging.getLogger(__name__)
ROUND_LENGTH = 16  # decisions, unless `round_length` gives a number
LONG_EPISODE = 2000  # steps. With `round_length=auto`, learning does not wait for a longer one.
MOST_COMMAND_BYTES = 64 * 2**20  # that a checkpoint keeps of one simulation, to send them again


class Collection:
    def __init__(
        self,
        config: OffPolicyConfig,
        context: Context,
        inputs: TaskInputs,
        make_policy: Callable[[], Policy],
    ) -> None:
        self._config, self._reading = config, inputs.reading(config)
        self._recorder = self._recording = recorded = None
        if inputs.recording:
            from rlplatform.rl.recorded import RecordedEpisodes  # These load PyAV.
            from rlplatform.rl.recorder import RecordedEnv, Recorder

            assert inputs.robot
            self._recorder = Recorder(inputs.recording)
            self._recording, spaces = RecordedEpisodes(inputs.recording), inputs.recording.spaces
            recorded = RecordedEnv(inputs.robot, str(config.env.id), spaces, self._recorder)
        self._recorded = 0  # the first episode of the recording that replay may not have
        self._pool = spawn_collectors(config, context, inputs, make_policy, recorded)
        self._async = self._asynchronous()
        self.episodes = 0  # that have ended
        self._episodes_started = self._rounds_started = 0  # each has been given its seed
        self._positions: dict[int, Position] = {}  # by collector, after its last round
        self._warned = False
        self._batched = bool(inputs.spaces.tasks) or any(x.batched for x in inputs.factories)
        # Whether `round_length=auto` has met a long episode. A run that began in a release with
        # only whole episodes has None, and keeps to them.
        self._long: bool | None = False

    def collect(self, policy: Policy, step: int, updates: int) -> Collected:
        """Play a round. If it raises, all is as it was, so that the run can still save."""
        before = self.state_dict()
        try:
            if found := self._recorded_earlier():
                return found
            found = self._collect(policy, step, updates)
        except BaseException:
            self.load_state_dict(before)
            raise
        if self._recording:
            self._recorded = self._recording.count()
        return found

    def interrupts(self, policy: Policy) -> bool:
        """The collectors wait for the learner, so it makes all the updates of a round."""
        return False

    def _recorded_earlier(self) -> Collected | None:
        """An episode that was played after the checkpoint from which this run has resumed."""
        if not self._recording:
            return None
        found, self._recorded = self._recording.take(self._recorded, self._reading)
        if found:
            self.episodes, self._episodes_started = self.episodes + 1, self._episodes_started + 1
        return found

    def _collect(self, policy: Policy, step: int, updates: int) -> Collected:
        config, began = self._config, time.perf_counter()
        mode: Mode = "random" if config._acts_at_random(step) else "explore"
        start, metrics = partial(self._start, policy, mode), dict[str, float]()
        if self._async:
            self._async.start_idle(start, updates)
            request, updates_then = self._async.take()
            requests, metrics["train/weight_age"] = [request], updates - updates_then
        else:
            requests = [start(collector) for collector in range(self._pool.size)]
        rounds = {request.collector: self._pool.finish(request) for request in requests}
        results = [result for done in rounds.values() for result in done.results]
        if any(result.cut for result in results):
            log.info(f"An episode has passed {LONG_EPISODE} steps, so collection goes by steps.")
            self._pool.close()
            self._long, self._async = True, self._asynchronous()
            return self._collect(policy, step, updates)

        self.episodes += len(results)
        for collector, done in rounds.items():
            self._note_position(collector, done)
        steps = sum(done.steps for done in rounds.values())
        if self._async and step + steps < budget(config):
            self._async.start_idle(start, updates)  # It acts while the agent learns from this.
        episodes = [episode for done in rounds.values() for episode in done.episodes]
        metrics |= summarise(results, "train")
        if self._by_steps:  # An episode may never end, and so have no return.
            metrics["train/reward"] = sum(float(each.rewards.sum()) for each in episodes) / steps
        if seconds := [each for done in rounds.values() for each in done.latencies]:
            metrics |= {"time/plan": fmean(seconds), "time/plan_max": max(seconds)}
        metrics["time/collect"] = (time.perf_counter() - began) / steps
        return Collected(episodes, steps, metrics)

    def evaluate(self, policy: Policy, seed: int, diagnose: Diagnose | None) -> dict[str, float]:
        """A robot is not asked to play more episodes for the sake of the diagnostics."""
        config, pool = self._config, self._pool
        scores, first = pool.evaluate(policy, seed, config.eval_episodes, self._cut, bool(diagnose))
        found = diagnose(first.episodes) if diagnose and first.episodes else {}
        if diagnose and policy._plans and not config.env.exclusive:
            # With no time limit, an episode that the planner ends may never end without it.
            cut = self._cut or max(LONG_EPISODE, *(result.steps for result in first.results))
            found["planner_gain"] = pool.planner_gain(policy, seed, first, cut)
        return scores | {f"diagnostics/{name}": value for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        """Its keys are part of the run format."""
        return {
            "episodes": self.episodes,
            "dealt": self._episodes_started,
            "rounds": self._rounds_started,
            "long_episodes": self._long,
            "positions": dict(self._positions),
            "recorded": self._recorded,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes = state["episodes"]
        self._episodes_started = state.get("dealt", self.episodes)  # The oldest runs lack it.
        self._rounds_started, self._positions = state.get("rounds", 0), state.get("positions", {})
        self._long, self._recorded = state.get("long_episodes"), state.get("recorded", 0)

    def close(self) -> None:
        self._pool.close()
        if self._recorder:
            self._recorder.close()

    @property
    def _by_steps(self) -> bool:
        if self._config.round_length == "auto" and not self._config.env.exclusive:
            return self._batched or bool(self._long)
        return isinstance(self._config.round_length, int)

    @property
    def _cut(self) -> int | None:
        """The steps after which a whole episode is given up."""
        may_be_endless = self._config.round_length == "auto" and self._long is not None
        patient = self._config.env.exclusive or not (self._by_steps or may_be_endless)
        return None if patient else LONG_EPISODE

    def _asynchronous(self) -> AsyncCollection | None:
        config = self._config
        return AsyncCollection(self._pool, config.max_weight_age) if config.asynchronous else None

    def _start(self, policy: Policy, mode: Mode, collector: int) -> RolloutRequest:
        config, envs = self._config, self._config.envs_per_worker
        if not self._by_steps:
            numbers = range(self._episodes_started, self._episodes_started + envs)
            self._episodes_started += envs
            seeds = [derive_seed(config.seed, "episode", number) for number in numbers]
            return self._pool.start(collector, policy, ("play", seeds, mode, False, self._cut))
        call = "collect", config.seed, self._rounds_started, mode, envs, _length(config)
        self._rounds_started += 1
        position = self._positions.get(collector)
        restore = ("restore", position, envs) if position else None
        return self._pool.start(collector, policy, call, restore)

    def _note_position(self, collector: int, done: Round) -> None:
        if done.inexact and not self._warned:
            self._warned = True
            log.warning(
                "The episodes that were under way could not be restored, so new ones begin. Replay "
                "has lost nothing, but the run is no longer the same as an uninterrupted one. The "
                "simulator is not deterministic, it had gone too long without a seeded reset, or "
                "envs_per_worker has changed."
            )
        if not done.position:
            self._positions.pop(collector, None)
            return
        earlier = self._positions.get(collector, done.position)["simulations"]
        for index, state in enumerate(done.position["simulations"]):
            if missing := state["steps"] - len(state["sent"]):  # They were sent in earlier rounds.
                before = earlier[index]["sent"]
                kept = len(before) == missing and before.nbytes < MOST_COMMAND_BYTES
                state["sent"] = (
                    np.concatenate([before, state["sent"]]) if kept else before[:0].copy()
                )
        self._positions[collector] = done.position


def _length(config: OffPolicyConfig) -> int:
    return config.round_length if isinstance(config.round_length, int) else ROUND_LENGTH


def check_rounds(config: OffPolicyConfig, inputs: TaskInputs) -> None:
    """Refuse rounds that cannot work. A batched simulator resets its environments itself."""
    if inputs.spaces.tasks and config.round_length == "episode":
        raise InputError("With env.tasks, collection goes by steps. Use round_length=auto.")
    batched = inputs.spaces.tasks or any(each.batched for each in inputs.factories)
    if batched or isinstance(config.round_length, int):
        envs = config.workers * config.envs_per_worker * len(inputs.factories)
        if (rows := envs * (_length(config) + 1)) > config.replay.capacity:
            log.warning(
                f"One round brings {rows} rows, and replay holds {config.replay.capacity}, so some "
                "are dropped unseen. Raise replay.capacity, or lower round_length."
            )
    for factory in (each for each in inputs.factories if each.batched):
        if config.round_length == "episode":
            raise InputError(
                f"round_length is episode, and {factory.id} is a batched simulator, whose episodes "
                "need not end together. Use auto, or a number."
            )
        if inputs.reward_model and config.classifier.terminate:
            raise InputError(
                f"A classifier cannot end one episode of {factory.id}, which is a batched "
                "simulator. Set classifier.terminate=false."
            )


def warn_of_long_evaluations(config: OffPolicyConfig, inputs: TaskInputs) -> None:
    """Training does not wait for a long episode, but evaluation does, and shows no progress."""
    limit = max((each.time_limit or 0 for each in inputs.factories), default=0)
    if inputs.plays_evaluations(config) and limit > max(
        LONG_EPISODE, min(config.steps, config.eval_every)
    ):
        log.warning(
            f"Each evaluation plays whole episodes, of up to {limit:,} steps. If they last that "
            "long, it takes longer than the training between two of them. Then lower "
            "env.max_episode_steps, or set eval_episodes=0 and follow train/reward."
        )
