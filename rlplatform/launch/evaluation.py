"""`rlplatform eval`. Nothing here writes to the run's folder."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.stopping import Stop
from rlplatform.experiment import registry
from rlplatform.experiment.changes import refuse_fixed
from rlplatform.experiment.interface import Experiment, StartInfo
from rlplatform.launch import loop
from rlplatform.launch.spec import overridden
from rlplatform.runs import checkpoint_manager, folder
from rlplatform.runs.folder import Result
from rlplatform.runs.metrics import finite_or_none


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
    free = config.keys_free_in_evaluation()
    remedy = f"An evaluation can change {', '.join(free)} and the settings that a resumed run can."
    refuse_fixed(stored, config, remedy, allow=free)

    from rlplatform.runtime.capacity import refuse_too_much
    from rlplatform.runtime.executor import open_context

    kind, best = registry.experiment_class(config.experiment), checkpoint_manager.best(store)
    if kind.resources(config).ranks:  # One rank gives the same figures, and starts sooner.
        config = config.model_copy(update={"runtime": "local", "workers": 1})
    refuse_too_much(config)
    with (
        kind.open_inputs(config, StartInfo("evaluate", best)) as setup,
        Stop(at_once=True).listening(),  # SIGTERM must still close a robot, and end Ray.
        open_context(config, Stop()) as context,
        seeded(derive_seed(config.seed, "experiment")),
        closing(setup.build(context)) as experiment,
    ):
        if kind.load_weights is Experiment.load_weights:
            experiment.load(best)
        else:
            experiment.load_weights(best)
        seed = derive_seed(config.seed, "fresh evaluation")
        scores = loop.evaluate(experiment, setup.metric, seed)
    status = folder.summarise(store)["status"]
    return Result(store.root, status, best.step, None, finite_or_none(scores), dict(setup.caveats))
