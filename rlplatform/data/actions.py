"""A dataset's actions: where they are, and which values stand for the lowest and the highest."""

import logging

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import rounded, to_unit_range
from rlplatform.data import stats as roles
from rlplatform.data.config import DatasetConfig
from rlplatform.data.matching import beyond
from rlplatform.data.sources import (
    Sources,
    Target,
    contents,
    extremes,
    find_sources,
)
from rlplatform.data.stats import DatasetStats

log = logging.getLogger(__name__)
_MOST_CHOICES = 32  # Whole-number actions that span more are a servo's ticks.


def find_action(survey: DatasetStats, config: DatasetConfig) -> Sources:
    names = {*survey.columns, *survey.dataset.declared}
    usual = [name for name in roles.ACTIONS if name in names][:1]
    if not (config.action or usual):
        raise InputError(
            "The dataset has no column called action. Name one, or several to join, as "
            f"dataset.action. It has {contents(survey)}."
        )
    sources = find_sources(survey, config.action or usual, "dataset.action")
    if sources[0].name in survey.cameras:
        raise InputError(f"dataset.action is the camera {sources[0]}. Name a column of numbers.")
    survey.refuse_faults([source.name for source in sources])  # Its range has to be trusted.
    return sources


def action_bounds(
    survey: DatasetStats,
    config: DatasetConfig,
    action: Sources,
    target: Target | None,
    misfits: list[str],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    seen = extremes(survey, action)
    size, span = seen.shape[1], f"{rounded(seen[0])} to {rounded(seen[1])}"
    whole = not any(survey.columns[source.name].dtype.startswith("float") for source in action)
    few = whole and np.ptp(seen) < _MOST_CHOICES and config.action_low is None
    bounds, declared = seen, np.array(survey.dataset.action_bounds)
    if (survey.dataset.discrete and not config.action) or few:
        misfits.append(
            f"Its actions are discrete, the whole numbers {span}, and the agent's are continuous. "
            "Use a dataset of continuous actions."
        )
    elif target and target.spaces.action_size != size:
        misfits.append(
            f"Its actions have {size} value(s), and those of {target.name} have "
            f"{target.spaces.action_size}. Choose with dataset.action=COLUMN[FROM:TO]."
        )
    elif config.action_low is not None and config.action_high is not None:
        given = config.action_low, config.action_high
        if any(len(each) not in (1, size) for each in given) or (np.less_equal(*given[::-1])).any():
            raise InputError(
                f"dataset.action_low is {given[0]} and dataset.action_high is {given[1]}. Give "
                f"each 1 or {size} numbers, with every low below its high. The data spans {span}."
            )
        bounds = np.array([np.broadcast_to(each, size) for each in given])
        if beyond(seen, bounds):
            log.warning(f"The dataset's actions span {span}, and are clipped to the given bounds.")
        if target and target.whole:
            low, high = np.array([target.whole.action_low, target.whole.action_high])
            kept = np.array([target.spaces.action_low, target.spaces.action_high])
            shares = np.where(high > low, (to_unit_range(kept, low, high) + 1) / 2, [[0], [1]])
            bounds = bounds[0] + shares * np.ptp(bounds, axis=0)
    elif target:
        bounds = np.array([target.spaces.action_low, target.spaces.action_high])
        both = (
            f"span {span}, and those of {target.name} {rounded(bounds[0])} to {rounded(bounds[1])}"
        )
        remedy = "dataset.action_low and dataset.action_high to the values in the data that stand "
        remedy += "for the lowest and the highest action"
        width = np.ptp(bounds, axis=0)
        normalised = np.allclose([seen.min(), seen.max()], [-1, 1], atol=0.02) and width.min() > 2.1
        if beyond(seen, bounds):
            misfits.append(f"Its actions {both}. Set {remedy}; what lies beyond is then clipped.")
        elif normalised or (np.ptp(seen, axis=0) < 0.05 * width).all():
            log.warning(f"The dataset's actions {both}. If the units differ, set {remedy}.")
    elif not config.action and declared.shape == seen.shape:
        bounds = declared if np.abs(declared).max() < 1e30 and not beyond(seen, declared) else seen
    return tuple(bounds[0].tolist()), tuple(bounds[1].tolist())
