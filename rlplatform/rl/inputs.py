"""All that comes before Ray starts: checking the environment and the dataset against each other."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.core import machine
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces
from rlplatform.data.matching import adopt
from rlplatform.data.sources import Target
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.robot import RobotEnv
from rlplatform.experiment.interface import StartInfo
from rlplatform.nn.prepare import prepared_shapes
from rlplatform.rl.reward_model import RewardModel
from rlplatform.rl.transitions import Transitions, prepare_transitions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskInputs:
    """What the agent learns from: an environment, a dataset, or both."""

    spaces: Spaces
    factory: EnvFactory | None
    traits: EnvInfo | None
    robot: RobotEnv | None
    dataset: Transitions | None
    judge: RewardModel | None


@contextmanager
def open_world(config: TDMPCConfig, start: StartInfo) -> Iterator[TaskInputs]:
    weights, evaluating = start.checkpoint, start.purpose == "evaluate"
    spaces = Spaces.from_state_dict(weights.read("policy")["spaces"]) if weights else None
    progress = weights.read("progress") if weights and start.resumed else None
    if progress:
        _refuse_another_history(config, progress)
    if evaluating and config.env.id and not config.eval_episodes:
        raise InputError("This run has eval_episodes=0. Say how many to play with --episodes N.")

    judge = _judge(config, start)

    with ExitStack() as stack:
        factory = traits = robot = dataset = None
        if config.env.id:
            factory = EnvFactory.resolve(config.env)
            if config.env.exclusive:
                film = config.eval_video and config.eval_episodes > 0
                robot = stack.enter_context(closing(RobotEnv(factory, render=film)))
                traits = factory.describe(robot)
            else:
                traits = factory.check()
            timing = traits.rates, config.env.action_repeat
            spaces = adopt(spaces, traits.spaces, factory.id, *timing) if spaces else traits.spaces

            if judge:
                judge = judge.in_environment(traits.spaces, factory.id)

        if config.dataset.path and not (evaluating and factory):
            target = Target("the stored model", spaces, stored=True) if spaces else None
            if factory and traits and spaces:
                target = Target(factory.id, spaces, weights is not None, *timing, traits.spaces)
            dataset = prepare_transitions(
                config.dataset,
                target,
                config.model.image_size,
                config.reward_shift,
                judge=judge,
                expected=progress and progress["dataset"],
                build=start.purpose != "check",
            )
            spaces = dataset.spaces
            if evaluating and not dataset.held_out:
                raise InputError("This run has no held-out episodes. Evaluate it with an env.id.")
            if config.reward_scale == "return_range" and not dataset.return_range:
                raise InputError(
                    "reward_scale is return_range, and every episode of the dataset has the same "
                    "return. Use a number, or auto."
                )
        assert spaces
        if not evaluating:
            _warn_of_budget(config, spaces)
        yield TaskInputs(spaces, factory, traits, robot, dataset, judge)


def observation_bytes(config: TDMPCConfig, spaces: Spaces) -> int:
    shapes = prepared_shapes(spaces, config.model.image_size)
    return sum(math.prod(shape) * (4 if key == "state" else 1) for key, shape in shapes.items())


def _judge(config: TDMPCConfig, start: StartInfo) -> RewardModel | None:
    each = config.classifier
    judge = (
        RewardModel.load(each.run, each.reward, each.terminate, each.cameras) if each.run else None
    )
    if start.checkpoint and (start.resumed or start.purpose == "evaluate"):
        before = start.checkpoint.read("progress").get("classifier")
        if before != (judge and judge.fingerprint):
            message = (
                f"classifier.run: this run learned from {'another' if before else 'no'} classifier."
            )
            if start.resumed:
                raise InputError(
                    f"{message} One that is trained further is another. Give a copy of the old "
                    "one, or start a run of another name with init_from."
                )
            log.warning("%s", message)
    return judge


def _refuse_another_history(config: TDMPCConfig, progress: dict[str, Any]) -> None:
    if bool(config.dataset.path) != bool(progress.get("dataset")):
        was = f"the one in {progress['dataset'][1]}" if progress.get("dataset") else "none"
        raise InputError(
            f"dataset.path: a run cannot gain or lose its dataset, and this one had {was}. Put "
            "the old value back, or start a run of another name with init_from."
        )
    done = progress.get("offline", 0)
    if config.offline_steps < done or (progress["episodes"] and config.offline_steps != done):
        since = ", and has gone online since" if progress["episodes"] else ""
        raise InputError(
            f"offline_steps is {config.offline_steps}, but the run has made {done} offline "
            f"updates{since}. Set offline_steps={done}, or use another name."
        )


def _warn_of_budget(config: TDMPCConfig, spaces: Spaces) -> None:
    if not config.env.id:
        log.info("There is no env.id, so the run ends after offline_steps, and `steps` is unused.")
        return
    if 0 < config.steps < config.warmup_steps:
        log.warning(
            f"steps is {config.steps} and warmup_steps is {config.warmup_steps}, so the run "
            "may end before it has learned anything."
        )
    rows = min(config.replay.capacity, config.steps // config.env.action_repeat)
    needed, memory = rows * observation_bytes(config, spaces), machine.memory()
    if needed > memory:
        log.warning(
            f"Replay will grow to {needed / 1e9:.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB. Lower replay.capacity or model.image_size."
        )
