"""TD-MPC as an experiment: updates on a dataset, then rounds of collecting and learning."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rlplatform.algorithms.tdmpc.agent import Agent
from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
from rlplatform.algorithms.tdmpc.tdmpc2_agent import Agent2
from rlplatform.config.base import budget
from rlplatform.core.devices import gpu_share, named_device
from rlplatform.core.errors import InputError
from rlplatform.core.means import Means
from rlplatform.core.seeding import derive_seed
from rlplatform.core.spaces import Spaces
from rlplatform.experiment.interface import (
    Checkpoint,
    Context,
    Experiment,
    Metric,
    Resources,
    Setup,
    StartInfo,
    Worker,
)
from rlplatform.experiment.local_worker import LocalWorker
from rlplatform.rl.async_collection import AsyncCollection
from rlplatform.rl.collector import Collector, EpisodeResult, Mode
from rlplatform.rl.inputs import TaskInputs, observation_bytes, open_world
from rlplatform.rl.learner import Learner
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.rl.pool import CollectorPool, latency, summarise
from rlplatform.rl.replay import Replay
from rlplatform.rl.shards import Shard, load_replay, save_replay

log = logging.getLogger(__name__)
LARGEST_REWARD = 5  # after scaling, with reward_scale=auto


class TDMPC(Experiment):
    Config = TDMPCConfig
    metric = Metric("eval/return", "max")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: TDMPCConfig, start: StartInfo) -> Iterator[Setup]:
        with open_world(config, start) as world:
            metric = Metric("eval/classifier_return", "max") if world.judge else cls.metric
            if not (world.factory and config.eval_episodes):
                # No loss on held-out data ranks policies: the untrained model has a very low one.
                training = "train/return" if world.factory and config.steps else "train/loss"
                name = "eval/loss" if world.dataset and world.dataset.held_out else training
                metric = Metric(name, "max" if name == "train/return" else "min", ranked=False)
            fingerprint = world.dataset.fingerprint if world.dataset else None
            yield Setup(partial(cls, config, world=world), metric, fingerprint)

    @classmethod
    def resources(cls, config: TDMPCConfig) -> Resources:
        """Replay reserves nothing. Collectors on a GPU share half of it, beside the learner."""
        if config.env.exclusive or not config.env.id:
            return Resources(workers=0)
        on_gpu = _collector_device(config).type == "cuda"
        return Resources(
            cpus=config.workers * config.threads, gpus=0.5 if on_gpu else 0, workers=config.workers
        )

    @classmethod
    def predictor(
        cls, config: TDMPCConfig, checkpoint: Checkpoint
    ) -> tuple[PlanningPolicy, tuple[Any, ...]]:
        saved = checkpoint.read("policy")
        policy = PlanningPolicy(config, Spaces.from_state_dict(saved["spaces"]))
        policy.load_state_dict(saved["weights"])
        return policy, policy.example_inputs()

    def __init__(self, config: TDMPCConfig, context: Context, world: TaskInputs) -> None:
        self.config, self.context, self.world = config, context, world
        self.pool = _collectors(config, context, world)
        self.stream = None
        if self.pool and config.asynchronous:
            self.stream = AsyncCollection(self.pool, config.max_weight_age)
        replay = config.replay
        settings = (replay.capacity, config.horizon, replay.alpha, replay.beta, config.model.frames)
        if world.dataset:
            self.replay = context.spawn(MixedReplay, world.dataset, replay.balanced, *settings)
        else:
            self.replay = context.spawn(Replay, *settings)
        self.policy = PlanningPolicy(config, world.spaces).to(context.device)
        agent: Any = Agent2 if config.variant == "tdmpc2" else Agent
        self.agent: Agent = agent(config, self.policy.model)
        self.learner = Learner(self.agent, self.replay, observation_bytes(config, world.spaces))

        self.step = 0  # offline updates, and then the steps of whole rounds
        self.collected = 0  # steps, which is more than `step` while a round's updates are owed
        self.episodes = 0
        self.dealt = 0  # episodes that have been given a seed, those under way included
        self.scaled = False  # whether states and rewards have been given their scale
        self.means = Means()  # of the round in progress
        self.shards: list[Shard] = []
        if world.dataset:
            self._fit_scales()

    @property
    def phase(self) -> str:  # type: ignore[override]
        return "offline" if 0 < self.config.offline_steps >= self.step else "online"

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        if self.world.dataset and not self.scaled:  # as after init_from a run that never trained
            self._fit_scales()
        report = self._pretrain(target) if self.step < self.config.offline_steps else self._round()
        self.policy.set_step(self.step)
        if self.context.stopping:
            self.close()
        if not report:
            return self.step, {}
        return self.step, self.means.pop() | {
            "total/episodes": self.episodes,
            "total/updates": self.learner.updates,
            "total/skipped_updates": self.learner.updates - int(self.agent.applied),
        }

    def evaluate(self, seed: int) -> Mapping[str, float]:
        scores: dict[str, float] = {}
        if self.world.dataset and self.world.dataset.held_out:
            scores |= self.learner.held_out_losses(self.step, seed)
        if self.pool and self.config.eval_episodes:
            scores |= self.pool.evaluate(self.policy, seed, self.config.eval_episodes)
        return scores

    def save(self, checkpoint: Checkpoint) -> None:
        if self.context.stopping:
            self.close()
        spaces, weights = self.policy.spaces.state_dict(), self.policy.state_dict()
        checkpoint.write("policy", {"spaces": spaces, "weights": weights, "scaled": self.scaled})
        checkpoint.write("agent", self.agent.state_dict())
        counters = {"step": self.step, "collected": self.collected, "episodes": self.episodes}
        dataset = self.world.dataset
        progress = {
            "dealt": self.dealt,
            "offline": min(self.step, self.config.offline_steps),
            "dataset": dataset and (dataset.fingerprint, dataset.source),
            "classifier": self.world.judge and self.world.judge.fingerprint,
            "learner": self.learner.state_dict(),
            "means": self.means.sums,
        }
        checkpoint.write("progress", counters | progress)
        self.shards = save_replay(self.replay, checkpoint, "replay", self.shards)

    def load(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.agent.load_state_dict(checkpoint.read("agent"))
        progress = checkpoint.read("progress")
        self.step, self.collected = progress["step"], progress["collected"]
        self.episodes, self.means = progress["episodes"], Means(progress["means"])
        self.dealt = progress.get("dealt", self.episodes)
        self.learner.load_state_dict(progress["learner"])
        self.shards = load_replay(self.replay, checkpoint, "replay")

    def load_weights(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.read("policy")
        old, new = (
            {k: v.shape for k, v in w.items()} for w in (saved["weights"], self.policy.state_dict())
        )
        if misfit := next((key for key in old | new if old.get(key) != new.get(key)), None):
            raise InputError(
                f"init_from: the stored networks differ from this run's, first at {misfit}. "
                "Use the same `variant` and `model` settings as that run's config.yaml."
            )
        self.policy.load_state_dict(saved["weights"])
        self.scaled = saved["scaled"]
        self.agent.reset_targets()

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"total": self.policy.model, **dict(self.policy.model.named_children())}
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}

    def close(self) -> None:
        """Also called as soon as a stop is seen, so that a robot does not wait for the save."""
        if self.world.robot:
            self.world.robot.close()

    def _pretrain(self, target: int) -> bool:
        """Whether a row is due. Until one is, metrics gather here, however the updates are cut."""
        config = self.config
        self.learner.pretrain(target, self.means, lambda: self.context.stopping)
        self.step = self.collected = self.learner.updates
        periods = (config.log_every, config.eval_every, config.offline_steps)
        return any(self.step % period == 0 for period in periods)

    def _round(self) -> bool:
        """False if a stop cut it short. A simulator cannot be saved, so no episode is cut."""
        if self.collected == self.step and not self._collect():
            return False
        if self.collected - self.config.offline_steps >= self.config.warmup_steps:
            if not self.scaled:
                self._fit_scales()
            if not self.learner.catch_up(self.collected, self.means, lambda: self.context.stopping):
                return False
        self.step = self.collected
        return True

    def _collect(self) -> bool:
        """Add a round's episodes to replay. False if a stop cut it short, leaving no trace."""
        config, began, dealt = self.config, time.perf_counter(), self.dealt
        try:
            outcomes = self._play()
        except Exception:
            if self.context.stopping:  # The same signal may have ended a simulator's process.
                self.dealt = dealt
                return False
            raise
        episodes = [outcome.episode for outcome in outcomes if outcome.episode]
        if config.reward_shift:
            episodes = [replace(e, rewards=e.rewards + config.reward_shift) for e in episodes]
        if not self.episodes:
            self.learner.end_pretraining()
        self.replay.call("add", episodes).result()
        if self.scaled and config.reward_scale == "auto":
            # A bonus that the warm-up never met can dwarf the rewards that set the scale.
            largest = max(float(np.abs(episode.rewards).max()) for episode in episodes)
            scaled = largest * float(self.policy.model.reward_scale)
            if scaled > 5 * LARGEST_REWARD and self.agent.rescale_rewards(LARGEST_REWARD / scaled):
                log.info("A reward of size %.4g lowers reward_scale to fit it.", largest)

        steps = sum(outcome.steps for outcome in outcomes)
        self.collected, self.episodes = self.collected + steps, self.episodes + len(outcomes)
        self.learner.owed += config.utd * sum(map(len, episodes))
        seconds = time.perf_counter() - began
        times = latency(outcomes) | {"time/collect": seconds / steps}
        self.means.add(summarise(outcomes, "train") | times)
        return True

    def _play(self) -> list[EpisodeResult]:
        """A round of every collector's episodes or, asynchronously, those of the first to end."""
        assert self.pool
        config, each = self.config, self.config.envs_per_worker
        trained = config.init_from or config.offline_steps
        mode: Mode = "random" if self.step < config.warmup_steps and not trained else "explore"
        if not self.stream:
            return self.pool.collect(self.policy, self._deal(config.workers * each), mode, each)
        fill = partial(
            self.stream.fill, self.policy, self.learner.updates, partial(self._deal, each)
        )
        fill(mode)
        outcomes, updates = self.stream.take()
        if self.step + sum(outcome.steps for outcome in outcomes) < budget(config):
            fill(mode)  # That collector acts again while these episodes are learned from.
        self.means.add({"train/weight_age": self.learner.updates - updates})
        return outcomes

    def _deal(self, count: int) -> list[int]:
        self.dealt += count
        numbers = range(self.dealt - count, self.dealt)
        return [derive_seed(self.config.seed, "episode", number) for number in numbers]

    def _fit_scales(self) -> None:
        """Done once: scales that went on moving would shift all that has been learned."""
        model, found = self.policy.model, self.replay.call("statistics").result()
        if self.config.model.normalize_states and "state_mean" in found:
            model.state_mean.copy_(torch.tensor(found["state_mean"]))
            # A value that has not moved yet may move later, so it is not blown up.
            std = np.where(found["state_std"] > 1e-4, found["state_std"], 1)
            model.state_std.copy_(torch.tensor(std))
        scale = self.config.reward_scale
        if scale == "auto":
            scale = 1 / (max(found["reward_rms"], found["reward_max"] / LARGEST_REWARD) or 1)
        elif scale == "return_range":
            assert self.world.dataset
            scale = 1000 / self.world.dataset.return_range
        model.reward_scale.fill_(scale)
        self.scaled = True


