"""Which columns of a dataset an agent learns from, and whether they fit it."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rlplatform.data import survey as roles
from rlplatform.data.config import DatasetConfig
from rlplatform.data.dataset import Columns
from rlplatform.data.matching import beyond, check_pace, fits, match
from rlplatform.data.spaces import Input, Spaces, image_axes, rounded, to_unit_range
from rlplatform.data.survey import Survey, named
from rlplatform.errors import InputError, brief, suggest

log = logging.getLogger(__name__)
T = TypeVar("T")
_NOT_SEEN = (*roles.ACTIONS, *roles.REWARDS, *roles.SUCCESSES, *roles.TERMINALS, *roles.ENDINGS)
_MOST_CHOICES = 32  # Whole-number actions that span more are a servo's ticks.


@dataclass(frozen=True)
class Source:
    """A column or a camera, or a slice of a column."""

    name: str
    start: int | None = None
    stop: int | None = None

    def take(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), -1)[:, self.start : self.stop]

    def __str__(self) -> str:
        ends = ["" if end is None else str(end) for end in (self.start, self.stop)]
        return self.name + f"[{':'.join(ends)}]" * any(ends)


Sources = tuple[Source, ...]


def joined(sources: Sources, columns: Columns) -> np.ndarray:
    """[T, n], for as many rows as all the sources have."""
    rows = min(len(columns[source.name]) for source in sources)
    return np.concatenate([source.take(columns[source.name][:rows]) for source in sources], 1)


@dataclass(frozen=True)
class Fit:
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


@dataclass(frozen=True)
class Target:
    """What a dataset has to fit."""

    name: str
    spaces: Spaces
    stored: bool  # They are a trained model's, so its inputs, crops and sizes are settled.
    rates: tuple[float, ...] = ()  # steps a second, by each of the ways that it says so
    action_repeat: int | None = None  # None without an environment
    whole: Spaces | None = None  # the environment's own, if a stored model has less


def fit(survey: Survey, config: DatasetConfig, target: Target | None, judged: bool) -> Fit:
    """With no `target`, the agent sees and does what the dataset holds."""
    if not survey.columns:
        survey.refuse_faults(())
    misfits: list[str] = []
    inputs, sources = _observations(survey, config, target, misfits)
    action = _action(survey, config)
    bounds = _action_bounds(survey, config, action, target, misfits)
    reward = None if judged else _scalar(survey, config.reward, "dataset.reward", roles.REWARDS)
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
            f"The dataset has {_contents(survey)}.{theirs}"
        )
    if target:
        spaces = replace(target.spaces, inputs=inputs, pace=None if target.action_repeat else pace)
    else:
        spaces = Spaces(
            inputs, (len(bounds[0]),), "float32", *bounds, config.action_low is not None, pace
        )
    terminal = _scalar(survey, config.terminal, "dataset.terminal", roles.TERMINALS)
    success = reward and (_scalar(survey, None, "", roles.SUCCESSES) or reward)
    return Fit(spaces, sources, action, *bounds, reward, terminal, success)


def as_input(survey: Survey, name: str, sources: Sources) -> Input:
    """What the sources hold, as an input called `name`."""
    path = () if name in ("observation", "observations") else (name,)
    if name.startswith("observations/"):  # a key of one of Minari's nested observations
        path = (name.removeprefix("observations/"),)
    first = sources[0].name
    if camera := survey.cameras.get(first):
        return Input(
            path, "image", camera.shape, "uint8", image_axes(camera.shape, "uint8") or "", 0, 255
        )
    if sources != (Source(first),):
        return Input(path, "state", (len(_extremes(survey, sources)[0]),), "float32")
    if ends := survey.dataset.categories.get(first):
        return Input(path, "category", (), "int64", low=ends[0], high=ends[1])
    return Input(path, "state", survey.columns[first].shape or (1,), "float32")


def _observations(
    survey: Survey, config: DatasetConfig, target: Target | None, misfits: list[str]
) -> tuple[tuple[Input, ...], dict[str, Sources]]:
    given = {
        key: _sources(survey, texts, f"dataset.observations.{key}")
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


def _usual_states(survey: Survey) -> list[str]:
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


def _check_input(survey: Survey, wanted: Input, sources: Sources) -> str | None:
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
        low, high = _extremes(survey, sources)
        if low[0] < wanted.low or high[0] > wanted.high:
            return (
                f"{shown} runs from {low[0]:g} to {high[0]:g}, and {wanted.name} from "
                f"{wanted.low} to {wanted.high}. Choose another column in dataset.observations."
            )
    return None


def _action(survey: Survey, config: DatasetConfig) -> Sources:
    names = {*survey.columns, *survey.dataset.declared}
    usual = [name for name in roles.ACTIONS if name in names][:1]
    if not (config.action or usual):
        raise InputError(
            "The dataset has no column called action. Name one, or several to join, as "
            f"dataset.action. It has {_contents(survey)}."
        )
    sources = _sources(survey, config.action or usual, "dataset.action")
    if sources[0].name in survey.cameras:
        raise InputError(f"dataset.action is the camera {sources[0]}. Name a column of numbers.")
    survey.refuse_faults([source.name for source in sources])  # Its range has to be trusted.
    return sources


def _action_bounds(
    survey: Survey,
    config: DatasetConfig,
    action: Sources,
    target: Target | None,
    misfits: list[str],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    seen = _extremes(survey, action)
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


def _sources(survey: Survey, texts: Iterable[str], key: str) -> Sources:
    dataset, sources = survey.dataset, []
    names = list(dict.fromkeys([*survey.columns, *dataset.cameras, *dataset.declared]))
    for text in texts:
        part = re.fullmatch(r"(.+)\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]", text.strip())
        name = named(part[1] if part else text, names, key)
        if name not in survey.columns and name not in survey.cameras:
            survey.refuse_faults([name])
        ends = [None if end is None else int(end) for end in part.groups()[1:]] if part else []
        sources.append(Source(name, *ends))
        if name in survey.cameras:
            continue
        size = math.prod(survey.columns[name].shape)
        if not range(size)[slice(*ends or [None])] or any(abs(end or 0) > size for end in ends):
            raise InputError(f"{key} is {text}, and {name} has {size} value(s). Slice within them.")
    if any(each.name in survey.cameras for each in sources) and sources != [Source(name)]:
        raise InputError(f"{key} slices or joins a camera. Give it alone, and use dataset.crop.")
    return tuple(sources)


def _scalar(survey: Survey, given: str | None, key: str, usual: Sequence[str]) -> str | None:
    names = {*survey.columns, *survey.dataset.declared}
    text = given or next((name for name in usual if name in names), None)
    if text is None or not (key or text in survey.columns):
        return None
    (source,) = _sources(survey, [text], key)
    column = survey.columns.get(source.name)
    if column and math.prod(column.shape) == 1:
        return source.name
    if key:
        raise InputError(f"{key} needs one number a frame, and {text} has more. Name another.")
    return None


def _extremes(survey: Survey, sources: Sources) -> np.ndarray:
    """[2, n]: the least and the greatest of each element."""
    columns = {s.name: survey.columns[s.name] for s in sources}
    return joined(sources, {name: np.stack([c.low, c.high]) for name, c in columns.items()})


def _contents(survey: Survey) -> str:
    found = survey.columns | survey.cameras
    shown = (name for name in found if name not in roles.BOOKKEEPING)
    return ", ".join(f"{name} {list(found[name].shape)}" for name in shown) or "no columns"
