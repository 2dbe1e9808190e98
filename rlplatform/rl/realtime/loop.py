"""The control loop. It sends an action at every tick of its own clock, whatever else is slow."""

import gc
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.data.dataset import Columns
from rlplatform.data.stats import CORRECTED
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.envs.limits import LimitActions
from rlplatform.envs.robot import RobotEnv
from rlplatform.rl import recording as columns
from rlplatform.rl.collector import LONGEST_EPISODE
from rlplatform.rl.realtime import keyboard
from rlplatform.rl.realtime.clock import Clock
from rlplatform.rl.realtime.judge import Judge
from rlplatform.rl.realtime.lookahead import Lookahead
from rlplatform.rl.realtime.planners import Planner
from rlplatform.rl.recorder import RecordedEnv, Recorder
from rlplatform.rl.recording import Recording
from rlplatform.rl.reward_model import RewardModel

log = logging.getLogger(__name__)
LATE = 0.5  # the share of a period after its time from which a step counts as late
SLOW = 0.95  # the share of the rate below which an episode is warned of


def open_robot(factory: EnvFactory, stack: ExitStack) -> tuple[RobotEnv, EnvInfo]:
    """Build the robot, and check that it can be driven in real time. Nothing moves."""
    if factory.config.pause and keyboard.terminal() is None:
        raise InputError("env.pause waits for a key, and there is no terminal. Leave it out.")
    robot = stack.enter_context(closing(RobotEnv(factory, render=False)))
    info = factory.describe(robot)
    if not info.rates:
        raise InputError(f"env.realtime needs a rate, and {factory.id} gives none. Set env.fps.")
    if doubt := limits_of(robot).doubt():
        log.warning("%s", doubt)
    return robot, info


def limits_of(robot: RobotEnv) -> LimitActions:
    layer: Any = robot
    while not isinstance(layer, LimitActions):
        layer = layer.env
    return layer


def refuse_untrained(env: EnvConfig, what: str, remedy: str) -> None:
    if not env.allow_untrained:
        raise InputError(
            f"{what} would move the arm. {remedy}. If the arm can take any movement within "
            "env.max_action_change, set env.allow_untrained=true."
        )


