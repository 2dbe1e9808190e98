"""From the dataset's columns to the values of a state and of an action, and to their names."""

import math
from collections.abc import Sequence

import numpy as np

from rlplatform.algorithms.imitation.config import DemonstrationConfig
from rlplatform.algorithms.imitation.coordinates import Conventions
from rlplatform.core.errors import InputError
from rlplatform.data.column_mapping import ColumnMapping
from rlplatform.data.sources import Sources, find_sources
from rlplatform.data.stats import DatasetStats

Value = tuple[str, int]  # a column, and a position in it
MOST_TURNS = 4  # A larger angle is more likely to be in degrees.


def names_of(stats: DatasetStats, sources: Sources) -> tuple[str, ...]:
    """The dataset's own names, or ones such as `action[0]` where it gives none."""
    names = []
    for column, position in _values(stats, sources):
        given = stats.dataset.joints.get(column, [])
        whole = len(given) == math.prod(stats.columns[column].shape)
        names.append(given[position] if whole else f"{column}[{position}]")
    return tuple(names)


def find_conventions(
    stats: DatasetStats, mapping: ColumnMapping, config: DemonstrationConfig
) -> Conventions:
    state: list[Value | None] = []
    for each in mapping.spaces.inputs:
        if each.kind == "state":
            state += _values(stats, mapping.inputs[each.name])
        elif each.kind == "category":
            state += [None] * int(each.high - each.low + 1)
    action = _values(stats, mapping.action)

    origins = _named(stats, config.relative_to, "dataset.relative_to", state, "sees")
    if len(origins) > len(action):
        raise InputError(
            f"dataset.relative_to has {len(origins)} values, and an action has {len(action)}. Name "
            f"only those that match the action's, as in {origins[0][0]}[0:{len(action)}]."
        )
    angles = _named(stats, config.angles, "dataset.angles", [*state, *action], "sees or predicts")
    for column, position in angles:
        seen = stats.columns[column]
        largest = np.abs([seen.low[position], seen.high[position]]).max()
        if largest > MOST_TURNS * math.tau:
            raise InputError(
                f"dataset.angles names {column}[{position}], which reaches {largest:g}, so it is "
                "not in radians. Leave it out: only an angle that wraps around has to be named."
            )
    return Conventions(
        tuple(position for position, value in enumerate(state) if value in angles),
        tuple(position for position, value in enumerate(action) if value in angles),
        tuple(state.index(value) for value in origins),
    )


def _named(
    stats: DatasetStats, texts: list[str] | None, key: str, used: Sequence[Value | None], verb: str
) -> list[Value]:
    values = []
    for text in texts or ():
        sources = find_sources(stats, [text], key)
        found = [] if sources[0].name in stats.cameras else _values(stats, sources)
        if not found or any(value not in used for value in found):
            columns = ", ".join(dict.fromkeys(value[0] for value in used if value)) or "no column"
            raise InputError(
                f"{key} names {text}, which is not among the numbers that the policy {verb}. "
                f"Those come from {columns}. Name some of them, or change dataset.observations."
            )
        values += found
    return values


def _values(stats: DatasetStats, sources: Sources) -> list[Value]:
    return [
        (each.name, position)
        for each in sources
        for position in range(math.prod(stats.columns[each.name].shape))[each.start : each.stop]
    ]
