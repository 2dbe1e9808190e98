"""Where each frame's label comes from, and which class is the success."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlplatform.algorithms.classifier.config import LabelledConfig
from rlplatform.core.errors import InputError
from rlplatform.data import stats as roles
from rlplatform.data.dataset import name_episodes
from rlplatform.data.first_successes import read_first_successes
from rlplatform.data.stats import DatasetStats, named
from rlplatform.data.success import final_successes
from rlplatform.storage.downloads import local_copy

log = logging.getLogger(__name__)
MOST_CLASSES = 32
_SUCCESS = r"success(ful|es)?|succeeded|positives?|pos|yes|true|done|good"
_NOT = r"(not|no|non|un)[ _-]?"
Classes = tuple[tuple[str, ...], int]  # the class names, and the index of the success class


class Unlabelled(InputError):
    """The dataset has no labels, and none were given."""


def read_labels(stats: DatasetStats, config: LabelledConfig) -> tuple[dict[int, np.ndarray], str]:
    """Return each labelled episode's values, one for each frame, and the name of their source.

    A frame whose label is not known has NaN.
    """
    if final := final_successes(stats, config.reward, config.success_frames):
        return _from_endings(stats, final, config.unlabelled_share), "dataset.reward=success"
    if config.labels:
        values, source = _from_sheet(stats, local_copy(config.labels)), config.labels
    else:
        values, source = _from_column(stats, config)
    if not config.label_shift:
        return values, source
    shifted = {
        index: x[(np.arange(len(x)) - config.label_shift).clip(0, len(x) - 1)]
        for index, x in values.items()
    }
    if lost := [index for index in values if set(values[index]) != set(shifted[index])]:
        message = (
            f"dataset.label_shift={config.label_shift} moves a label out of {name_episodes(lost)}, "
            "where only the frames at the very end have it."
        )
        if len(np.unique(np.concatenate(list(shifted.values())))) < 2:
            raise InputError(f"{message} One class is left. Set it to 0, or record past a success.")
        log.warning("%s", message)
    return shifted, source


def _from_endings(stats: DatasetStats, final: int, share: float) -> dict[int, np.ndarray]:
    """People record on for a moment after a success, so the frames just before may show it too."""
    values = {}
    for episode in stats.episodes:
        earlier = episode.frames - final
        unknown = int(share * earlier)
        values[episode.index] = np.repeat([0, np.nan, 1], [earlier - unknown, unknown, final])
    log.info(
        f"The last {final} frame(s) of every episode are taken for a success. Of the earlier "
        f"frames, the last {share:.0%} are left out, and the rest are taken for failures."
    )
    return values


def _from_column(stats: DatasetStats, config: LabelledConfig) -> tuple[dict[int, np.ndarray], str]:
    scalars = [name for name, column in stats.columns.items() if math.prod(column.shape) == 1]
    if config.label:
        name = named(config.label, scalars, "dataset.label")
    elif config.reward:
        name = named(config.reward, scalars, "dataset.reward")
    elif (name := stats.first((*roles.REWARDS, *roles.SUCCESSES)) or "") not in scalars:
        raise Unlabelled(
            "The dataset has no next.reward or success column. If every episode ends in success, "
            "set dataset.reward=success. Otherwise name a column as dataset.label, or mark each "
            "episode's first successful frame with `rlplatform data label`, and give its CSV file "
            "as dataset.labels."
        )
    stats.refuse_faults([name])
    values = {e.index: e.read()[name].ravel()[-e.frames :].astype(float) for e in stats.episodes}
    if (threshold := config.label_threshold) is not None:
        above = {index: (x > threshold).astype(float) for index, x in values.items()}
        return above, f"{name} > {threshold:g}"
    distinct = np.unique(np.concatenate(list(values.values())))
    if len(distinct) > MOST_CLASSES or (len(distinct) > 2 and (distinct % 1).any()):
        flag = stats.first(roles.SUCCESSES)
        raise InputError(
            f"{name} is dense, with {len(distinct)} values from {distinct[0]:.4g} to "
            f"{distinct[-1]:.4g}. Say above which one a frame is a success, as "
            f"dataset.label_threshold{f', or set dataset.label={flag}' if flag else ''}."
        )
    return values, name


def _from_sheet(stats: DatasetStats, path: Path) -> dict[int, np.ndarray]:
    """Every frame from the first successful one on is a success."""
    lengths = {episode.index: episode.frames for episode in stats.dataset.episodes}
    firsts = read_first_successes(path, lengths, "dataset.labels")
    if at_once := [index for index, first in firsts.items() if first == 0]:
        log.warning(
            f"{path} has {name_episodes(at_once)} succeed in the very first frame, so all frames "
            "count as a success. For one that never succeeds, leave the frame empty."
        )
    if absent := sorted(firsts.keys() - lengths.keys()):
        log.warning("%s lists %s, which the dataset lacks.", path, name_episodes(absent))
    chosen = [episode.index for episode in stats.episodes]
    if unlisted := [index for index in chosen if index not in firsts]:
        if unlisted == chosen:
            raise InputError(
                f"dataset.labels: {path} lists none of {name_episodes(chosen)}. Add them."
            )
        log.warning(
            f"{path} does not list {name_episodes(unlisted)}, which is left out. For one that "
            "never succeeds, add its row with no frame."
        )
    starts = {index: math.inf if first is None else first for index, first in firsts.items()}
    return {i: (np.arange(lengths[i]) >= starts[i]).astype(float) for i in chosen if i in firsts}


def order_classes(
    found: tuple[str, ...],
    label: np.ndarray,
    known: Classes | None,
    settings: LabelledConfig,
    numbers: bool,
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """Return the classes, the success class and the labels, numbered as in `known` if given."""
    if not known:
        return found, _success(found, settings.success, numbers), label
    if unknown := [name for name in found if name not in known[0]]:
        raise InputError(
            f"The data has the class {unknown[0]}, and the model knows {', '.join(known[0])}. "
            "Label it with those."
        )
    return *known, np.array([known[0].index(name) for name in found])[label]


def _success(classes: Sequence[str], given: str | None, numbers: bool) -> int:
    """Guess only from an unambiguous name, since a wrong guess would reward failure."""
    if given is not None:
        flag = {"true": "1", "false": "0"}.get(given.lower()) if numbers else None
        return classes.index(named(flag or given, classes, "dataset.success"))
    if numbers or all(name.isdecimal() for name in classes):
        return len(classes) - 1
    names = [re.sub(r"^[\d\W_]+", "", name.lower()) for name in classes]
    matches = [
        position
        for position, name in enumerate(names)
        if re.fullmatch(_SUCCESS, name)
        or any(re.fullmatch(_NOT + re.escape(name), x) for x in names)
    ]
    if len(matches) != 1:
        raise InputError(
            f"Which of {', '.join(classes)} is the success? Say so, as in "
            f"dataset.success={classes[0]}."
        )
    return matches[0]
