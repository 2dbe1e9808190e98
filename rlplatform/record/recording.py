"""`rlplatform data record` and `rlplatform deploy`: a policy's episodes as a LeRobot dataset."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.stopping import Stop
from rlplatform.data.dataset import Columns
from rlplatform.data.matching import adopt
from rlplatform.data.sources import Target
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.robot import RobotEnv
from rlplatform.record.sources import PolicySource, decider
from rlplatform.rl.collector import LONGEST_EPISODE
from rlplatform.rl.demonstrated import choose_limit, joinable, like_the_demonstrations
from rlplatform.rl.realtime.loop import ControlLoop, limits_of, open_robot, refuse_untrained
from rlplatform.rl.realtime.planners import FunctionPlanner, Planner, PolicyPlanner
from rlplatform.rl.recorded import result_of, timing
from rlplatform.rl.recorder import RecordedEnv, Recorder
from rlplatform.rl.recording import Command, Recording, check_folder
from rlplatform.rl.reward_model import RewardModel
from rlplatform.rl.scores import summarise


def record(
    source: PolicySource,
    out: Path,
    episodes: int,
    noise: float,
    task: str | None,
    stop: Stop,
    command: Command = "record",
) -> dict[str, Any]:
    """A stop keeps the episodes that are complete. Only `deploy` adds to an earlier recording."""
    if not source.config.env.id:
        raise InputError("env.id is not set. Add env.id=NAME, such as Pendulum-v1.")
    if episodes < 1 or not 0 <= noise < math.inf:
        raise InputError("--episodes must be 1 or more, and --noise 0 or more.")
    check_folder(out, command)
    factory = EnvFactory.resolve(like_the_demonstrations(source.config.env, source.dataset))
    about = {
        "policy": source.name,
        "noise": noise,
        "seed": source.config.seed,
        "task": source.task or task,
    }

    def recording(info: EnvInfo) -> Recording:
        planned = Recording.of(out, factory.config, info, command, about)
        if command == "deploy":
            planned = joinable(planned, factory.config, source.dataset)
        return planned.continued()

    play = _in_real_time if factory.config.realtime else _step_by_step
    played: list[Columns] = []
    with stop.listening(), suppress(InterruptedError):
        for frames in play(source, factory, recording, episodes, noise, stop):
            played.append(frames)
    results = [result_of(frames, source.classifier) for frames in played]
    figures = summarise(results, "eval")
    return {
        "dataset": str(out),
        "status": "finished" if len(played) == episodes else "stopped",
        "episodes": len(played),
        "frames": sum(each.steps for each in results),
        **{name: figures.get(f"eval/{name}") for name in ("return", "success", "corrected")},
        **(
            {"classifier_success": figures.get("eval/classifier_success")}
            if source.classifier
            else {}
        ),
        **timing(*played),
    }


def _step_by_step(
    source: PolicySource,
    factory: EnvFactory,
    recording: Callable[[EnvInfo], Recording],
    episodes: int,
    noise: float,
    stop: Stop,
) -> Iterator[Columns]:
    config = factory.config
    with ExitStack() as saving, seeded(0):
        robot = RobotEnv(factory, render=False) if config.exclusive else factory.make()
        with closing(robot):  # It does not wait for the recording to be saved.
            info = factory.describe(robot)
            _adopt(source, factory, info)
            recorder = saving.enter_context(closing(Recorder(recording(info), "exact")))
            env = RecordedEnv(robot, factory.id, info.spaces, recorder)
            for number in progress_bar(range(episodes), "Recording", "episode"):
                with seeded(seed := derive_seed(source.config.seed, "recording", number)):
                    _play(env, factory, decider(source, info.spaces, noise, seed), seed, stop)
                frames = env.end_episode(extras=False)
                recorder.wait()  # A kill then loses only the episode in progress.
                yield frames


def _play(
    env: RecordedEnv, factory: EnvFactory, decide: Callable[[Any], Any], seed: int, stop: Stop
) -> None:
    if stop.requested:
        raise InterruptedError
    observation = env.reset(seed)
    for number in range(factory.time_limit or LONGEST_EPISODE):
        if number % factory.config.action_repeat == 0:
            command = decide(observation)
        step = env.step(command)
        if step.terminated or step.truncated:
            return
        if stop.requested:
            raise InterruptedError
        observation = step.observation
    raise InputError(f"An episode of {factory.id} has not ended. Set env.max_episode_steps.")


def _in_real_time(
    source: PolicySource,
    factory: EnvFactory,
    recording: Callable[[EnvInfo], Recording],
    episodes: int,
    noise: float,
    stop: Stop,
) -> Iterator[Columns]:
    config, policy = factory.config, source.policy
    if not source.trained:
        what = "An untrained policy" if policy else "Random actions"
        refuse_untrained(config, what, "Give a run that has been trained")
    classifier = RewardModel.load(source.classifier) if source.classifier else None
    with ExitStack() as stack:
        robot, info = open_robot(factory, stack)
        robot.stopping = lambda: stop.requested
        planned = recording(info)
        limit = _adopt_with_a_limit(source, factory, info, robot)
        planner: Planner = FunctionPlanner(partial(decider, source, info.spaces, noise))
        if policy and not noise:
            planner = PolicyPlanner(policy, "evaluate")
        classifier = classifier and classifier.in_environment(info.spaces, factory.id)
        loop = ControlLoop(robot, config, info, planner, limit, classifier)
        with closing(loop), loop.playing(planned) as recorder:
            assert recorder
            for number in range(recorder.episodes, recorder.episodes + episodes):
                seed = derive_seed(source.config.seed, "recording", number)
                yield loop.play(seed, f"Episode {number}")
            robot.close()


def _adopt(source: PolicySource, factory: EnvFactory, info: EnvInfo) -> None:
    """Have the policy see and act as this environment does."""
    if policy := source.policy:
        pace = info.rates, factory.config.action_repeat
        own = adopt(policy._own_spaces, info.spaces, factory.id, *pace)
        policy.spaces = policy.spaces.with_own(policy._chosen, own)


def _adopt_with_a_limit(
    source: PolicySource, factory: EnvFactory, info: EnvInfo, robot: RobotEnv
) -> list[float]:
    """The dataset's settings name the inputs as the stored policy does, and not the robot."""
    position, policy, spaces = limits_of(robot).position, source.policy, info.spaces
    if policy:
        stored = policy._own_spaces.inputs
        _adopt(source, factory, info)
        spaces = replace(policy._own_spaces, inputs=stored)
        names = {ours.name: x for ours, x in zip(policy._own_spaces.inputs, stored, strict=True)}
        seen = position and names.get(position.state.name)
        position = replace(position, state=seen) if position and seen else None
    target = Target("the stored model", spaces, stored=True)
    return choose_limit(factory.config, source.dataset, target, position)
