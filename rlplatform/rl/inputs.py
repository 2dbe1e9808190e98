"""Opening the environment and the dataset, and checking that they fit each other."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces
from rlplatform.data.matching import adopt
from rlplatform.data.sources import Target
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.robot import RobotEnv
from rlplatform.experiment.interface import StartInfo
from rlplatform.nn.prepare import prepared_shapes
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.reward_model import RewardModel
from rlplatform.rl.tasks import describe_task, shared_spaces
from rlplatform.storage import eviction

if TYPE_CHECKING:
    from rlplatform.rl.transitions import Transitions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskInputs:
    """What the agent learns from: an environment, a dataset, or both."""

    spaces: Spaces
    shapes: dict[str, tuple[int, ...]]  # of a prepared observation, as a policy has them
    factories: tuple[EnvFactory, ...]  # one for each task, in the order of `spaces.tasks`
    env_info: EnvInfo | None  # of the first
    robot: RobotEnv | None
    dataset: "Transitions | None"
    reward_model: RewardModel | None

    @property
    def factory(self) -> EnvFactory | None:
        return self.factories[0] if self.factories else None


@contextmanager
def open_task(config: OffPolicyConfig, start: StartInfo) -> Iterator[TaskInputs]:
    checkpoint, evaluating = start.checkpoint, start.purpose == "evaluate"
    spaces = Spaces.from_state_dict(checkpoint.read("policy")["spaces"]) if checkpoint else None
    progress = checkpoint.read("progress") if checkpoint and start.resumed else None
    if progress:
        _refuse_changed_phases(config, progress)
    if evaluating and config.env._is_set and not config.eval_episodes:
        raise InputError("This run has eval_episodes=0. Say how many to play with --episodes N.")

    reward_model = _load_reward_model(config, start)
    with eviction.holding(), ExitStack() as stack:
        factory = env_info = robot = dataset = None
        factories, tasks = [], []
        for entry in config.env.tasks:
            factories.append(each := EnvFactory.resolve(config.env._of_task(entry)))
            tasks.append(describe_task(entry.label, each, (found := each.check()).spaces))
            env_info = env_info or found
        if tasks:
            spaces = shared_spaces(tasks, config.model.image_size)
        if config.env.id:
            factories.append(factory := EnvFactory.resolve(config.env))
            if config.env.exclusive:
                video = config.eval_video and config.eval_episodes > 0
                robot = stack.enter_context(closing(RobotEnv(factory, render=video)))
                env_info = factory.describe(robot)
            else:
                env_info = factory.check()
            timing = env_info.rates, config.env.action_repeat
            offered = env_info.spaces
            spaces = adopt(spaces, offered, factory.id, *timing) if spaces else offered
            if reward_model:
                reward_model = reward_model.in_environment(offered, factory.id)

        if config.dataset.path and not (evaluating and factory):
            from rlplatform.rl.transitions import prepare_transitions  # It loads every reader.

            target = Target("the stored model", spaces, stored=True) if spaces else None
            if factory and spaces:
                target = Target(factory.id, spaces, checkpoint is not None, *timing, offered)
            dataset = prepare_transitions(
                config.dataset,
                target,
                config.model.image_size,
                config.reward_shift,
                reward_model=reward_model,
                expected=progress["dataset"][0] if progress else None,
                trained_on=_trained_on(config, start),
                build=start.purpose != "check",
            )
            spaces = dataset.spaces
            if evaluating and not dataset.held_out:
                raise InputError("This run has no held-out episodes. Evaluate it with an env.id.")
        assert spaces
        shapes = prepared_shapes(spaces, config.model.image_size)
        if not evaluating:
            _warn_of_budget(config)
        yield TaskInputs(spaces, shapes, tuple(factories), env_info, robot, dataset, reward_model)


def _trained_on(config: OffPolicyConfig, start: StartInfo) -> str | None:
    """Where this run's data was. An evaluation may ask for another revision on the Hub."""
    evaluating = start.purpose == "evaluate" and "@" not in str(config.dataset.path)
    if not (start.checkpoint and (start.resumed or evaluating)):
        return None
    dataset = start.checkpoint.read("progress").get("dataset")
    return dataset[1] if dataset else None


def _load_reward_model(config: OffPolicyConfig, start: StartInfo) -> RewardModel | None:
    reward_model = RewardModel.load(config.classifier) if config.classifier.run else None
    if start.checkpoint and (start.resumed or start.purpose == "evaluate"):
        before = start.checkpoint.read("progress").get("classifier")
        if before != (reward_model and reward_model.fingerprint):
            which = "another" if before else "no"
            message = f"classifier.run: this run learned from {which} classifier."
            if start.resumed:
                raise InputError(
                    f"{message} One that was trained further counts as another. Give a copy "
                    "of the old one, or start a run of another name with init_from."
                )
            log.warning("%s", message)
    return reward_model


def _refuse_changed_phases(config: OffPolicyConfig, progress: dict[str, Any]) -> None:
    if bool(config.dataset.path) != bool(progress.get("dataset")):
        was = f"the one in {progress['dataset'][1]}" if progress.get("dataset") else "none"
        raise InputError(
            f"dataset.path: a run cannot gain or lose its dataset, and this one had {was}. Put "
            "the old value back, or start a run of another name with init_from."
        )
    done = progress.get("offline", 0)
    online = progress["collected"] > done
    if config.offline_steps < done or (online and config.offline_steps != done):
        since = ", and has gone online since" if online else ""
        raise InputError(
            f"offline_steps is {config.offline_steps}, but the run has made {done} offline "
            f"updates{since}. Set offline_steps={done}, or use another name."
        )


def _warn_of_budget(config: OffPolicyConfig) -> None:
    if not config.env._is_set:
        log.info("There is no env.id, so the run ends after offline_steps, and `steps` is unused.")
        return
    if 0 < config.steps < config.warmup_steps:
        log.warning(
            f"steps is {config.steps} and warmup_steps is {config.warmup_steps}, so the run "
            "may end before it has learned anything."
        )
