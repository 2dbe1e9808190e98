"""Which trackers a run's settings ask for. Each one's client is imported only when it is used."""

import os
from functools import partial
from importlib.util import find_spec

from rlplatform.config.base import Tracking
from rlplatform.core.errors import InputError
from rlplatform.runs import sweep
from rlplatform.runs.tracking.interface import Mirror, PlainMirror
from rlplatform.storage.store import Store

NAMES = {"mlflow": "MLflow", "wandb": "Weights & Biases", "tensorboard": "TensorBoard"}
MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def targets(source: Store, settings: Tracking) -> dict[str, str]:
    """Where each tracker that is on keeps its copy of this run or sweep."""
    found = {}
    if settings.uri not in (None, "off"):
        found["mlflow"] = str(settings.uri)
    elif not (settings.uri or source.remote):  # SQLite needs a disk.
        # A trial that is resumed by hand stays where its sweep is.
        storage = source.parent.parent if sweep.is_sweep(source.parent) else source.parent
        found["mlflow"] = f"sqlite:///{storage.path('mlflow.db')}"
    if settings.wandb:
        found["wandb"] = settings.wandb
    if settings.tensorboard:
        found["tensorboard"] = source.root
    return found


def require_clients(settings: Tracking) -> None:
    if settings.wandb and not find_spec("wandb"):
        raise InputError(
            "tracking.wandb needs the package wandb. In rlplatform's folder, run: "
            "pip install '.[wandb]'"
        )


def environment() -> dict[str, str]:
    """For a process that feeds a tracker. It does its own retrying, and reports to no one else."""
    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
    found = defaults | {"WANDB_ERROR_REPORTING": "false"} | os.environ | MLFLOW_ENVIRONMENT
    found.pop("WANDB_SERVICE", None)  # A script that uses W&B itself keeps its service to itself.
    return found


def open_mirror(source: Store, tracker: str, target: str) -> Mirror:
    if tracker == "mlflow":
        from rlplatform.runs.tracking.mlflow_mirror import RunMirror, SweepMirror
        from rlplatform.runs.tracking.mlflow_store import MlflowStore

        return (SweepMirror if sweep.is_sweep(source) else RunMirror)(source, MlflowStore(target))
    if tracker == "wandb":
        from rlplatform.runs.tracking.wandb_run import WandbRun

        return PlainMirror(source, tracker, partial(WandbRun, target))
    from rlplatform.runs.tracking.tensorboard_run import TensorBoardRun

    return PlainMirror(source, tracker, TensorBoardRun)
