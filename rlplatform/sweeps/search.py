"""The next configuration to try. It follows from those so far, so no searcher has to be saved."""

import math
from collections.abc import Sequence
from itertools import count
from random import Random
from typing import Any

from rlplatform.config.settings import Settings
from rlplatform.core.seeding import derive_seed
from rlplatform.sweeps.definition import Definition
from rlplatform.sweeps.space import Space

STARTUP = 8  # configurations that Optuna draws at random before it fits a model


def size(space: Space) -> float:
    """How many different configurations there are."""
    return math.prod(
        len(each.values)
        if each.listed
        else each.values[1] - each.values[0] + 1
        if each.kind == "integer"
        else math.inf
        for each in space.values()
    )


def propose(
    definition: Definition, tried: Sequence[Settings], utilities: Sequence[float | None]
) -> Settings:
    """One that is not among `tried`, of which there must be fewer than `size`.

    Args:
        utilities: For Optuna, theirs. Higher is better; None is unfinished, and −∞ has failed.
    """
    space, number, seed = definition.space, len(tried), definition.config.search_seed
    if definition.search == "optuna":
        params = _by_optuna(space, tried, utilities, derive_seed(seed, "optuna", number))
        if params not in tried:
            return params
    # The grid's keys take every combination in turn, and the rest are drawn.
    kinds = {"grid": ("grid", "choice"), "random": ("grid",), "optuna": ()}[definition.search]
    gridded, keys = {}, [key for key in space if space[key].kind in kinds]
    cells = math.prod(len(space[key].values) for key in keys)
    cell = number if definition.search == "grid" else _shuffled(number, cells, seed)
    for key in reversed(keys):
        cell, place = divmod(cell, len(space[key].values))
        gridded[key] = space[key].values[place]
    for attempt in count():
        random = Random(derive_seed(seed, "search", number, attempt))
        params = {k: gridded[k] if k in gridded else space[k].draw(random) for k in sorted(space)}
        if len(gridded) == len(space) or params not in tried or attempt > 100_000:
            break
    return {key: params[key] for key in space}


def _shuffled(number: int, cells: int, seed: int) -> int:
    """A stride near the golden ratio spreads any first few over the grid, and meets every cell."""
    stride = next(n for n in count(cells * 618_034 // 10**6) if math.gcd(n, cells) == 1)
    return (derive_seed(seed, "grid") + number * stride) % cells


def _by_optuna(
    space: Space, tried: Sequence[Settings], utilities: Sequence[float | None], seed: int
) -> Settings:
    import optuna
    from optuna import distributions
    from optuna.trial import TrialState, create_trial

    ranges: dict[str, Any] = {}
    for key, each in space.items():
        if each.listed:  # by position, as Optuna takes no lists or mappings for options
            ranges[key] = distributions.CategoricalDistribution(range(len(each.values)))
        elif each.kind == "integer":
            ranges[key] = distributions.IntDistribution(*each.values)
        else:
            low, high = each.values
            ranges[key] = distributions.FloatDistribution(low, high, each.kind == "log_uniform")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP, seed=seed, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for params, utility in zip(tried, utilities, strict=True):
            coded = {
                k: space[k].values.index(x) if space[k].listed else x for k, x in params.items()
            }
            state = TrialState.RUNNING if utility is None else TrialState.COMPLETE
            study.add_trial(
                create_trial(state=state, value=utility, params=coded, distributions=ranges)
            )
        asked = study.ask(ranges).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {k: e.values[asked[k]] if e.listed else e.within(asked[k]) for k, e in space.items()}
