"""Which columns of a dataset an agent learns from, and whether they fit it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.core.spaces import Input, Spaces, rounded, to_unit_range
from rlplatform.data.config import BehaviourConfig, DatasetConfig
from rlplatform.data.matching import beyond, check_pace, fits, match, warn_of_other_axes
from rlplatform.data.sources import (
    Source,
    Sources,
    Target,
    as_input,
    contents,
    extremes,
    find_scalar,
    find_sources,
)
from rlplatform.data.stats import (
    ACTIONS,
    BOOKKEEPING,
    ENDINGS,
    REWARDS,
    SUCCESSES,
    TERMINALS,
    DatasetStats,
    named,
)
from rlplatform.data.success import final_successes

log = logging.getLogger(__name__)
T = TypeVar("T")
_MAX_CHOICES = 32  # Integer actions with a wider range count as continuous, like a servo's ticks.
_NOT_OBSERVED = (*ACTIONS, *REWARDS, *SUCCESSES, *TERMINALS, *ENDINGS)


@dataclass(frozen=True)
class ColumnMapping:
    spaces: Spaces
    inputs: dict[str, Sources]  # by the input's name
    action: Sources
    action_low: tuple[float, ...]  # the values in the data that become -1 and 1
    action_high: tuple[float, ...]
    reward: str | None  # None if a classifier gives it, or if every episode ends in success
    terminal: str | None  # If there is none, a first success in the last row is a termination.
    success: str | None

    @property
    def columns(self) -> set[str]:
        sources = [source for each in (*self.inputs.values(), self.action) for source in each]
        outcomes = filter(None, [self.reward, self.terminal or self.success])
        return {source.name for source in sources}.union(outcomes)


def map_columns(
    stats: DatasetStats, config: BehaviourConfig, target: Target | None, relabelled: bool = False
) -> ColumnMapping:
    """Choose the columns. With no `target`, the agent's inputs and actions are the dataset's.

    `relabelled` means that a classifier gives the rewards, so the dataset needs none.
    """
    if not stats.columns:
        stats.refuse_faults(())
    misfits: list[str] = []
    inputs, sources = _observations(stats, config, target, misfits)
    action = find_action(stats, config)
    bounds = _action_bounds(stats, config, action, target, misfits)
    outcomes = config if isinstance(config, DatasetConfig) else None  # Imitation reads none.
    reward = _find_reward(stats, outcomes, misfits) if outcomes and not relabelled else None
    pace = config.fps or stats.dataset.fps, config.stride
    if target and target.action_repeat:
        late = check_pace(*pace, target.name, target.rates, target.action_repeat)
        misfits += filter(None, [late])
    if misfits:
        listed = "".join(f"\n  {misfit}" for misfit in misfits)
        theirs = f"\n{target.name} has {target.spaces}." if target else ""
        raise InputError(
            f"The dataset does not fit {target.name if target else 'this agent'}:{listed}\n"
            f"The dataset has {contents(stats)}.{theirs}"
        )
    if target:
        spaces = replace(target.spaces, inputs=inputs, pace=None if target.action_repeat else pace)
    else:
        relative = config.action_low is not None
        spaces = Spaces(inputs, (len(bounds[0]),), "float32", *bounds, relative, pace)
    for each in inputs:
        if each.kind == "state":
            _warn_of_state(stats, each, sources[each.name], target)
    terminal = None
    if outcomes:
        terminal = find_scalar(stats, outcomes.terminal, "dataset.terminal", TERMINALS)
    success = reward and (find_scalar(stats, None, "", SUCCESSES) or reward)
    return ColumnMapping(spaces, sources, action, *bounds, reward, terminal, success)


def _find_reward(stats: DatasetStats, config: DatasetConfig, misfits: list[str]) -> str | None:
    if final_successes(stats, config.reward, config.success_frames):
        if config.terminal:
            raise InputError(
                "With dataset.reward=success, every episode terminates at its success. Leave "
                "dataset.terminal out."
            )
        return None
    reward = find_scalar(stats, config.reward, "dataset.reward", REWARDS)
    if reward is None:
        label = stats.first(SUCCESSES)
        example = f", as in dataset.reward={label}" if label else " as dataset.reward"
        frames = " and dataset.success_frames=1" if label else ""
        misfits.append(
            f"It has no reward, which the agent learns from. Name its column{example}, or give a "
            "classifier as classifier.run. If every episode ends in success, set "
            f"dataset.reward=success{frames}. The preset imitation needs no reward."
        )
    return reward


def find_action(stats: DatasetStats, config: BehaviourConfig) -> Sources:
    names = {*stats.columns, *stats.dataset.declared}
    usual = [name for name in ACTIONS if name in names][:1]
    if not (config.action or usual):
        raise InputError(
            "The dataset has no column called action. Name one, or several to join, as "
            f"dataset.action. It has {contents(stats)}."
        )
    sources = find_sources(stats, config.action or usual, "dataset.action")
    if sources[0].name in stats.cameras:
        raise InputError(f"dataset.action is the camera {sources[0]}. Name a column of numbers.")
    stats.refuse_faults([source.name for source in sources])  # Their range is used, so check them.
    return sources


def _action_bounds(
    stats: DatasetStats,
    config: BehaviourConfig,
    action: Sources,
    target: Target | None,
    misfits: list[str],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the values in the data that stand for the lowest and the highest action."""
    seen = extremes(stats, action)
    size, span = seen.shape[1], f"{rounded(seen[0])} to {rounded(seen[1])}"
    integers = not any(stats.columns[source.name].dtype.startswith("float") for source in action)
    few = integers and np.ptp(seen) < _MAX_CHOICES and config.action_low is None
    bounds, declared = seen, np.array(stats.dataset.action_bounds)
    if (stats.dataset.discrete and not config.action) or few:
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
        theirs = f"{rounded(bounds[0])} to {rounded(bounds[1])}"
        both = f"span {span}, and those of {target.name} {theirs}"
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


