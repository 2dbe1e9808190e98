"""Connecting a run to its robot, and checking all that can be checked before the arm moves."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlplatform.core.spaces import Spaces
from rlplatform.data.sources import Target
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.robot import RobotEnv
from rlplatform.experiment.interface import StartInfo
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.demonstrated import choose_limit, joinable, like_the_demonstrations
from rlplatform.rl.realtime import process
from rlplatform.rl.realtime.loop import refuse_untrained
from rlplatform.rl.recording import Recording

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Connected:
    factory: EnvFactory
    info: EnvInfo
    robot: RobotEnv | process.RobotProcess
    recording: Recording | None = None  # unless the robot's process makes it

    def inputs_for(self, spaces: Spaces, config: OffPolicyConfig) -> dict[str, Any]:
        """The fields of `TaskInputs` that describe the robot, for an agent with these spaces."""
        if isinstance(robot := self.robot, RobotEnv):
            return {"robot": robot, "recording": self.recording}
        target = Target(self.factory.id, spaces, True, whole=self.info.spaces)
        limit = choose_limit(config.env, config.dataset, target, robot.description()[1])
        return {"robot_process": robot, "limit": limit, "hand_over": partial(process.served, robot)}


def connect_robot(config: OffPolicyConfig, start: StartInfo, stack: ExitStack) -> Connected:
    _check_that_it_is_trained(config, start)
    factory = EnvFactory.resolve(like_the_demonstrations(config.env, config.dataset))
    if not config.env.realtime:
        video = config.eval_video and config.eval_episodes > 0
        env = stack.enter_context(closing(RobotEnv(factory, render=video)))
        info = factory.describe(env)
        return Connected(factory, info, env, _recording(config, start, info))
    if start._handed_over:
        robot = process.connect(start._handed_over)
        return Connected(factory, robot.description()[0], robot)
    robot = stack.enter_context(closing(process.RobotProcess()))
    robot.open(factory)
    if recording := _recording(config, start, info := robot.description()[0]):
        robot.record_in(recording)
    return Connected(factory, info, robot)


def _check_that_it_is_trained(config: OffPolicyConfig, start: StartInfo) -> None:
    evaluating = start.purpose == "evaluate"
    step = start.checkpoint.step if start.checkpoint and (start.resumed or evaluating) else 0
    if not evaluating and config.env.realtime:  # The arm rests until pretraining has ended.
        step = max(step, config.offline_steps)
    if config._is_trained_at(step) or not (evaluating or config.eval_episodes or config.steps):
        return
    what = "Random actions" if config._acts_at_random(step) else "An untrained policy"
    remedy = "Pretrain on demonstrations with dataset.path and offline_steps, or set init_from"
    if config.env.realtime:
        refuse_untrained(config.env, what, remedy)
    elif not config.env.max_action_change and (config.eval_episodes or not config.offline_steps):
        log.warning(
            f"{what} will move the robot, and may cross its whole range in one step. Limit that "
            "with env.max_action_change, or use env.realtime=true."
        )


def _recording(config: OffPolicyConfig, start: StartInfo, info: EnvInfo) -> Recording | None:
    if start.purpose == "evaluate" or not (config.env.record or config.env.realtime):
        return None
    folder = Path(config.env.record or Path(config.storage, str(config.name), "recording"))
    about = {"policy": config.name, "seed": config.seed}
    learned = 0
    if start.resumed and start.checkpoint:
        learned = start.checkpoint.read("progress").get("recorded", 0)
    recording = joinable(
        Recording.of(folder, config.env, info, "run", about), config.env, config.dataset
    )
    return recording.continued(learned, inside_the_run=not config.env.record)
