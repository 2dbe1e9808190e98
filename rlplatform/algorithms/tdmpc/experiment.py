"""Online TD-MPC as an experiment: rounds of collecting episodes, then learning from replay."""

import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from rlplatform.algorithms.tdmpc.agent import Agent
from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.algorithms.tdmpc.learner import Learner
from rlplatform.algorithms.tdmpc.policy import Policy
from rlplatform.data.replay import Replay
from rlplatform.data.shards import Shard, load_replay, save_replay
from rlplatform.data.spaces import Spaces
from rlplatform.envs.collector import Collector, Mode
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.pool import Pool, summarise
from rlplatform.errors import InputError
from rlplatform.experiment import Checkpoint, Context, Experiment, Metric, Resources
from rlplatform.nn.controller import prepared_shapes
from rlplatform.runs.metrics import Means
from rlplatform.runtime.devices import choose_device
from rlplatform.seeding import derive_seed

log = logging.getLogger(__name__)
LARGEST_REWARD = 5  # after scaling, with reward_scale=auto


class TDMPC(Experiment):
    Config = TDMPCConfig
    metric = Metric("eval/return", "max")
    phase = "online"

    @classmethod
    def check(cls, config: TDMPCConfig) -> None:
        spaces = EnvFactory.resolve(config.env).check()
        if 0 < config.steps < config.warmup_steps:
            log.warning(
                f"steps is {config.steps} and warmup_steps is {config.warmup_steps}, so the run "
                "may end before it has learned anything."
            )
        rows = min(config.replay.capacity, config.steps // config.env.action_repeat)
        needed, memory = rows * _observation_bytes(config, spaces), psutil.virtual_memory().total
        if needed > memory:
            log.warning(
                f"Replay will grow to {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f} GB. Lower replay.capacity or model.image_size."
            )

    @classmethod
    def resources(cls, config: TDMPCConfig) -> Resources:
        """Replay reserves nothing. Collectors on a GPU share half of it, beside the learner."""
        on_gpu = _collector_device(config).type == "cuda"
        return Resources(cpus=config.workers * config.threads, gpus=0.5 if on_gpu else 0)

    @classmethod
    def predictor(
        cls, config: TDMPCConfig, checkpoint: Checkpoint
    ) -> tuple[Policy, tuple[Any, ...]]:
        saved = checkpoint.read("policy")
        policy = Policy(config, Spaces.from_state_dict(saved["spaces"]))
        policy.load_state_dict(saved["weights"])
        return policy, policy.example_inputs()

    def __init__(self, config: TDMPCConfig, context: Context) -> None:
        self.config, self.context = config, context
        factory = EnvFactory.resolve(config.env)
        spaces, renders = factory.examine()
        device = _collector_device(config)
        where = str(device) if config.runtime == "local" else device.type  # Ray picks the index.
        share = math.floor(1e4 * self.resources(config).gpus / config.workers) / 1e4
        arguments = (factory, partial(Policy, config, spaces), where, config.threads)
        collectors = [
            context.spawn(Collector, *arguments, cpus=config.threads, gpus=share)
            for _ in range(config.workers)
        ]
        self.pool = Pool(collectors, context, film=renders and config.eval_video)
        replay = config.replay
        self.replay = context.spawn(
            Replay, replay.capacity, config.horizon, replay.alpha, replay.beta, config.model.frames
        )
        self.policy = Policy(config, spaces).to(context.device)
        self.agent = Agent(config, self.policy.model)
        self.learner = Learner(self.agent, self.replay, _observation_bytes(config, spaces))

        self.step = 0  # where the last whole round ended
        self.collected = 0  # steps, which is more than `step` while a round's updates are owed
        self.episodes = 0
        self.scaled = False  # whether states and rewards have been given their scale
        self.means = Means()  # of the round in progress
        self.shards: list[Shard] = []

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        """One round. A simulator cannot be saved, so its episodes always run to their end."""
        if self.collected == self.step and not self._collect():
            return self.step, {}
        if self.collected >= self.config.warmup_steps:
            if not self.scaled:
                self._fit_scales()
            if not self.learner.catch_up(self.collected, self.means, lambda: self.context.stopping):
                return self.step, {}
        self.step = self.collected
        self.policy.set_step(self.step)
        return self.step, self.means.pop() | {
            "total/episodes": self.episodes,
            "total/updates": self.learner.updates,
            "total/skipped_updates": self.learner.updates - self.agent.applied,
        }

    def evaluate(self, seed: int) -> Mapping[str, float]:
        seeds = [derive_seed(seed, episode) for episode in range(self.config.eval_episodes)]
        return self.pool.evaluate(self.policy, seeds)

    def save(self, checkpoint: Checkpoint) -> None:
        spaces, weights = self.policy.spaces.state_dict(), self.policy.state_dict()
        checkpoint.write("policy", {"spaces": spaces, "weights": weights, "scaled": self.scaled})
        checkpoint.write("agent", self.agent.state_dict())
        counters = {"step": self.step, "collected": self.collected, "episodes": self.episodes}
        checkpoint.write(
            "progress", counters | {"learner": self.learner.state_dict(), "means": self.means.sums}
        )
        self.shards = save_replay(self.replay, checkpoint, "replay", self.shards)

    def load(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.agent.load_state_dict(checkpoint.read("agent"))
        progress = checkpoint.read("progress")
        self.step, self.collected = progress["step"], progress["collected"]
        self.episodes, self.means = progress["episodes"], Means(progress["means"])
        self.learner.load_state_dict(progress["learner"])
        self.shards = load_replay(self.replay, checkpoint, "replay")

    def load_weights(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.read("policy")
        theirs, ours = Spaces.from_state_dict(saved["spaces"]), self.policy.spaces
        if theirs != ours:
            raise InputError(
                f"The stored model was trained on {theirs}. But {self.config.env.id} now has "
                f"{ours}. Use the environment and `env` settings that it was trained with."
            )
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
        self.agent.target_encoder.load_state_dict(self.policy.model.encoder.state_dict())
        self.agent.target_q.load_state_dict(self.policy.model.q.state_dict())

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"total": self.policy.model, **dict(self.policy.model.named_children())}
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}

    def _collect(self) -> bool:
        """Add a round's episodes to replay. False if a stop cut it short, leaving no trace."""
        config, began = self.config, time.perf_counter()
        numbers = range(self.episodes, self.episodes + config.workers * config.envs_per_worker)
        seeds = [derive_seed(config.seed, "episode", number) for number in numbers]
        at_random = self.step < config.warmup_steps and not config.init_from
        mode: Mode = "random" if at_random else "explore"
        try:
            outcomes = self.pool.collect(self.policy, seeds, mode, config.envs_per_worker)
        except Exception:
            if self.context.stopping:  # The same signal may have ended a simulator's process.
                return False
            raise
        episodes = [outcome.episode for outcome in outcomes if outcome.episode]
        self.replay.call("add", episodes).result()
        if self.scaled and config.reward_scale == "auto":
            # A bonus that the warm-up never met can dwarf the rewards that set the scale.
            largest = max(float(np.abs(episode.rewards).max()) for episode in episodes)
            if (scaled := largest * float(self.policy.model.reward_scale)) > 5 * LARGEST_REWARD:
                self.agent.rescale_rewards(LARGEST_REWARD / scaled)
                log.info("A reward of size %.4g lowers reward_scale to fit it.", largest)

        steps = sum(outcome.steps for outcome in outcomes)
        self.collected, self.episodes = self.collected + steps, numbers.stop
        self.learner.owed += config.utd * sum(map(len, episodes))
        seconds = time.perf_counter() - began
        self.means.add(summarise(outcomes, "train") | {"time/collect": seconds / steps})
        return True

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
        model.reward_scale.fill_(scale)
        self.scaled = True


def _collector_device(config: TDMPCConfig) -> torch.device:
    return choose_device("cpu" if config.collector_device == "cpu" else config.device)


def _observation_bytes(config: TDMPCConfig, spaces: Spaces) -> int:
    shapes = prepared_shapes(spaces, config.model.image_size)
    return sum(math.prod(shape) * (4 if key == "state" else 1) for key, shape in shapes.items())
