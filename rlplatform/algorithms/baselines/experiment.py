"""RLlib's algorithms as experiments. RLlib trains, and evaluation is the same as TD-MPC's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from rlplatform import Checkpoint, Context, Experiment, Metric, Resources, Setup, StartInfo
from rlplatform.algorithms.baselines.config import BaselineConfig, PPOConfig, SACConfig
from rlplatform.algorithms.baselines.environment import Flattened
from rlplatform.algorithms.baselines.policy import BaselinePolicy
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.core.spaces import Spaces
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.experiment.local_worker import LocalWorker
from rlplatform.rl.collector import Collector
from rlplatform.rl.pool import EVALUATION_BATCH, CollectorPool

if TYPE_CHECKING:
    from rlplatform.runtime.rllib import RLlibTrainer


class Baseline(Experiment):
    metric = Metric("eval/return", "max")
    phase = "online"

    @classmethod
    @contextmanager
    def open_inputs(cls, config: BaselineConfig, start: StartInfo) -> Iterator[Setup]:
        if config.runtime != "ray" and start.purpose != "evaluate":
            raise InputError(f"{config.experiment} is RLlib's, which needs Ray. Set runtime=ray.")
        factory = EnvFactory.resolve(config.env)
        env_info = factory.check(discrete=isinstance(config, PPOConfig))
        if images := [each.name for each in env_info.spaces.inputs if each.kind == "image"]:
            raise InputError(
                f"env.id: {factory.id} has the image {images[0]}, and {config.experiment} takes "
                "states only. Leave it out with env.wrappers, or use TD-MPC."
            )
        if start.checkpoint:
            saved = start.checkpoint.read("policy")
            theirs = Spaces.from_state_dict(saved["spaces"])
            if (theirs, saved["hidden"]) != (env_info.spaces, config.hidden):
                raise InputError(
                    f"The stored model has {theirs}, and hidden={saved['hidden']}. This run has "
                    f"{env_info.spaces}, and hidden={config.hidden}. Make them agree."
                )
        yield Setup(partial(cls, config, factory=factory, env_info=env_info), cls.metric)

    @classmethod
    def resources(cls, config: BaselineConfig) -> Resources:
        """With workers=1, RLlib collects in the learner's own process."""
        actors = config.workers if config.workers > 1 else 0
        return Resources(cpus=actors, workers=actors)

    @classmethod
    def predictor(
        cls, config: BaselineConfig, checkpoint: Checkpoint
    ) -> tuple[BaselinePolicy, tuple[Any, ...]]:
        saved = checkpoint.read("policy")
        policy = _policy(config, Spaces.from_state_dict(saved["spaces"]))
        policy.load_state_dict(saved["weights"])
        return policy, policy.example_inputs()

    def __init__(
        self, config: BaselineConfig, context: Context, factory: EnvFactory, env_info: EnvInfo
    ) -> None:
        self.config, self.context, self.factory = config, context, factory
        self.policy, self.step = _policy(config, env_info.spaces), 0
        self.collector = LocalWorker(
            Collector, [factory], partial(_policy, config, env_info.spaces), "cpu", config.threads
        )
        video = env_info.renders and config.eval_video
        self.pool = CollectorPool([self.collector], context, video, EVALUATION_BATCH, None)
        self.trainer: RLlibTrainer | None = None  # built at the first `advance`, as it is slow
        self.stored: dict[str, Any] = {}  # the trainer's state, until the trainer is built
        self.shards: list[tuple[int, str]] = []  # each one's transitions, and its file
        self.source: Checkpoint | None = None

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        self.trainer = self.trainer or self._start()
        decisions, metrics = self.trainer.iterate()
        self.step += decisions * self.config.env.action_repeat
        self.policy.copy_layers(self.trainer.actor_layers())
        if not all(each.isfinite().all() for each in self.policy.parameters()):
            raise FloatingPointError(f"Training has diverged at step {self.step}. Lower `lr`.")
        return self.step, metrics

    def evaluate(self, seed: int) -> Mapping[str, float]:
        return self.pool.evaluate(self.policy, seed, self.config.eval_episodes)[0]

    def save(self, checkpoint: Checkpoint) -> None:
        saved = {"spaces": self.policy.spaces.state_dict(), "hidden": self.config.hidden}
        checkpoint.write("policy", saved | {"weights": self.policy.state_dict()})
        checkpoint.write("learner", self.trainer.state_dict() if self.trainer else self.stored)
        while sum(count for count, _ in self.shards[1:]) >= getattr(self.config, "capacity", 1):
            del self.shards[0]
        for _, path in self.shards:
            checkpoint.keep_shard(path)
        if rows := self.trainer and self.trainer.take_new_transitions():
            self.shards.append((len(rows["rewards"]), checkpoint.write_shard("replay", rows)))
        checkpoint.write("replay", self.shards)

    def load(self, checkpoint: Checkpoint) -> None:
        self.policy.load_state_dict(checkpoint.read("policy")["weights"])
        self.stored, self.shards = checkpoint.read("learner"), checkpoint.read("replay")
        self.step, self.source = checkpoint.step, checkpoint

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.policy.load_state_dict(checkpoint.read("policy")["weights"])
        self.stored = {k: x for k, x in checkpoint.read("learner").items() if k != "optimizers"}

    def close(self) -> None:
        self.collector.close()
        if self.trainer:
            self.trainer.close()

    def _start(self) -> "RLlibTrainer":
        from rlplatform.runtime.rllib import RLlibTrainer

        make_env = partial(Flattened, self.factory, self.policy.spaces)
        seed = derive_seed(self.config.seed, "rllib", self.step) // 2  # RLlib adds to it.
        trainer = RLlibTrainer(self.config, make_env, self.context.device, seed, self.step)
        if self.stored:
            trainer.load_state_dict(self.stored)
        for _, path in self.shards:
            assert self.source
            trainer.restore_transitions(self.source.read_shard(path))
        return trainer


class SAC(Baseline):
    Config = SACConfig


class PPO(Baseline):
    Config = PPOConfig


def _policy(config: BaselineConfig, spaces: Spaces) -> BaselinePolicy:
    return BaselinePolicy(config, spaces, squashed=isinstance(config, SACConfig))