def _observations(
    stats: DatasetStats, config: BehaviourConfig, target: Target | None, misfits: list[str]
) -> tuple[tuple[Input, ...], dict[str, Sources]]:
    given = {
        key: find_sources(stats, texts, f"dataset.observations.{key}")
        for key, texts in config.observations.items()
        if texts
    }
    dropped = [key for key, texts in config.observations.items() if not texts]
    states = usual_states(stats)
    if target:
        names = [each.name for each in target.spaces.inputs]
        for key in list(given) if target.stored else [*given, *dropped]:
            if key not in names:
                raise InputError(
                    f"dataset.observations has the key {brief(key)}, and {target.name} has "
                    f"{', '.join(names)}.{suggest(key, names)} Write it as KEY: COLUMN."
                )
        seen = [k for k in dropped for n in names if k == n or n.endswith(f".{k}")]
        if target.stored and seen:
            raise InputError(
                f"dataset.observations leaves out {seen[0]}, which the stored model sees. Put it "
                "back, or train without init_from."
            )
        inputs = [each for each in target.spaces.inputs if each.name not in dropped]
        taken = {source.name for sources in given.values() for source in sources}
        free = [name for name in [*stats.columns, *stats.cameras] if name not in taken]
        free = [name for name in free if name not in _NOT_OBSERVED and not name.startswith("next_")]
        offered = [replace(as_input(stats, n, (Source(n),)), path=(n,)) for n in free]
        offered = [each for each in offered if not each.name.startswith("infos/")]
        others = set(stats.columns) - set(states)
        pairs = match([each for each in inputs if each.name not in given], offered, others)
        sources = given | {key: (Source(column.name),) for key, column in pairs.items()}
    else:
        if not given:
            names = [*states, *stats.dataset.cameras]
            left_out = {named(key, names, "dataset.observations") for key in dropped}
            cameras = [name for name in stats.dataset.cameras if name not in left_out]
            if not any(camera in stats.cameras for camera in cameras):
                stats.refuse_faults(cameras)  # One that works is enough to go on without the rest.
            usable = [name for name in [*states, *stats.cameras] if name not in left_out]
            given = {name: (Source(name),) for name in usable}
        found = {as_input(stats, key, each): each for key, each in sorted(given.items())}
        inputs, sources = list(found), {each.name: found[each] for each in found}
    if not inputs:
        misfits.append("Nothing is left to observe. Choose columns with dataset.observations.")

    cropped = _with_crops_and_sizes(inputs, sources, config)
    for before, each in zip(inputs, cropped, strict=True):
        if each.name not in sources:
            if each.kind == "image":
                stats.refuse_faults(set(stats.dataset.cameras) - set(stats.cameras))
            misfits.append(
                f"Nothing in it clearly stands for {each.name} {list(each.shape)}. Say what does, "
                f"as dataset.observations.{each.name}=COLUMN, or do without it through =null."
            )
        elif problem := _check_input(stats, each, sources[each.name]):
            misfits.append(problem)
        elif target and target.stored and each != before:
            misfits.append(
                f"The stored model has the crop {before.crop} and the size {before.size} for "
                f"{each.name}. Leave dataset.crop and dataset.resize out, and it keeps those."
            )
    return tuple(cropped), sources


