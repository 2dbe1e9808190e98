"""`env.max_action_change`: how far one step may move each joint, and what holds the arm still."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rlplatform.core.errors import Failure, InputError, brief
from rlplatform.core.spaces import Input, Position, far_outside, find_position
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.lerobot_robot import LeRobotEnv
from rlplatform.envs.overrides import BadOverride, read_override
from rlplatform.envs.spaces import inputs_in, space_of


class LimitActions(gym.Wrapper[Any, Any, Any, Any]):
    """It is outside the user's wrappers, so it limits the agent, and not a person who takes over.

    An action stays within the limit of the last one, and of the arm's position if that is known.
    Where the two disagree, the last action counts, so that a wrong reading cannot cause a jump.
    """

    def __init__(self, env: gym.Env[Any, Any], config: EnvConfig) -> None:
        super().__init__(env)
        space = env.action_space
        if not isinstance(space, gym.spaces.Box) or np.dtype(space.dtype).kind != "f":
            raise InputError(
                f"env.max_action_change and env.realtime need continuous actions, and {config.id} "
                f"has {space}. Leave them out, or convert the actions with one of env.wrappers."
            )
        self._config, self._space = config, space
        self._zero = np.zeros(space.low.size).clip(space.low.ravel(), space.high.ravel())
        self.position = None if config.relative_actions else _position_of(env, space, config)
        self._limit: np.ndarray | None = None  # In real time, it may come from the demonstrations.
        self._last = self._present = self._zero
        if config.max_action_change:
            self.set_limit(config.max_action_change)

    def set_limit(self, limit: Sequence[float]) -> None:
        if len(limit) not in (1, size := len(self._zero)):
            raise InputError(
                f"env.max_action_change has {len(limit)} numbers, and an action of "
                f"{self._config.id} has {size}. Give one number, or one for each joint."
            )
        self._limit = np.array(limit, float)
        if isinstance(robot := self.unwrapped, LeRobotEnv):  # Its reset moves the arm too.
            robot.largest_step = self._limit

    def holding_action(self) -> np.ndarray:
        """It is not the measured position, which would let an arm sag further at every step."""
        return self._as_action(self._zero if self._config.relative_actions else self._last)

    def doubt(self) -> str | None:
        """What a user should check before the arm moves, unless the settings have said it."""
        relative = "If its actions are velocities, steps or forces, set env.relative_actions=true"
        if self.position and self.position.guessed:
            name = self.position.state.name
            return (
                f"{name} has the size and the bounds of an action, so it is taken for the arm's "
                f"position. If it is, confirm that with env.position={name}. {relative}."
            )
        if not (self.position or self._config.relative_actions):
            return (
                f"It is not known what holds {self._config.id} still. So an episode's first action "
                "is limited around 0, and a stalled policy's last action is repeated. If its "
                f"actions are positions, say where the arm is with env.position=KEY. {relative}."
            )
        return None

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self._look(observation)
        self._refuse_other_units()
        self._last = self._present
        return observation, info

    def step(self, action: Any) -> Any:
        sent = self._as_action(self._limited(np.ravel(action)))
        observation, *outcome, info = self.env.step(sent.copy())
        self._look(observation)
        with suppress(BadOverride):  # `CheckedEnv` refuses it, and can say at which step.
            executed, corrected = read_override(info, sent.shape, sent.dtype)
            executed = sent if executed is None else executed
            self._last, info = executed.ravel().astype(float), {**info, "executed_action": executed}
            if corrected:  # A person may have led the command far ahead of the arm.
                self._last = self._near_the_arm(self._last)
        return observation, *outcome, info

    def _limited(self, action: np.ndarray) -> np.ndarray:
        if (limit := self._limit) is None:
            raise InputError("env.realtime needs a limit. Set env.max_action_change.")
        action = self._near_the_arm(action).clip(self._last - limit, self._last + limit)
        if not np.isfinite(action).all():
            raise Failure(
                f"The action {brief(action.tolist())} was not sent to {self._config.id}. Check "
                "that it reports its position as finite numbers."
            )
        return action

    def _near_the_arm(self, action: np.ndarray) -> np.ndarray:
        if not self.position or self._limit is None:
            return action
        return action.clip(self._present - self._limit, self._present + self._limit)

    def _refuse_other_units(self) -> None:
        low, high = self._space.low.ravel(), self._space.high.ravel()
        if self.position and (joint := far_outside(self._present, low, high)) is not None:
            raise InputError(
                f"Value {joint} of the arm's position is {self._present[joint]:.5g}, far outside "
                f"its actions' range of {low[joint]:.5g} to {high[joint]:.5g}, so no action was "
                "sent. Check env.position, and that the robot has the units and the calibration "
                "of the demonstrations. If it does, move the arm to where they start."
            )

    def _look(self, observation: Any) -> None:
        if self.position:
            try:
                self._present = self.position.read(observation)
            except (IndexError, TypeError, ValueError):  # `CheckedEnv` names the fault.
                self._present = np.full_like(self._zero, np.nan)

    def _as_action(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._space.dtype).reshape(self._space.shape)


def _position_of(
    env: gym.Env[Any, Any], action: gym.spaces.Box, config: EnvConfig
) -> Position | None:
    everything = inputs_in(env.observation_space, (), str(config.id))
    states = {each.name: each for each in everything if each.kind == "state"}
    if config.position:
        return find_position(config.position, states.values(), action.low.size, "env.position")
    if isinstance(robot := env.unwrapped, LeRobotEnv) and "state" in states:
        return Position(states["state"], robot.joints_in_state)

    def like_an_action(state: Input) -> bool:
        space = space_of(state, env.observation_space)
        if not isinstance(space, gym.spaces.Box) or space.shape != action.shape:
            return False
        return np.allclose([space.low, space.high], [action.low, action.high])

    if len(alike := list(filter(like_an_action, states.values()))) == 1:
        return Position(alike[0], tuple(range(action.low.size)), guessed=True)
    return None
