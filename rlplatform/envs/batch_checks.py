"""The checks of `CheckedEnv`, for a whole batch at once. They copy all that they return."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplatform.core.errors import Diverged, Failure, InputError, brief
from rlplatform.core.spaces import Input, Spaces
from rlplatform.envs.batch import Observations
from rlplatform.envs.checked import LARGEST, problem_with
from rlplatform.envs.conventions import to_numpy
from rlplatform.envs.overrides import KEYS, BadOverride, read_override

_FIX_OBSERVATION = "Correct the observation, or its single_observation_space"


class BatchChecks:
    def __init__(self, env_id: str, size: int, spaces: Spaces) -> None:
        self._id, self._size, self._spaces = env_id, size, spaces
        self.seed: int | None = None
        self.steps = 0  # since that seed

    def moment(self, index: int | None = None) -> str:
        where = "" if index is None else f"in environment {index} of {self._size}, "
        return f"{where}at step {self.steps} after reset(seed={self.seed})"

    def actions(self, commands: Tensor) -> None:
        if not (finite := commands.isfinite()).all():
            index = _first_false(finite)
            raise Diverged(
                f"The policy chose the action {brief(commands[index].tolist())} "
                f"{self.moment(index)}, and it was not sent to {self._id}. Training has probably "
                "diverged, so lower `lr`."
            )

    def observations(self, observation: Any) -> Observations:
        copies = {}
        for each in self._spaces.inputs:
            x = self._array(observation, each, (self._size, *each.shape))
            copies[each.name] = x.detach().clone() if isinstance(x, Tensor) else x.copy()
        return self._usable(copies)

    def with_final(self, restarted: Observations, final: Any, ended: np.ndarray) -> Observations:
        """`restarted`, with the final observations in the rows that ended."""
        rows, merged = np.flatnonzero(ended).tolist(), {}
        for each in self._spaces.inputs:
            if _one_by_one(final):
                parts = [self._array(final[row], each, each.shape, row) for row in rows]
                ends = torch.stack(parts) if isinstance(parts[0], Tensor) else np.stack(parts)
            else:
                ends = self._array(final, each, (self._size, *each.shape))[rows]
            x = restarted[each.name]
            if isinstance(x, Tensor):
                x, ends = x.clone(), torch.as_tensor(ends).to(x)
            else:
                x = x.copy()
            x[rows] = ends
            merged[each.name] = x
        return self._usable(merged)

    def numbers(self, value: Any, name: str) -> np.ndarray:
        remedy = f"Return one finite number for each of its {self._size} environments"
        try:
            numbers = to_numpy(value).astype(float, casting="same_kind").reshape(self._size)
        except (TypeError, ValueError):
            raise self._error(f"gave {name} as {brief(value)}", remedy) from None
        if not (usable := np.abs(numbers) <= LARGEST).all():
            index = _first_false(usable)
            raise self._error(f"gave {name} as {numbers[index]}", remedy, index)
        return numbers

    def success(self, info: Any) -> list[bool | None]:
        verdicts: list[bool | None] = [None] * self._size
        for key in ("success", "is_success"):  # The second outranks the first.
            for index, value in self._reported(info, key):
                if value not in (0, 1, [0], [1]):
                    remedy = "Give True or False, or leave the key out"
                    raise self._error(f'gave info["{key}"] as {brief(value)}', remedy, index)
                verdicts[index] = value in (1, [1])
        return verdicts

    def overrides(self, info: Any) -> tuple[list[np.ndarray | None], list[bool | None]]:
        """The action that each environment ran, and whether a person chose it, where it says."""
        actions: list[np.ndarray | None] = [None] * self._size
        corrected: list[bool | None] = [None] * self._size
        infos: dict[int, dict[str, Any]] = defaultdict(dict)
        for key in KEYS:
            for index, value in self._reported(info, key):
                infos[index][key] = value
        shape, dtype = self._spaces.action_shape, self._spaces.action_dtype
        for index, own in infos.items():
            try:
                actions[index], corrected[index] = read_override(own, shape, dtype)
            except BadOverride as error:
                problem, remedy = error.args
                where = self.moment(index)
                raise InputError(f"env.id: {self._id} {problem}, {where}. {remedy}.") from None
        return actions, corrected

    def _reported(self, info: Any, key: str) -> list[tuple[int, Any]]:
        """The index and the value of each environment that has `key` in its info."""
        if _one_by_one(info):
            given = [(each or {}).get(key) for each in info]
            values = [None if value is None else to_numpy(value).tolist() for value in given]
        elif (column := info.get(key)) is None:
            return []
        elif isinstance(column, Mapping) and "task" in column:  # robomimic's form, with subtasks
            return self._reported(column, "task")
        elif (array := to_numpy(column)).shape[:1] != (self._size,):
            remedy = f"Give a value for each of its {self._size} environments, or leave the key out"
            raise self._error(f'gave info["{key}"] as {brief(column)}', remedy)
        elif f"_{key}" in info:  # Gymnasium's mask of those that gave it
            pairs = zip(array.tolist(), to_numpy(info[f"_{key}"]).tolist(), strict=True)
            values = [value if given else None for value, given in pairs]
        else:
            values = array.tolist()
        return [(index, value) for index, value in enumerate(values) if value is not None]

    def _array(
        self, observation: Any, part: Input, shape: tuple[int, ...], index: int | None = None
    ) -> Any:
        """One part of an observation, as an array or a tensor of numbers in this shape."""
        try:
            value = part.pick(observation)
            x = value if isinstance(value, Tensor) else np.asarray(value)
        except InputError:
            problem = f"gave an observation with no {part.name!r}"
        except ValueError:
            problem = f"gave {part.name} in rows of different lengths"
        else:
            if isinstance(x, np.ndarray) and x.dtype.kind not in "biuf":
                problem = f"gave {part.name} as {brief(value)}, which is not numbers"
            elif tuple(x.shape) != shape:
                problem = f"has to give {part.name} with shape {shape}, but gave {tuple(x.shape)}"
            else:
                return x
        raise self._error(problem, _FIX_OBSERVATION, index)

    def _usable(self, observations: Observations) -> Observations:
        """The values are tested where they are. Only a faulty row is fetched from a device."""
        for each in self._spaces.inputs:
            x = observations[each.name]
            if each.kind == "category":
                usable = (x >= each.low) & (x <= each.high) & (x % 1 == 0)
            elif isinstance(x, Tensor) and x.is_floating_point():
                usable = x.float().isfinite()
            elif isinstance(x, np.ndarray) and x.dtype.kind == "f":
                usable = np.abs(x) <= np.float32(LARGEST)
            else:
                continue
            if not usable.all():
                index = _first_false(usable)
                problem = problem_with({each.name: to_numpy(x[index])}, each)
                raise self._error(str(problem), _FIX_OBSERVATION, index)
        return observations

    def _error(self, problem: str, remedy: str, index: int | None = None) -> Failure:
        return Failure(f"{self._id} {problem}, {self.moment(index)}. {remedy}.")


def _one_by_one(value: Any) -> bool:
    """Whether it has an entry for each environment, in place of arrays with a row for each."""
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def _first_false(mask: Any) -> int:
    return int(np.argwhere(~to_numpy(mask))[0, 0])
