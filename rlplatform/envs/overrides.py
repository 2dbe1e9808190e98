"""How an environment says that it ran another action than the agent's, and that a person chose it.

It covers rlplatform's `executed_action`, LeRobot's and gym-hil's `is_intervention` with
`teleop_action`, and HIL-SERL's `intervene_action`.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rlplatform.core.errors import brief
from rlplatform.envs.conventions import to_numpy

FLAG = "is_intervention"
KEYS = (FLAG, "executed_action", "intervene_action", "teleop_action")


class Override(NamedTuple):
    action: np.ndarray | None  # what was carried out, or None if the environment does not say
    corrected: bool | None  # whether a person chose it, or None likewise


class BadOverride(Exception):
    """Its arguments are a problem, in words that follow the environment's id, and a remedy."""


def read_override(info: Mapping[Any, Any], shape: tuple[int, ...], dtype: Any) -> Override:
    """`executed_action` comes first, since a safety layer may change a person's action too."""
    given = {getattr(key, "value", key): value for key, value in info.items()}  # LeRobot has enums.
    corrected = _flag(given.get(FLAG))
    if given.get("intervene_action") is not None:
        corrected = True
    # A teleoperation device reports an action even while nobody is using it.
    keys = ["executed_action", "intervene_action", "teleop_action"][: 3 if corrected else 1]
    if key := next((key for key in keys if given.get(key) is not None), None):
        return Override(_action(key, given[key], shape, dtype), corrected)
    if corrected:
        raise BadOverride(
            f"says that a person took over, in {FLAG}, and not what that person did",
            'Give their action as info["teleop_action"]',
        )
    return Override(None, corrected)


def _flag(value: Any) -> bool | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if (number := to_numpy(value).item()) in (0, 1):
            return number == 1
    raise BadOverride(f"gave {FLAG} as {brief(value)}", "Give True or False, or leave the key out")


def _action(key: str, value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if np.isfinite(action := to_numpy(value).astype(dtype).reshape(shape)).all():
            return action
    raise BadOverride(
        f"gave the {key} {brief(value)}",
        f"Give finite numbers in the shape {list(shape)} and the units of its action_space, or "
        "leave the key out",
    )
