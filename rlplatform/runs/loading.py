"""Loading a trained model from a run. Nothing here writes to the run's folder."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rlplatform.config.base import Config
from rlplatform.core.errors import InputError
from rlplatform.core.faults import exits_as_errors
from rlplatform.experiment import registry
from rlplatform.experiment.changes import overridden, refuse_fixed
from rlplatform.runs import checkpoint_manager, folder
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    import torch


def load(
    run: str | os.PathLike[str], checkpoint: Literal["best", "last"] = "best", **overrides: Any
) -> "torch.nn.Module":
    """A run's trained model, on the CPU and in evaluation mode. It needs no Ray and no MLflow.

    Args:
        overrides: Settings that a resumed run could change, such as `planner={"enabled": False}`.
    """
    if checkpoint not in ("best", "last"):
        raise InputError(f'checkpoint is {checkpoint!r}. Use "best" or "last".')
    with exits_as_errors():
        store = folder.open_run(run)
        return predictor(store, config_of(store, overrides), checkpoint)


def config_of(store: Store, overrides: Mapping[str, Any]) -> Config:
    """A run's config, with overrides of how its trained model acts on the CPU."""
    stored = folder.stored_config(store)
    config = overridden(stored, overrides) if overrides else stored
    refuse_fixed(stored, config, "A trained model takes only the settings that a resumed run can.")
    return config.model_copy(update={"device": "cpu"})


def predictor(store: Store, config: Config, checkpoint: str) -> "torch.nn.Module":
    return predictor_of(config, choose(store, checkpoint))


def choose(store: Store, checkpoint: str) -> StoredCheckpoint:
    if checkpoint == "best":
        return checkpoint_manager.best(store)
    return checkpoint_manager.require(checkpoint_manager.last(store, shards=False), store)


def predictor_of(config: Config, chosen: StoredCheckpoint) -> "torch.nn.Module":
    import torch

    with torch.random.fork_rng(devices=[]):  # Building a network draws its initial weights.
        module, _ = registry.experiment_class(config.experiment).predictor(config, chosen)
    return module.eval()


def predict(run: str, inputs: Sequence[str]) -> tuple[dict[str, Any], str]:
    config = folder.stored_config(store := folder.open_run(run))
    experiment = registry.experiment_class(config.experiment)
    return experiment.predict_files(predictor(store, config, "best"), inputs)
