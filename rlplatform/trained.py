"""Using a trained run. Nothing here writes to its folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from rlplatform import catalog
from rlplatform.config.base import Config
from rlplatform.config.changes import refuse_fixed
from rlplatform.errors import InputError
from rlplatform.launch import overridden
from rlplatform.runs import folder, history
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.folder import Result
from rlplatform.runs.metrics import finite_or_none
from rlplatform.runs.store import Store
from rlplatform.stopping import Stop

if TYPE_CHECKING:
    import torch


def load(
    run: str | os.PathLike[str], checkpoint: Literal["best", "last"] = "best"
) -> "torch.nn.Module":
    """A run's trained model, on the CPU and in evaluation mode. It needs no Ray and no MLflow."""
    if checkpoint not in ("best", "last"):
        raise InputError(f'checkpoint is {checkpoint!r}. Use "best" or "last".')
    store = folder.open_run(run)
    return predictor(store, folder.stored_config(store), checkpoint)


def predictor(store: Store, config: Config, checkpoint: str) -> "torch.nn.Module":
    return predictor_of(config, choose(store, checkpoint))


def choose(store: Store, checkpoint: str) -> StoredCheckpoint:
    if checkpoint == "best":
        return history.best(store)
    return history.require(history.last(store, shards=False), store)


def predictor_of(config: Config, chosen: StoredCheckpoint) -> "torch.nn.Module":
    import torch

    with torch.random.fork_rng(devices=[]):  # Building a network draws its initial weights.
        module, _ = catalog.experiment_class(config.experiment).predictor(config, chosen)
    return module.eval()


def predict(run: str, inputs: Sequence[str]) -> tuple[dict[str, Any], str]:
    config = folder.stored_config(store := folder.open_run(run))
    return catalog.experiment_class(config.experiment)._predict(
        predictor(store, config, "best"), inputs
    )


def evaluate(run: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Result:
    """Score a run's best checkpoint on seeds that played no part in choosing it."""
    store = folder.open_run(run)
    stored = folder.stored_config(store)
    if "eval_episodes" in overrides and "eval_episodes" not in type(stored).model_fields:
        raise InputError(
            f"--episodes sets eval_episodes, and {stored.experiment} has no such setting. "
            "Leave it out."
        )
    config = overridden(stored, overrides)
    free = config._free_in_evaluation()
    remedy = f"An evaluation can change {', '.join(free)} and the settings that a resumed run can."
    refuse_fixed(stored, config, remedy, allow=free)

    from rlplatform import loop
    from rlplatform.experiment import Experiment, Occasion
    from rlplatform.runtime.session import open_context
    from rlplatform.seeding import derive_seed, seeded

    kind, best = catalog.experiment_class(config.experiment), history.best(store)
    if kind.resources(config).ranks:  # One rank gives the same figures, and starts sooner.
        config = config.model_copy(update={"runtime": "local", "workers": 1})
    with (
        kind._prepare(config, Occasion("evaluate", best)) as prepared,
        open_context(config, Stop()) as context,
        seeded(derive_seed(config.seed, "experiment")),
        closing(prepared.build(context)) as experiment,
    ):
        if kind.load_weights is Experiment.load_weights:
            experiment.load(best)
        else:
            experiment.load_weights(best)
        scores = loop.evaluate(
            experiment, prepared.metric, derive_seed(config.seed, "fresh evaluation")
        )
    status = folder.summarise(store)["status"]
    return Result(
        store.root, status, best.step, None, finite_or_none(scores), dict(prepared.caveats)
    )