def usual_states(stats: DatasetStats) -> list[str]:
    """The columns that are observations by convention, or else all that could be."""
    if stats.dataset.states is not None:
        return [name for name in stats.dataset.states if name in stats.columns]
    if named := [name for name in stats.columns if name.startswith("observation")]:
        return named
    return [
        name
        for name, column in stats.columns.items()
        if column.dtype.startswith("float") and name not in (*_NOT_OBSERVED, *BOOKKEEPING)
        if not name.startswith(("next", "info", "action"))
    ]


def _with_crops_and_sizes(
    inputs: Sequence[Input], sources: Mapping[str, Sources], config: BehaviourConfig
) -> list[Input]:
    """A crop or a size may be given under a camera's name, or under its input's."""
    keys = [each.name for each in inputs if each.kind == "image"]
    cameras = {sources[key][0].name: key for key in keys if key in sources}

    def input_of(word: str, setting: str) -> str:
        with suppress(InputError):
            return named(word, keys, setting)
        return (dict(zip(keys, keys, strict=True)) | cameras)[named(word, cameras or keys, setting)]

    def by_input(settings: Mapping[str, T], key: str) -> dict[str, T]:
        return {input_of(name, key): value for name, value in settings.items()}

    crops, sizes = by_input(config.crop, "dataset.crop"), by_input(config.resize, "dataset.resize")
    return [
        replace(e, crop=crops.get(e.name, e.crop), size=sizes.get(e.name, e.size)) for e in inputs
    ]


def _check_input(stats: DatasetStats, wanted: Input, sources: Sources) -> str | None:
    offered, shown = as_input(stats, wanted.name, sources), " + ".join(map(str, sources))
    if not fits(wanted, offered):
        remedy = f"Choose with dataset.observations.{wanted.name}=COLUMN or =COLUMN[FROM:TO]"
        if wanted.kind == offered.kind == "image":
            remedy = "Make the environment's the same or, if only the resolution differs, give "
            remedy += "both one size with dataset.resize and no crop"
        elif wanted.kind == "image":
            remedy = "The first is no camera. If it holds pictures, give it a dataset.picture_range"
        sides = f"{shown} is {list(offered.shape)}, and {wanted.name} is {list(wanted.shape)}"
        return f"{sides}. {remedy}."
    if wanted.crop and not wanted.holds_crop:
        return (
            f"dataset.crop {list(wanted.crop)} reaches outside {shown}, which is "
            f"{list(offered.shape)}. Give [top, left, height, width] within it."
        )
    if wanted.kind == "category":
        low, high = extremes(stats, sources)
        if not stats.columns[sources[0].name].whole and sources[0] == Source(sources[0].name):
            return f"{shown} has fractions, and {wanted.name} is a category. Choose another column."
        if low[0] < wanted.low or high[0] > wanted.high:
            return (
                f"{shown} runs from {low[0]:g} to {high[0]:g}, and {wanted.name} from "
                f"{wanted.low} to {wanted.high}. Choose another column in dataset.observations."
            )
    return None


def _warn_of_state(
    stats: DatasetStats, wanted: Input, sources: Sources, target: Target | None
) -> None:
    shown = " + ".join(map(str, sources))
    has_env = target and target.action_repeat  # An environment gives this warning itself.
    if sources == (Source(shown),) and not has_env and (warning := stats.flattened(shown)):
        settled = " That needs a new run, as the stored model learned a state." if target else ""
        log.warning("In the dataset: %s%s", warning, settled)
    warn_of_other_axes(wanted, replace(as_input(stats, shown, sources), path=(shown,)))
    if target and (limits := target.spaces.limits.get(wanted.name)) is not None:
        seen, margin = extremes(stats, sources), np.ptp(limits, axis=0) / 2 + 1e-6
        if (far := (seen[0] < limits[0] - margin) | (seen[1] > limits[1] + margin)).any():
            at = int(far.argmax())
            log.warning(
                f"In the dataset, value {at} of {shown} spans {rounded(seen[:, at])}, far beyond "
                f"the {rounded(limits[:, at])} of {wanted.name} in {target.name}. States are not "
                "converted, so check that both are in the same units."
            )
