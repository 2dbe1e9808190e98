"""Estimating the memory and disk that a run will need, before it starts."""

import logging
from collections.abc import Callable

from rlplatform.core import machine
from rlplatform.nn.prepare import observation_bytes
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy

log = logging.getLogger(__name__)


def check_footprint(
    config: OffPolicyConfig, inputs: TaskInputs, make_policy: Callable[[], Policy]
) -> None:
    if not inputs.factory:
        return
    rows = min(config.replay.capacity, config.steps // config.env.action_repeat)
    needed, memory = rows * observation_bytes(inputs.shapes), machine.memory()
    if needed > memory:
        log.warning(
            f"Replay will grow to {needed / 1e9:.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB. Lower replay.capacity or model.image_size."
        )
