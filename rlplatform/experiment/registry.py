"""From the `experiment` setting to its classes."""

import inspect
from typing import TYPE_CHECKING

from rlplatform.config.base import Config
from rlplatform.core.errors import InputError, suggest
from rlplatform.core.importing import import_object

if TYPE_CHECKING:
    from rlplatform.experiment.interface import Experiment

# The config is named apart from the experiment so that checking one does not import torch.
BUILT_IN = {
    "tdmpc": (
        "rlplatform.algorithms.tdmpc.config:TDMPCConfig",
        "rlplatform.algorithms.tdmpc.experiment:TDMPC",
    ),
    "classifier": (
        "rlplatform.algorithms.classifier.config:ClassifierConfig",
        "rlplatform.algorithms.classifier.experiment:RewardClassifier",
    ),
    "imitation": (
        "rlplatform.algorithms.imitation.config:ImitationConfig",
        "rlplatform.algorithms.imitation.experiment:Imitation",
    ),
    "diffusion": (
        "rlplatform.algorithms.diffusion.config:DiffusionConfig",
        "rlplatform.algorithms.diffusion.experiment:ProcedurePlanning",
    ),
    "sac": (
        "rlplatform.algorithms.baselines.config:SACConfig",
        "rlplatform.algorithms.baselines.experiment:SAC",
    ),
    "ppo": (
        "rlplatform.algorithms.baselines.config:PPOConfig",
        "rlplatform.algorithms.baselines.experiment:PPO",
    ),
}


def name_of(experiment: type) -> str:
    """A run stores a built-in's short name, so that its class is free to move."""
    path = f"{experiment.__module__}:{experiment.__qualname__}"
    return next((name for name, (_, built_in) in BUILT_IN.items() if built_in == path), path)


def config_class(name: str) -> type[Config]:
    if name in BUILT_IN:
        return import_object(BUILT_IN[name][0], "experiment")
    return experiment_class(name).Config


def experiment_class(name: str) -> "type[Experiment]":
    from rlplatform.experiment.interface import Experiment, Metric

    if name in BUILT_IN:
        return import_object(BUILT_IN[name][1], "experiment")
    if ":" not in name:
        raise InputError(
            f"experiment: there is none called {name!r}.{suggest(name, BUILT_IN)} "
            f"Use {', '.join(BUILT_IN)}, or name your own as package.module:Class."
        )
    found = import_object(name, "experiment")
    if not (inspect.isclass(found) and issubclass(found, Experiment)):
        raise InputError(f"experiment: {name} must be a subclass of rlplatform.Experiment.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"experiment: {name} must also define {', '.join(missing)}.")
    if not (inspect.isclass(found.Config) and issubclass(found.Config, Config)):
        raise InputError(f"experiment: {name}.Config must be a subclass of rlplatform.Config.")
    if not isinstance(getattr(found, "metric", None), Metric):
        raise InputError(
            f"experiment: {name} must name the metric that picks its best checkpoint, "
            'as in metric = rlplatform.Metric("eval/loss", "min").'
        )
    return found
