"""Which columns of a dataset an agent learns from, and whether they fit it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.core.spaces import Input, Spaces
from rlplatform.data import stats as roles
from rlplatform.data.actions import action_bounds, find_action
from rlplatform.data.config import DatasetConfig
from rlplatform.data.matching import check_pace, fits, match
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
from rlplatform.data.stats import DatasetStats, named

T = TypeVar("T")
_NOT_SEEN = (*roles.ACTIONS, *roles.REWARDS, *roles.SUCCESSES, *roles.TERMINALS, *roles.ENDINGS)


@dataclass(frozen=True)
class ColumnMapping:
    spaces: Spaces
    inputs: dict[str, Sources]  # by the input's name
    action: Sources
    action_low: tuple[float, ...]  # the values in the data that become -1 and 1
    action_high: tuple[float, ...]
    reward: str | None  # None if a classifier gives it
    terminal: str | None  # If there is none, a first success in the last row is a termination.
    success: str | None

    @property
    def columns(self) -> set[str]:
        sources = [source for each in (*self.inputs.values(), self.action) for source in each]
        outcomes = filter(None, [self.reward, self.terminal or self.success])
        return {source.name for source in sources}.union(outcomes)


def map_columns(
    survey: DatasetStats, config: DatasetConfig, target: Target | None, judged: bool
) -> ColumnMapping:
    """With no `target`, the agent sees and does what the dataset holds."""
    if not survey.columns:
        survey.refuse_faults(())
    misfits: list[str] = []
    inputs, sources = _observations(survey, config, target, misfits)
    action = find_action(survey, config)
    bounds = action_bounds(survey, config, action, target, misfits)
    reward = None if judged else find_scalar(survey, config.reward, "dataset.reward", roles.REWARDS)
    if reward is None and not judged:
        label = survey.first(roles.SUCCESSES)
        example = f", as in dataset.reward={label}" if label else " as dataset.reward"
        misfits.append(
            f"It has no reward, which the agent learns from. Name its column{example}, or give a "
            f"classifier as classifier.run."
        )
    pace = config.fps or survey.dataset.fps, config.stride
    if target and target.action_repeat:
        late = check_pace(*pace, target.name, target.rates, target.action_repeat)
        misfits += filter(None, [late])
    if misfits:
        listed = "".join(f"\n  {misfit}" for misfit in misfits)
        theirs = f"\n{target.name} has {target.spaces}." if target else ""
        raise InputError(
            f"The dataset does not fit {target.name if target else 'this agent'}:{listed}\n"
            f"The dataset has {contents(survey)}.{theirs}"
        )
    if target:
        spaces = replace(target.spaces, inputs=inputs, pace=None if target.action_repeat else pace)
    else:
        spaces = Spaces(
            inputs, (len(bounds[0]),), "float32", *bounds, config.action_low is not None, pace
        )
    terminal = find_scalar(survey, config.terminal, "dataset.terminal", roles.TERMINALS)
    success = reward and (find_scalar(survey, None, "", roles.SUCCESSES) or reward)
    return ColumnMapping(spaces, sources, action, *bounds, reward, terminal, success)


def _observations(
    survey: DatasetStats, config: DatasetConfig, target: Target | None, misfits: list[str]
) -> tuple[tuple[Input, ...], dict[str, Sources]]:
    given = {
        key: find_sources(survey, texts, f"dataset.observations.{key}")
        for key, texts in config.observations.items()
        if texts
    }
    dropped = [key for key, texts in config.observations.items() if not texts]
    states = _usual_states(survey)
    if target:
        names = [each.name for each in target.spaces.inputs]
        for key in [*given, *dropped * (not target.stored)]:
            if key not in names:
                raise InputError(
                    f"dataset.observations has the key {brief(key)}, and {target.name} has "
                    f"{', '.join(names)}.{suggest(key, names)} Write it as KEY: COLUMN."
                )
        if target.stored and (
            seen := [k for k in dropped for n in names if k == n or n.endswith(f".{k}")]
        ):
            raise InputError(
                f"dataset.observations leaves out {seen[0]}, which the stored model sees. Put it "
                "back, or train without init_from."
            )
        inputs = [each for each in target.spaces.inputs if each.name not in dropped]
        taken = {source.name for sources in given.values() for source in sources}
        free = [name for name in [*survey.columns, *survey.cameras] if name not in taken]
        free = [name for name in free if name not in _NOT_SEEN and not name.startswith("next_")]
        offered = [replace(as_input(survey, n, (Source(n),)), path=(n,)) for n in free]
        offered = [each for each in offered if not each.name.startswith("infos/")]
        others = set(survey.columns) - set(states)
        pairs = match([each for each in inputs if each.name not in given], offered, others)
        sources = given | {key: (Source(column.name),) for key, column in pairs.items()}
    else:
        if not given:
            names = [*states, *survey.dataset.cameras]
            left_out = {named(key, names, "dataset.observations") for key in dropped}
            cameras = [name for name in survey.dataset.cameras if name not in left_out]
            if not any(camera in survey.cameras for camera in cameras):
                survey.refuse_faults(cameras)  # One that works is enough to go on without the rest.
            usable = [name for name in [*states, *survey.cameras] if name not in left_out]
            given = {name: (Source(name),) for name in usable}
        found = {as_input(survey, key, each): each for key, each in sorted(given.items())}
        inputs, sources = list(found), {each.name: found[each] for each in found}
    if not inputs:
        misfits.append("Nothing is left to observe. Choose columns with dataset.observations.")

    framed = _with_framing(inputs, sources, config)
    for before, each in zip(inputs, framed, strict=True):
        if each.name not in sources:
            if each.kind == "image":
                survey.refuse_faults(set(survey.dataset.cameras) - set(survey.cameras))
            misfits.append(
                f"Nothing in it clearly stands for {each.name} {list(each.shape)}. Say what does, "
                f"as dataset.observations.{each.name}=COLUMN, or do without it through =null."
            )
        elif problem := _check_input(survey, each, sources[each.name]):
            misfits.append(problem)
        elif target and target.stored and each != before:
            misfits.append(
                f"The stored model has the crop {before.crop} and the size {before.size} for "
                f"{each.name}. Leave dataset.crop and dataset.resize out, and it keeps those."
            )
    return tuple(framed), sources


def _usual_states(survey: DatasetStats) -> list[str]:
    """The columns that are observations by convention, or else all that could be."""
    if named := [name for name in survey.columns if name.startswith("observation")]:
        return named
    return [
        name
        for name, column in survey.columns.items()
        if column.dtype.startswith("float") and name not in (*_NOT_SEEN, *roles.BOOKKEEPING)
        if not name.startswith(("next", "info", "action"))
    ]


def _with_framing(
    inputs: Sequence[Input], sources: Mapping[str, Sources], config: DatasetConfig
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


def _check_input(survey: DatasetStats, wanted: Input, sources: Sources) -> str | None:
    offered, shown = as_input(survey, wanted.name, sources), " + ".join(map(str, sources))
    if not fits(wanted, offered):
        remedy = f"Choose with dataset.observations.{wanted.name}=COLUMN or =COLUMN[FROM:TO]"
        if wanted.kind == offered.kind == "image":
            remedy = "Make the environment's the same or, if only the resolution differs, give "
            remedy += "both one size with dataset.resize and no crop"
        elif wanted.kind == "image":
            remedy = (
                "The first is no camera, as it is not 8-bit. Store it as uint8, or do without it"
            )
        sides = f"{shown} is {list(offered.shape)}, and {wanted.name} is {list(wanted.shape)}"
        return f"{sides}. {remedy}."
    if wanted.crop and not wanted.holds_crop:
        return (
            f"dataset.crop {list(wanted.crop)} reaches outside {shown}, which is "
            f"{list(offered.shape)}. Give [top, left, height, width] within it."
        )
    if wanted.kind == "category":
        low, high = extremes(survey, sources)
        if low[0] < wanted.low or high[0] > wanted.high:
            return (
                f"{shown} runs from {low[0]:g} to {high[0]:g}, and {wanted.name} from "
                f"{wanted.low} to {wanted.high}. Choose another column in dataset.observations."
            )
    return None
