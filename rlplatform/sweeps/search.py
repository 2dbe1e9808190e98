"""Choosing the next configuration. It depends only on the earlier ones, so no searcher is saved."""

import math
from collections.abc import Sequence
from itertools import count
from random import Random
from typing import Any

from rlplatform.config.settings import Settings
from rlplatform.core.seeding import derive_seed
from rlplatform.sweeps.space import Space

RANDOM_STARTS = 8  # configurations that Optuna draws at random before it fits a model
# One for each configuration tried. Higher is better, None is unfinished, and −∞ has failed.
Utilities = Sequence[float | None]


def size(space: Space) -> float:
    """How many different configurations there are."""
    sizes = [dimension.size for dimension in space.values()]
    return math.inf if math.inf in sizes else math.prod(sizes)


def propose(
    space: Space, method: str, seed: int, tried: Sequence[Settings], utilities: Utilities = ()
) -> Settings:
    """A configuration that is not among `tried`, which must not yet cover the whole space."""
    number = len(tried)
    if method == "optuna":
        params = _ask_tpe(space, tried, utilities, derive_seed(seed, "optuna", number))
        if params not in tried:
            return params
    # The grid's keys take every combination in turn, and the rest are drawn.
    kinds = {"grid": ("grid", "choice"), "random": ("grid",), "optuna": ()}[method]
    gridded, keys = {}, [key for key in space if space[key].kind in kinds]
    combinations = math.prod(len(space[key].values) for key in keys)
    index = number if method == "grid" else _shuffled(number, combinations, seed)
    for key in reversed(keys):
        index, place = divmod(index, len(space[key].values))
        gridded[key] = space[key].values[place]
    for attempt in count():
        random = Random(derive_seed(seed, "search", number, attempt))
        params = {k: gridded[k] if k in gridded else space[k].draw(random) for k in sorted(space)}
        if len(gridded) == len(space) or params not in tried or attempt > 100_000:
            break
    return {key: params[key] for key in space}


def _shuffled(number: int, total: int, seed: int) -> int:
    """A stride near the golden ratio spreads the first few over the grid, and visits all of it."""
    stride = next(n for n in count(total * 618_034 // 10**6) if math.gcd(n, total) == 1)
    return (derive_seed(seed, "grid") + number * stride) % total


def _ask_tpe(space: Space, tried: Sequence[Settings], utilities: Utilities, seed: int) -> Settings:
    import optuna
    from optuna import distributions
    from optuna.samplers import TPESampler
    from optuna.trial import TrialState, create_trial

    ranges: dict[str, Any] = {}
    for key, each in space.items():
        if each.listed:  # Options go by their index, because Optuna takes no lists or mappings.
            ranges[key] = distributions.CategoricalDistribution(range(len(each.values)))
        elif each.kind == "integer":
            ranges[key] = distributions.IntDistribution(*each.values)
        else:
            low, high = each.values
            ranges[key] = distributions.FloatDistribution(low, high, each.kind == "log_uniform")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = TPESampler(n_startup_trials=RANDOM_STARTS, seed=seed, constant_liar=True)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for params, utility in zip(tried, utilities, strict=True):
            raw = {k: space[k].values.index(x) if space[k].listed else x for k, x in params.items()}
            state = TrialState.RUNNING if utility is None else TrialState.COMPLETE
            trial = create_trial(state=state, value=utility, params=raw, distributions=ranges)
            study.add_trial(trial)
        asked = study.ask(ranges).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {k: e.values[asked[k]] if e.listed else e.clip(asked[k]) for k, e in space.items()}
