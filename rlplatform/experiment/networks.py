"""The networks that an experiment or an agent holds."""

from typing import TYPE_CHECKING

from rlplatform.core.errors import Diverged

if TYPE_CHECKING:
    from torch import nn


def modules_of(holder: object) -> "dict[str, nn.Module]":
    """Its attributes that are modules, by name."""
    from torch import nn

    return {name: value for name, value in vars(holder).items() if isinstance(value, nn.Module)}


def refuse_diverged(holder: object, step: int) -> None:
    """Call this before a save, which would push the good checkpoints out one by one."""
    from torch import nn

    for attribute, module in modules_of(holder).items():
        for name, weights in module.named_parameters(attribute):
            if not (nn.parameter.is_lazy(weights) or weights.is_meta) and weights.isnan().any():
                raise Diverged(
                    f"Training has diverged: {name} is NaN at step {step}, so that step was not "
                    "saved. Lower `lr`, and repeat the command to go on from the last checkpoint."
                )