class ControlLoop:
    def __init__(
        self,
        robot: RobotEnv,
        config: EnvConfig,
        info: EnvInfo,
        planner: Planner,
        limit: list[float],
        reward_model: RewardModel | None = None,
    ) -> None:
        """It times the policy, and refuses one that is too slow. Nothing moves before `playing`."""
        self._robot, self._config, self._period = robot, config, 1 / info.rates[0]
        self._limits = limits_of(robot)
        self._limits.set_limit(limit)
        self._env = RecordedEnv(robot, str(config.id), info.spaces, None)
        example = robot.observation_space.sample()
        with ExitStack() as stack:
            lookahead = Lookahead(planner, info.rates[0], config.action_repeat)
            self._lookahead = stack.enter_context(closing(lookahead))
            seconds = lookahead.measure(example)
            self._judge = reward_model and stack.enter_context(
                closing(Judge(reward_model, example))
            )
            self._stack = stack.pop_all()
        log.info(
            f"The policy takes {1e3 * seconds:.3g} ms, and a step {1e3 * self._period:.3g} ms."
        )
        self._paused = False

    @contextmanager
    def playing(self, recording: Recording | None) -> Iterator[Recorder | None]:
        """However it ends, the episodes that have ended are saved. An error closes the robot."""
        with ExitStack() as stack:
            recorder = Recorder(recording) if recording else None
            self._env.recorder = recorder and stack.enter_context(closing(recorder))
            self._keyboard = stack.enter_context(closing(keyboard.Keyboard()))
            stack.enter_context(_responsive())
            try:
                if self._keyboard.present:
                    log.info(keyboard.HELP)
                    self._wait_for_the_operator("Press the space bar to let the arm move.")
                yield self._env.recorder
                self._env.reset(None)  # The arm is left at rest, and not in mid-movement.
            except BaseException:
                self._robot.close()  # It does not wait for the recording to be saved.
                raise

    def play(self, seed: int, label: str) -> Columns:
        """One episode's columns. One that the operator discards is played again."""
        while not self._play(seed):
            log.info("%s was discarded.", label)
        frames = self._env.end_episode()
        self._report(frames, label)
        return frames

    def close(self) -> None:
        self._stack.close()

    def _play(self, seed: int) -> bool:
        """Returns whether to keep the episode."""
        env, lookahead, judge = self._env, self._lookahead, self._judge
        lookahead.begin(seed, self._reset(seed), self._check_for_a_stop)
        if judge:
            judge.begin()
        sent_at = time.monotonic()
        clock = Clock(self._period, sent_at)
        for number in range(LONGEST_EPISODE):
            time.sleep(max(0.0, clock.due - time.monotonic()))
            keys = self._keyboard.pressed()
            if number and (kept := self._follow_the_operator(keys)) is not None:
                return kept
            self._paused |= keyboard.PAUSE in keys
            if judge and judge.ends_the_episode(env.frames):
                env.frames[-1]["next.terminated"] = True
                return True

            action, now = lookahead.action(number, clock.deadline), time.monotonic()
            step = env.step(self._limits.holding_action() if action is None else action)
            env.frames[-1] |= {
                columns.LATE: now - clock.due if now - clock.due > LATE * self._period else 0.0,
                columns.STALLED: action is None and not step.corrected,
                columns.INTERVAL: now - sent_at if number else self._period,
                columns.PLANNING: lookahead.pop_seconds(),
            }
            clock.advance(now)
            sent_at = now

            if step.rerecord:
                return False
            if step.terminated or step.truncated:
                break
            lookahead.observe(number + 1, step.observation, bool(step.corrected))
            if judge and (number + 1) % self._config.action_repeat == 0:
                judge.look(env.frames, step.observation)
        if judge and not judge.ends_the_episode(env.frames, wait=True):
            judge.look(env.frames, step.observation)
            judge.ends_the_episode(env.frames, wait=True)
        return True

    def _reset(self, seed: int) -> Any:
        """A pause comes after a reset, when the arm is out of the way. A second one looks again."""
        observation = self._env.reset(seed)
        keys = self._keyboard.pressed()
        if {keyboard.SUCCESS, keyboard.FAILURE, keyboard.DISCARD} & set(keys):
            log.warning("That key came after the episode had ended, and has changed nothing.")
        if keyboard.PAUSE in keys or self._paused or self._config.pause:
            self._wait_for_the_operator("Paused. Set up the scene, and press the space bar.")
            self._paused, observation = False, self._env.reset(seed)
        return observation

    def _follow_the_operator(self, keys: str) -> bool | None:
        """Returns whether to keep the episode, or None if it goes on."""
        last, pause = self._env.frames[-1], keyboard.PAUSE in keys
        self._paused |= pause
        if keyboard.DISCARD in keys:
            return False
        if keyboard.SUCCESS in keys:
            last |= {"next.reward": max(last["next.reward"], 1.0), "next.success": True}
            last |= {"next.terminated": True, columns.VERDICT: True}
        elif keyboard.FAILURE in keys:
            last |= {"next.terminated": True, "next.success": False, columns.VERDICT: False}
        elif not pause:
            return None
        return True

    def _wait_for_the_operator(self, prompt: str) -> None:
        log.info("%s", prompt)
        while keyboard.PAUSE not in self._keyboard.pressed(wait=0.05):
            self._check_for_a_stop()

    def _check_for_a_stop(self) -> None:
        if self._robot.stopping() or (self._paused and not self._keyboard.present):
            raise InterruptedError("The robot has been stopped.")

    def _report(self, frames: Columns, label: str) -> None:
        steps, late = len(frames["action"]), frames[columns.LATE]
        succeeded = frames["next.success"].any() or frames[columns.VERDICT].any()
        ending = "succeeded" if succeeded else "ended"
        corrected = frames[CORRECTED].sum()
        log.info(f"{label} {ending} after {steps} steps, of which a person corrected {corrected}.")
        if late.any():
            log.warning(
                f"{label} had {(late > 0).sum()} late step(s), by up to {1e3 * late.max():.0f} ms. "
                "If that is common, close other programs, or lower env.fps or the cameras' size."
            )
        if (rate := 1 / frames[columns.INTERVAL].mean()) < SLOW / self._period:
            log.warning(
                f"{label} ran at {rate:.3g} fps, and is recorded as {1 / self._period:g}. "
                "If that is common, make the environment's step faster, or lower env.fps."
            )
        if stalled := frames[columns.STALLED].sum():
            log.warning(f"In {label.lower()}, the arm waited {stalled} step(s) for the policy.")


@contextmanager
def _responsive() -> Iterator[None]:
    """Python would let another thread run on for 5 ms, and take 100 ms to collect its garbage."""
    interval, was_frozen = sys.getswitchinterval(), gc.get_freeze_count()
    sys.setswitchinterval(0.001)
    gc.freeze()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if not was_frozen:
            gc.unfreeze()
