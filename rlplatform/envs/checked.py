"""The one place where what goes to an environment, and what comes back from it, is checked."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rlplatform.core.errors import Diverged, Failure, InputError, brief
from rlplatform.core.spaces import Input, Spaces
from rlplatform.envs.overrides import BadOverride, Override, read_override

# The last two are gym-hil's. It gives `next.success` when the operator ends an episode.
_SUCCESS_KEYS = ("is_success", "success", "succeed", "next.success")
LARGEST = float(np.finfo(np.float32).max)  # A larger number would be stored as infinity.


class Step(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None  # None if the environment does not say
    executed_action: np.ndarray | None  # likewise; it has the shape and type of the action sent
    corrected: bool | None  # likewise; whether a person chose that action
    rerecord: bool  # The operator has asked, on their own device, to discard the episode.


class CheckedEnv:
    """An environment from `EnvFactory.make`, for an agent that sees and does `spaces`.

    It comes after the user's wrappers, so that one of them can put a value right.
    """

    def __init__(self, env: gym.Env[Any, Any], env_id: str, spaces: Spaces) -> None:
        self._env, self._id, self._spaces = env, env_id, spaces

    def reset(self, seed: int | None) -> Any:
        observation, _ = self._env.reset(seed=seed)
        return self._observation(observation)

    def step(self, action: np.ndarray) -> Step:
        if not np.isfinite(action).all():
            raise Diverged(
                f"The policy chose the action {brief(action.tolist())} {self._moment()}, and it "
                f"was not sent to {self._id}. Training has probably diverged, so lower `lr`."
            )
        sent = action[()] if self._spaces.choices else action.copy()
        observation, reward, terminated, truncated, info = self._env.step(sent)
        return Step(
            self._observation(observation),
            self._number(reward, "the reward", "Return one finite number"),
            self._ended(terminated, "terminated"),
            self._ended(truncated, "truncated"),
            self._success(info),
            *self._override(info, action),
            info.get("rerecord_episode") is True,
        )

    def _observation(self, observation: Any) -> Any:
        for each in self._spaces.inputs:
            if problem := problem_with(observation, each):
                raise self._error(problem, "Correct the observation, or its observation_space")
        return observation

    def _number(self, value: Any, name: str, remedy: str) -> float:
        """Accepts an array, a tensor or a list too, if it holds exactly one number."""
        with suppress(TypeError, ValueError):
            number = np.asarray(value.tolist() if hasattr(value, "tolist") else value).item()
            if isinstance(number, Real) and abs(float(number)) <= LARGEST:
                return float(number)
        raise self._error(f"gave {name} as {brief(value)}", remedy)

    def _ended(self, value: Any, name: str) -> bool:
        return value is not None and self._number(value, f"`{name}`", "Return True or False") != 0

    def _success(self, info: Mapping[str, Any]) -> bool | None:
        keys = [key for key in _SUCCESS_KEYS if info.get(key) is not None]
        key = "next.success" if info.get("next.success") is True else next(iter(keys), "success")
        name, value = f'info["{key}"]', info.get(key)
        if isinstance(value, Mapping) and "task" in value:  # robomimic's form, with subtasks
            name, value = f'{name}["task"]', value["task"]
        if value is None:
            return None
        remedy = "Give True or False, or leave the key out"
        if (number := self._number(value, name, remedy)) not in (0, 1):
            raise self._error(f"gave {name} as {brief(value)}", remedy)
        return number == 1

    def _override(self, info: Mapping[str, Any], sent: np.ndarray) -> Override:
        try:
            return read_override(info, sent.shape, sent.dtype)
        except BadOverride as error:
            problem, remedy = error.args
            raise InputError(f"env.id: {self._id} {problem}, {self._moment()}. {remedy}.") from None

    def _error(self, problem: str, remedy: str) -> Failure:
        return Failure(f"{self._id} {problem}, {self._moment()}. {remedy}.")

    def _moment(self) -> str:
        return self._env.get_wrapper_attr("moment")()


def problem_with(observation: Any, part: Input) -> str | None:
    """What is wrong with one part of an observation, in words that follow the environment's id."""
    try:
        value = part.pick(observation)
        array = np.asarray(value)
    except InputError:
        return f"gave an observation with no {part.name!r}"
    except ValueError:
        return f"gave {part.name} in rows of different lengths"
    if array.dtype.kind not in "biuf":
        return f"gave {part.name} as {brief(value)}, which is not numbers"
    if array.shape != part.shape:
        return f"declares {part.name} with shape {part.shape}, but gave {array.shape}"
    if array.dtype.kind == "f" and not (usable := np.abs(array) <= np.float32(LARGEST)).all():
        index = np.argwhere(~usable)[0].tolist()
        return f"gave {array[tuple(index)]} in {part.name}{index or ''}"
    if part.kind == "category" and array.item() not in range(int(part.low), int(part.high) + 1):
        return f"declares {part.name} from {part.low} to {part.high}, but gave {array}"
    return None
