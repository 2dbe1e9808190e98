"""Opening the environment and the dataset, and checking that they fit each other."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces
from rlplatform.data.config import DatasetConfig
from rlplatform.data.matching import adopt
from rlplatform.data.sources import Target
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.robot import RobotEnv
from rlplatform.experiment.interface import StartInfo
from rlplatform.nn.prepare import prepared_shapes
from rlplatform.rl.config import OffPolicyConfig, Reading
from rlplatform.rl.reward_model import RewardModel
from rlplatform.rl.tasks import describe_task, list_tasks, longest_episode, shared_spaces
from rlplatform.storage import eviction

if TYPE_CHECKING:
    from rlplatform.rl.realtime.process import RobotProcess
    from rlplatform.rl.recording import Recording
    from rlplatform.rl.transitions import Transitions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskInputs:
    """What the agent learns from: an environment, a dataset, or both."""

    spaces: Spaces
    shapes: dict[str, tuple[int, ...]]  # of a prepared observation, as a policy has them
    factories: tuple[EnvFactory, ...]  # of the first tasks in `spaces.tasks`. The others have none.
    env_info: EnvInfo | None  # of the first
    robot: RobotEnv | None
    dataset: "Transitions | None"
    reward_model: RewardModel | None
    evaluating: bool = False  # True in `rlplatform eval`, which loads weights as `init_from` does
    recording: "Recording | None" = None  # of `robot`
    # In real time, a process of its own has the robot and makes the recording.
    robot_process: "RobotProcess | None" = None
    limit: list[float] | None = None  # `env.max_action_change`, or what the demonstrations give
    hand_over: Callable[[str], AbstractContextManager[Any]] | None = None

    @property
    def factory(self) -> EnvFactory | None:
        return self.factories[0] if self.factories else None

    def plays_evaluations(self, config: OffPolicyConfig) -> bool:
        """In real time, training does not stop to evaluate."""
        wanted = self.evaluating or not self.robot_process
        return bool(self.factories and config.eval_episodes and wanted)

    def reading(self, config: OffPolicyConfig) -> Reading:
        classifier = config.classifier if self.reward_model else None
        return Reading(self.spaces, self.shapes, config.env.action_repeat, classifier)


@contextmanager
def open_task(config: OffPolicyConfig, start: StartInfo) -> Iterator[TaskInputs]:
    checkpoint, evaluating = start.checkpoint, start.purpose == "evaluate"
    stored = Spaces.from_state_dict(checkpoint.read("policy")["spaces"]) if checkpoint else None
    progress = checkpoint.read("progress") if checkpoint and (start.resumed or evaluating) else {}
    tasks, origin = list_tasks(config, start, stored), progress.get("dataset")
    if start.resumed:
        _refuse_changed_phases(config, progress)
    if evaluating and config.env._is_set and not config.eval_episodes:
        raise InputError("This run has eval_episodes=0. Say how many to play with --episodes N.")

    reward_model = _load_reward_model(config, start)
    with eviction.holding(), ExitStack() as stack:
        open_one = partial(_open_one, config, start, stack, reward_model)
        if tasks:
            each = {}
            for task in tasks:
                own = origin.get(task.name) if origin else None
                try:
                    each[task.name] = open_one(task.env, task.dataset, task.stored, own)
                except InputError as error:
                    raise InputError(f"Task {task.name}: {error}") from None
            described = [describe_task(task, each[task.name]) for task in tasks]
            spaces = shared_spaces(described, config.model.image_size, stored)
            inputs = _together(each, spaces, config, start)
        else:
            plain = stored and replace(stored, decisions=None)  # It is no part of a cache's key.
            inputs = open_one(config.env, config.dataset, plain, origin)
            learned = stored.decisions if stored and progress else None
            spaces = replace(inputs.spaces, decisions=learned or longest_episode(inputs))
            inputs = replace(inputs, spaces=spaces)
        if not evaluating:
            _warn_of_budget(config._settled(inputs.spaces))
        elif inputs.dataset and not (inputs.dataset.held_out or inputs.factories):
            raise InputError("This run has no held-out episodes. Evaluate it with an env.id.")
        yield replace(inputs, evaluating=evaluating)


def _open_one(
    config: OffPolicyConfig,
    start: StartInfo,
    stack: ExitStack,
    reward_model: RewardModel | None,
    env: EnvConfig,
    data: DatasetConfig,
    stored: Spaces | None,
    origin: tuple[str, str] | None,
) -> TaskInputs:
    """One task. `stored` and `origin` are a checkpoint's record of its spaces and its dataset."""
    spaces, evaluating = stored, start.purpose == "evaluate"
    factory = env_info = connected = dataset = None
    if start.resumed and bool(data.path) != bool(origin):
        raise InputError(
            "dataset.path: a run cannot gain or lose its dataset, and this one had "
            f"{f'the one in {origin[1]}' if origin else 'none'}. Put the old value back, or start "
            "a run of another name with init_from."
        )
    if env.id:
        if env.exclusive:
            from rlplatform.rl.robot_setup import connect_robot  # It loads every reader.

            connected = connect_robot(config, start, stack)
            factory, env_info = connected.factory, connected.info
        else:
            factory = EnvFactory.resolve(env)
            env_info = factory.check()
        timing, offered = (env_info.rates, env.action_repeat), env_info.spaces
        spaces = adopt(stored, offered, factory.id, *timing) if stored else offered
        if reward_model:
            reward_model = reward_model.in_environment(offered, factory.id)

    if data.path and not (evaluating and factory):
        from rlplatform.rl.transitions import prepare_transitions  # It loads every reader.

        target = Target("the stored model", stored, stored=True) if stored else None
        if factory and spaces:
            target = Target(factory.id, spaces, stored is not None, *timing, offered)
        other_revision = evaluating and "@" in str(data.path)  # It may ask the Hub for one.
        dataset = prepare_transitions(
            data,
            target,
            config.model.image_size,
            config.reward_shift,
            reward_model=reward_model,
            expected=origin[0] if origin and start.resumed else None,
            trained_on=origin[1] if origin and not other_revision else None,
            build=start.purpose != "check",
        )
        spaces = dataset.spaces
    assert spaces
    shapes, factories = (
        prepared_shapes(spaces, config.model.image_size),
        (factory,) if factory else (),
    )
    inputs = TaskInputs(spaces, shapes, factories, env_info, None, dataset, reward_model)
    return replace(inputs, **connected.inputs_for(spaces, config)) if connected else inputs


def _together(
    tasks: dict[str, TaskInputs], spaces: Spaces, config: OffPolicyConfig, start: StartInfo
) -> TaskInputs:
    dataset = None
    if datasets := {name: each.dataset for name, each in tasks.items() if each.dataset}:
        from rlplatform.rl.task_datasets import join_datasets

        dataset = join_datasets(datasets, spaces, build=start.purpose != "check")
    return replace(
        next(iter(tasks.values())),  # Only a run of one task has a robot or a classifier.
        spaces=spaces,
        shapes=prepared_shapes(spaces, config.model.image_size),
        factories=tuple(each.factory for each in tasks.values() if each.factory),
        dataset=dataset,
    )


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
    if 0 < config.steps < config._warmup:
        log.warning(
            f"steps is {config.steps} and warmup_steps is {config._warmup}, so the run "
            "may end before it has learned anything."
        )
