"""Any object that is shaped like LeRobot's `Robot`, as `env.id=lerobot:module:function`.

LeRobot itself is never imported, so the robot may come from any of its releases, or from elsewhere.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlplatform.core import stopping
from rlplatform.core.errors import Failure, InputError, brief
from rlplatform.core.importing import import_object
from rlplatform.core.spaces import far_outside, rounded
from rlplatform.envs.config import LEROBOT, EnvConfig

HOMING_SPEED = 0.25  # the share of a joint's range that it crosses in a second, on its way home
SEEN_BY = 0.7  # the share of a period after an action by which the robot has been observed
_SHAPE = ("connect", "disconnect", "get_observation", "send_action")


def find_spec(config: EnvConfig) -> EnvSpec:
    name = str(config.id).removeprefix(LEROBOT)
    if ":" not in name:
        raise InputError(
            f"env.id is {config.id}. Name the function that builds your robot, as in "
            f"{LEROBOT}my_lab.arm:make_arm."
        )
    if not config.fps:
        raise InputError(f"{config.id} needs a control rate. Set env.fps, or dataset.path.")
    kwargs = {"make_robot": import_object(name, "env.id"), "fps": config.fps}
    return EnvSpec(name.replace(":", "."), entry_point=cast(Any, LeRobotEnv), kwargs=kwargs)


class LeRobotEnv(gym.Env[dict[str, np.ndarray], np.ndarray]):
    """An observation has `state` and each camera. It pays nothing, and ends no episode."""

    def __init__(
        self,
        make_robot: Any,
        fps: float,
        joints: Sequence[str] | None = None,
        state_joints: Sequence[str] | None = None,
        action_low: Sequence[float] | None = None,
        action_high: Sequence[float] | None = None,
        home: Sequence[float] | None = None,
        robot: Mapping[str, Any] | None = None,
    ) -> None:
        """`joints` and `state_joints` are orders of names, and `robot` goes to `make_robot`."""
        self._robot = made = make_robot(**robot or {})
        if absent := [name for name in _SHAPE if not callable(getattr(made, name, None))]:
            raise InputError(
                f"env.id: that function gave {brief(made)}, which has no {absent[0]}(). Return a "
                "LeRobot Robot that is not connected yet."
            )
        features = dict(made.observation_features)
        cameras = {key: shape for key, shape in features.items() if isinstance(shape, tuple)}
        measured = [key for key in features if key not in cameras]
        self._joints = _in_order(joints, list(made.action_features), "actions", every=True)
        self._measured = _in_order(state_joints, measured, "states", every=False)
        self._cameras, self._period, self._sent_at = list(cameras), 1 / fps, 0.0
        _refuse_all_but_positions(self._joints, self._measured)
        self.joints_in_state = tuple(map(self._measured.index, self._joints))
        self._looking = 0.0  # the seconds that the last observation took
        self.largest_step = np.array(np.inf)  # `env.max_action_change`
        self.metadata = {"render_fps": fps, "joints": self._joints, "state_joints": self._measured}

        self._low, self._high = (
            self._for_each_joint(values, key)
            for key, values in [("action_low", action_low), ("action_high", action_high)]
        )
        self.action_space = gym.spaces.Box(self._low, self._high)
        spaces = {key: gym.spaces.Box(0, 255, shape, np.uint8) for key, shape in cameras.items()}
        state = gym.spaces.Box(-np.inf, np.inf, (len(self._measured),))
        self.observation_space = gym.spaces.Dict({"state": state, **spaces})
        self._home = None if home is None else self._for_each_joint(home, "home")
        if self._home is not None and far_outside(self._home, self._low, self._high) is not None:
            raise InputError(
                f"env.kwargs.home is {home}, far outside the range {rounded(self._low)} to "
                f"{rounded(self._high)}. Give it in the units of the actions."
            )
        made.connect()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Move slowly to `home`, which by default is where the arm stood at the first reset."""
        super().reset(seed=seed)
        observation = self._observe()
        start = observation["state"][list(self.joints_in_state)]
        if not np.isfinite(start).all():
            raise Failure(f"The robot gives its position as {start}. Check its connection.")
        home = self._home = start if self._home is None else self._home
        if far_outside(start, self._low, self._high) is not None and not self._sent_at:
            return observation, {}  # Its units may be others, so it stays for the limit to refuse.
        span = np.ptp([self._low, self._high, start, home], axis=0)
        limit = np.where(self.largest_step > 0, self.largest_step / 2, np.inf)
        stride = np.minimum(HOMING_SPEED * self._period * span, limit)
        steps = int(np.ceil((np.abs(home - start) / np.where(stride > 0, stride, np.inf)).max()))
        for target in np.linspace(start, home, steps + 1)[1:]:
            stopping.check()
            observation = self.step(target)[0]
        return observation, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """As in LeRobot's recordings, the arm has had most of a period to move when it is seen."""
        self._wait_for(0.99 * self._period)
        self._sent_at = time.monotonic()
        wanted = dict(zip(self._joints, action.tolist(), strict=True))
        sent = wanted | dict(self._robot.send_action(dict(wanted)) or {})
        self._wait_for(SEEN_BY * self._period - self._looking)
        info = {"executed_action": [sent[joint] for joint in self._joints]}
        return self._observe(), 0.0, False, False, info

    def close(self) -> None:
        self._robot.disconnect()

    def _wait_for(self, seconds: float) -> None:
        time.sleep(max(0.0, self._sent_at + seconds - time.monotonic()))

    def _observe(self) -> dict[str, np.ndarray]:
        began, seen = time.monotonic(), self._robot.get_observation()
        self._looking = time.monotonic() - began
        state = np.array([seen[key] for key in self._measured], np.float32)
        return {"state": state} | {key: seen[key] for key in self._cameras}

    def _for_each_joint(self, values: Sequence[float] | None, key: str) -> np.ndarray:
        if values is None:
            raise InputError(
                "A LeRobot robot does not say how far its joints may go. Give demonstrations as "
                "dataset.path, or set env.kwargs.action_low and env.kwargs.action_high."
            )
        try:
            return np.broadcast_to(np.array(values, np.float32), len(self._joints)).copy()
        except (TypeError, ValueError):
            raise InputError(
                f"env.kwargs.{key} is {brief(values)}. Give one number, or one for each of "
                f"{', '.join(self._joints)}."
            ) from None


def _in_order(wanted: Sequence[str] | None, own: list[str], kind: str, every: bool) -> list[str]:
    """The robot's names in the dataset's order. Older datasets leave out the `.pos`."""
    if wanted is None:
        return own
    matched = [name if name in own else f"{name}.pos" for name in wanted]
    if not set(matched) <= set(own) or (every and sorted(matched) != sorted(own)):
        raise InputError(
            f"The dataset's {kind} are {', '.join(wanted)}, and the robot's are {', '.join(own)}. "
            "Use the robot that recorded it, or give the robot's names in the dataset's order as "
            f"env.kwargs.{'joints' if every else 'state_joints'}."
        )
    return matched


def _refuse_all_but_positions(joints: list[str], measured: list[str]) -> None:
    if others := [name for name in joints if name not in measured or name.endswith(".vel")]:
        raise InputError(
            f"The robot's action {others[0]} is not a position that it also reports, so it could "
            "not be limited or held still. Wrap this robot as a Gymnasium environment of your own."
        )
