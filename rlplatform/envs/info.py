"""The keys of a step's `info` that have a meaning here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rlplatform.core.errors import InputError, brief


def success_in(info: Mapping[str, Any]) -> bool | None:
    success = info.get("is_success", info.get("success"))
    return None if success is None else bool(success)


def executed_action(reported: Any, command: np.ndarray, env_id: str) -> np.ndarray:
    """`info["executed_action"]`, with the shape and type of the action that was sent."""
    with suppress(TypeError, ValueError):
        action = np.array(reported, command.dtype).reshape(command.shape)
        if np.isfinite(action).all():
            return action
    raise InputError(
        f"env.id: {env_id} gave the executed_action {brief(reported)}. Give finite numbers in the "
        f"shape {list(command.shape)} and the units of its action_space, or leave the key out."
    )