def _collector_device(config: TDMPCConfig) -> torch.device:
    return named_device("cpu" if config.collector_device == "cpu" else config.device)


def _collectors(config: TDMPCConfig, context: Context, world: TaskInputs) -> CollectorPool | None:
    if not (world.factory and world.traits):
        return None
    device, period = _collector_device(config), None
    recipe = world.factory, partial(PlanningPolicy, config, world.spaces)
    collectors: list[Worker]
    if world.robot:
        # Not an actor: it stays on the machine that it is wired to, where a stop reaches it first.
        world.robot.stopping = lambda: context.stopping
        collectors = [
            LocalWorker(Collector, *recipe, str(device), config.threads, world.judge, world.robot)
        ]
        if world.traits.rates:
            period = config.env.action_repeat / world.traits.rates[0]
        else:
            log.warning("Set env.fps, to be told when planning is too slow for the robot.")
    else:
        where = str(device) if config.runtime == "local" else device.type  # Ray picks the index.
        share = gpu_share(TDMPC.resources(config).gpus, config.workers)
        collectors = [
            context.spawn(
                Collector,
                *recipe,
                where,
                config.threads,
                world.judge,
                cpus=config.threads,
                gpus=share,
            )
            for _ in range(config.workers)
        ]
    film = world.traits.renders and config.eval_video
    return CollectorPool(
        collectors, context, film, config.env.exclusive, period, config.recovery.restarts
    )
