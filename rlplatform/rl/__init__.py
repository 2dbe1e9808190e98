"""What an off-policy agent of your own builds on, as `examples/td3.py` shows.

The names in `__all__` are public, and the submodules are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__all__ = ["Agent", "Batch", "Decision", "EnvConfig", "ModelConfig", "OffPolicyConfig"]
__all__ += ["OffPolicyExperiment", "Policy", "Spaces", "TaskInputs", "Update"]

if TYPE_CHECKING:
    from rlplatform.core.spaces import Spaces
    from rlplatform.envs.config import EnvConfig
    from rlplatform.rl.agent import Agent, Batch, Update
    from rlplatform.rl.config import ModelConfig, OffPolicyConfig
    from rlplatform.rl.experiment import OffPolicyExperiment
    from rlplatform.rl.inputs import TaskInputs
    from rlplatform.rl.policy import Decision, Policy

# Each is imported on first use, so that a policy's file needs no Gymnasium and a config no torch.
_HOMES = {
    "core.spaces": ("Spaces",),
    "envs.config": ("EnvConfig",),
    "rl.agent": ("Agent", "Batch", "Update"),
    "rl.config": ("ModelConfig", "OffPolicyConfig"),
    "rl.experiment": ("OffPolicyExperiment",),
    "rl.inputs": ("TaskInputs",),
    "rl.policy": ("Decision", "Policy"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(_import_module(f"rlplatform.{module}"), name)
    raise AttributeError(f"module 'rlplatform.rl' has no attribute {name!r}")
