"""The schedule that all off-policy agents share: updates on a dataset, then rounds online.

In a round, the collectors add whole episodes or some steps to replay, and the agent then makes the
updates that those have earned.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlplatform import Checkpoint, Context, Metric, Resources, Setup, StartInfo
from rlplatform.core.errors import InputError
from rlplatform.core.faults import mark_intact
from rlplatform.core.means import Means
from rlplatform.core.spaces import Spaces
from rlplatform.experiment.changes import overridden
from rlplatform.experiment.interface import LedExperiment
from rlplatform.experiment.networks import modules_of, refuse_diverged
from rlplatform.rl.agent import Agent
from rlplatform.rl.collection import Collection, check_rounds, warn_of_long_evaluations
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.data_parallel import Leader, Team, check_learners, follow
from rlplatform.rl.footprint import check_footprint
from rlplatform.rl.held_out import held_out_scores, warn_if_too_fast
from rlplatform.rl.inputs import TaskInputs, open_task
from rlplatform.rl.learner import Learner
from rlplatform.rl.policy import Policy
from rlplatform.rl.pool import collector_resources
from rlplatform.rl.replay import Shard, load_replay, save_replay
from rlplatform.rl.replay_setup import spawn_replay
from rlplatform.rl.scores import Diagnose

if TYPE_CHECKING:
    from rlplatform.rl.realtime.collection import RealTimeCollection


class OffPolicyExperiment(LedExperiment):
    """A subclass supplies `make_policy` and `make_agent`."""

    Config: ClassVar[type[OffPolicyConfig]] = OffPolicyConfig
    metric = Metric("eval/return", "max")
    held_out_metric: ClassVar[str] = "eval/action_error"  # shown where no episode can be played
    data_parallel: ClassVar[bool] = False  # whether its agent's update can use `Agent.learners`
    _remedy_for_leaving_the_data: ClassVar[str] = "Train for longer, or on more episodes."

    @classmethod
    @abstractmethod
    def make_policy(cls, config: Any, spaces: Spaces) -> Policy:
        """The untrained policy. The learner, each collector and `rlplatform.load` build one."""

    @abstractmethod
    def make_agent(self, policy: Any) -> Agent:
        """The agent that trains `policy`, which is already on its device."""

    @classmethod
    def check_inputs(cls, config: Any, inputs: TaskInputs) -> None:
        """Raise `InputError` for an environment or a dataset that this agent cannot take."""

    @classmethod
    @contextmanager
    def open_inputs(cls, config: OffPolicyConfig, start: StartInfo) -> Iterator[Setup]:
        cls.check(config)
        check_learners(config, cls.__name__, cls.data_parallel, cls.resources(config).ranks)
        with open_task(config, start) as inputs:
            check_rounds(config, inputs)
            cls.check_inputs(config, inputs)
            measured = cls._measure(config, inputs.spaces, training=start.purpose != "evaluate")
            config = overridden(config, measured) if measured else config
            config = config._settled(inputs.spaces)
            if start.purpose != "evaluate":
                make_policy = partial(cls.make_policy, config, inputs.spaces)
                check_footprint(config, inputs, make_policy, start)
                warn_of_long_evaluations(config, inputs)
            fingerprint = inputs.dataset.fingerprint if inputs.dataset else None
            build = partial(cls, config, inputs=inputs)
            metric = cls._metric_for(config, inputs)
            yield Setup(build, metric, fingerprint, _hand_over=inputs.hand_over, _measured=measured)

    @classmethod
    def _measure(cls, config: Any, spaces: Spaces, training: bool) -> dict[str, Any]:
        """The settings that depend on this machine, if any have yet to be chosen."""
        return {}

    @classmethod
    def _metric_for(cls, config: OffPolicyConfig, inputs: TaskInputs) -> Metric:
        if inputs.plays_evaluations(config):
            return Metric("eval/classifier_return", "max") if inputs.reward_model else cls.metric
        # A loss cannot rank policies, since even an untrained model can have a very low one.
        if inputs.dataset and inputs.dataset.held_out:
            return Metric(cls.held_out_metric, "min", ranked=False)
        if inputs.factory and config.steps:
            return Metric("train/return", "max", ranked=False)
        return Metric("train/loss", "min", ranked=False)

    @classmethod
    def resources(cls, config: OffPolicyConfig) -> Resources:
        ranks = config.learners if config.learners > 1 else 0  # One learner needs no Ray Train.
        return replace(collector_resources(config), ranks=ranks)

    @classmethod
    def predictor(cls, config: Any, checkpoint: Checkpoint) -> tuple[Policy, tuple[Any, ...]]:
        saved = checkpoint.read("policy")
        spaces = Spaces.from_state_dict(saved["spaces"])
        if measured := cls._measure(config, spaces, training=False):
            config = overridden(config, measured)
        policy = cls.make_policy(config._settled(spaces), spaces)
        policy.load_state_dict(saved["weights"])
        return policy, policy.example_inputs()

    def __init__(self, config: Any, context: Context, inputs: TaskInputs) -> None:
        self.config, self.context, self._inputs = config, context, inputs
        make_policy = partial(self.make_policy, config, inputs.spaces)
        self._team = Team(context) if context.world_size > 1 else None
        self._collection: Collection | RealTimeCollection | None = None
        if inputs.robot_process:
            from rlplatform.rl.realtime import collection  # It loads PyAV.

            self._collection = collection.RealTimeCollection(config, context, inputs, make_policy)
        elif inputs.factories and context.rank == 0:
            self._collection = Collection(config, context, inputs, make_policy)
        self.policy = make_policy().to(context.device)
        if context.rank == 0:
            self.replay = spawn_replay(config, context, inputs, self.policy)
        self._build_agent()

        self.step = 0  # offline updates, and then the steps of whole rounds
        self._collected = 0  # equals `step`, except while a round's updates are pending
        self._calibrated = False
        self._pretrained_at = config.offline_steps or None  # the step at which pretraining ends
        self._means = Means()  # of the metrics that have not been reported yet
        self._shards: list[Shard] = []
        if inputs.dataset and context.rank == 0:
            self._calibrate()

    def follow_rank_0(self) -> None:
        assert self._team
        follow(self.agent, self._team)

    @property
    def phase(self) -> str:  # type: ignore[override]
        return "offline" if 0 < self.config.offline_steps >= self.step else "online"

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        if self._inputs.dataset:
            self._calibrate()  # `init_from` may name a run that never got as far.
            if self._inputs.dataset.terminates:
                self._notice_termination()
        offline = self.step < self.config.offline_steps
        report = self._train_offline(target) if offline else self._play_round()
        self._learner.set_step(self.step)
        if self.context.stopping:
            self._close_robot()
        if not report:
            return self.step, {}
        episodes = self._collection.episodes if self._collection else 0
        totals = {"total/episodes": episodes, "total/updates": self.agent.updates}
        totals["total/skipped_updates"] = self._learner.skipped_updates
        return self.step, self._means.pop() | totals

    def evaluate(self, seed: int) -> Mapping[str, float]:
        scores: dict[str, float] = {}
        if (dataset := self._inputs.dataset) and dataset.held_out:
            losses = partial(self._learner.held_out_losses, self.step, seed)
            scores |= held_out_scores(self.policy, self.replay, dataset, losses, seed)
            if self.step == self._pretrained_at:
                warn_if_too_fast(scores, self._remedy_for_leaving_the_data)
        if self._collection and self._inputs.plays_evaluations(self.config):
            wanted = self.config.diagnostics and not self._inputs.evaluating
            with self._playing():
                diagnose = self._diagnoser() if wanted else None
                scores |= self._collection.evaluate(self.policy, seed, diagnose)
        return scores

    def _diagnoser(self) -> Diagnose | None:
        """An agent with a model can say how well that describes an evaluation's episodes."""
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        if self.context.stopping:
            self._close_robot()
        refuse_diverged(self.agent, self.step)
        policy = {"spaces": self.policy.spaces.state_dict(), "weights": self.policy.state_dict()}
        checkpoint.write("policy", policy | {"scaled": self._calibrated})
        checkpoint.write("agent", self.agent.state_dict())
        dataset, reward_model = self._inputs.dataset, self._inputs.reward_model
        progress = {  # These keys are part of the run format.
            "step": self.step,
            "collected": self._collected,
            **(self._collection.state_dict() if self._collection else {"episodes": 0}),
            "offline": min(self.step, self.config.offline_steps),
            "dataset": dataset and dataset.origin,
            "classifier": reward_model and reward_model.fingerprint,
            "learner": self._learner.state_dict(),
            "means": self._means.sums,
        }
        checkpoint.write("progress", progress)
        self._shards = save_replay(self.replay, checkpoint, self._shards)

    def load(self, checkpoint: Checkpoint) -> None:
        self._load_policy(checkpoint)
        agent, progress = checkpoint.read("agent"), checkpoint.read("progress")
        if "skipped" not in (learner := progress["learner"]):  # TD-MPC's agent once counted them.
            learner["skipped"] = learner["updates"] - agent["applied"]
        self.agent.load_state_dict(agent)
        self.step, self._collected = progress["step"], progress["collected"]
        self._means = Means(progress["means"])
        if self._collection:
            self._collection.load_state_dict(progress)
        self._learner.load_state_dict(learner)
        self._shards = load_replay(self.replay, checkpoint)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self._load_policy(checkpoint)
        self._build_agent()  # A new agent copies its target networks from the loaded weights.
        self._pretrained_at = 0

    def parameter_counts(self) -> Mapping[str, int]:
        modules = modules_of(self.agent)
        return {name: sum(p.numel() for p in x.parameters()) for name, x in modules.items()}

    def close(self) -> None:
        self._close_robot()
        if self._team:
            self._team.dismiss()
        if self._collection:
            self._collection.close()

    @contextmanager
    def _playing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._close_robot()
            if self._learner.diverging:  # That may well be what broke the environment.
                mark_intact(error, False)
            raise

    def _close_robot(self) -> None:
        """Also called as soon as a stop is seen, so that a robot does not wait for the save."""
        if self._inputs.robot:
            self._inputs.robot.close()
        if self._inputs.robot_process:
            self._inputs.robot_process.halt()

    def _build_agent(self) -> None:
        self.agent = self.make_agent(self.policy)
        if self.context.rank == 0:
            parts = self.agent, self.replay, lambda: self.context.stopping
            self._learner = Leader(*parts, self._team) if self._team else Learner(*parts)

    def _load_policy(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.read("policy")
        weights = saved["weights"]
        if (stored := Spaces.from_state_dict(saved["spaces"])).tasks:
            weights = self.policy.adapt_weights(weights, stored)
        old = {key: x.shape for key, x in weights.items()}
        new = {key: x.shape for key, x in self.policy.state_dict().items()}
        if misfit := next((key for key in old | new if old.get(key) != new.get(key)), None):
            raise InputError(
                f"init_from: the stored networks differ from this run's, first at {misfit}. Give "
                "the networks the same kind and sizes as in that run's config.yaml."
            )
        self.policy.load_state_dict(weights)
        self._calibrated = saved["scaled"]

    def _calibrate(self) -> None:
        """Done only once, because scales that went on moving would shift all that was learned."""
        if not self._calibrated:
            self.agent.calibrate(self.replay.call("statistics").result())
            self._calibrated = True

    def _notice_termination(self) -> None:
        """Called when replay gains an episode that has terminated."""

    def _train_offline(self, target: int) -> bool:
        """Returns whether a row is due. Until one is, metrics gather here, wherever it pauses."""
        config = self.config
        self._learner.train_offline(target, self._means)
        self.step = self._collected = self.agent.updates
        periods = (config.log_every, config.eval_every, config.offline_steps)
        return any(self.step % period == 0 for period in periods)

    def _play_round(self) -> bool:
        """Returns False if a stop cut it short. Episodes under way are then played again later."""
        if self._collected == self.step and not self._collect():
            return False
        if self.config._is_past_warmup(self._collected):
            self._calibrate()
            assert self._collection
            enough = partial(self._collection.interrupts, self.policy)
            if not self._learner.train_online(self._collected, self._means, enough):
                return False
        self.step = self._collected
        return True

    def _collect(self) -> bool:
        """Add a round to replay. Returns False, with nothing changed, after a stop."""
        assert self._collection
        config, updates = self.config, self.agent.updates
        try:
            with self._playing():
                episodes, steps, metrics = self._collection.collect(self.policy, self.step, updates)
        except Exception:
            if self.context.stopping:  # The same signal may have ended a simulator's process.
                return False
            raise
        if config.reward_shift:
            episodes = [replace(e, rewards=e.rewards + config.reward_shift) for e in episodes]
        self._learner.flush_writes()  # The offline phase may have left some.
        self.replay.call("add", episodes).result()
        if any(each.terminated for each in episodes):
            self._notice_termination()
        if self._calibrated and episodes:
            self._learner.observe_rewards(np.concatenate([each.rewards for each in episodes]))

        self._collected += steps
        self._learner.pending_updates += config.utd * sum(map(len, episodes))
        self._means.add(metrics)
        return True
