"""Several datasets as one, whose episodes are numbered through.

Where the datasets disagree, the difference becomes a blocking problem of the episodes that differ
from the first. As with a damaged file, only a run that reads that column or camera is refused.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.data.config import ListedDataset, SourceConfig
from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    name_episodes,
)
from rlplatform.data.stats import ACTIONS, BOOKKEEPING, CORRECTED, chosen_episodes, concerns

log = logging.getLogger(__name__)
BETWEEN_ROOTS = " + "
RATE_TOLERANCE = 0.01  # 29.97 and 30 frames a second are one rate.
Shapes = dict[str, tuple[int, ...]]


@dataclass
class _Member:
    """One dataset of the list. Its episodes and problems have their numbers in the whole."""

    dataset: Dataset
    name: Path
    episodes: list[RecordedEpisode]
    problems: list[Problem]
    columns: Shapes = field(default_factory=dict)
    types: dict[str, np.dtype] = field(default_factory=dict)  # of its columns
    cameras: dict[str, str] = field(default_factory=dict)  # each one's type and shape, in words
    orders: dict[str, list[int]] = field(default_factory=dict)  # of joints, to match the first's
    described_by: set[Path] = field(default_factory=set)  # the files that those orders follow from

    def differs(self, column: str | None, cause: str, blocking: bool = True) -> Problem:
        return Problem(self.name, cause, tuple(e.index for e in self.episodes), column, blocking)


def join(listed: Sequence[tuple[ListedDataset, Dataset]], config: SourceConfig) -> Dataset:
    """The `root` of the result is no folder. It names every dataset's, for messages and records."""
    members = list(_numbered(listed, config))
    _refuse_repeats(listed)
    used = [each for each in members if any(config.takes(e.index) for e in each.episodes)]
    used = used or members
    for member in used:
        _probe(member)
    datasets = [each.dataset for each in used]
    joined = Dataset(
        Path(BETWEEN_ROOTS.join(str(each.name) for each in members)),
        ", ".join(dict.fromkeys(each.format for each in datasets)),
        datasets[0].metadata,
        cameras=list(dict.fromkeys(camera for each in datasets for camera in each.cameras)),
        fps=next((each.fps for each in datasets if each.fps), None),
        tasks=list(dict.fromkeys(task for each in datasets for task in each.tasks)),
        states=datasets[0].states,
        discrete=any(each.discrete for each in datasets),
    )
    for dataset in datasets:  # The first that says anything of a column is believed.
        joined.joints = dataset.joints | joined.joints
        joined.declared = dataset.declared | joined.declared
        joined.ranges = dataset.ranges | joined.ranges
        if dataset.states is not None:
            joined.states = list(dict.fromkeys([*(joined.states or ()), *dataset.states]))
        for name, (first, last) in dataset.categories.items():
            low, high = joined.categories.get(name, (first, last))
            joined.categories[name] = min(low, first), max(high, last)

    joined.problems += [*_rates(used, config), *_columns(used), *_cameras(used), *_joints(used)]
    joined.problems += [problem for member in members for problem in member.problems]
    same_bounds = all(each.action_bounds == datasets[0].action_bounds for each in datasets)
    if same_bounds and not any(name in each.orders for each in used for name in ACTIONS):
        joined.action_bounds = datasets[0].action_bounds
    # Some formats count rows and episodes in columns. A count that only some keep is no difference.
    dropped = {name for name in BOOKKEEPING if any(name not in each.columns for each in used)}
    types: dict[str, np.dtype] = {}  # A column has one, which holds every dataset's values.
    for member in used:
        types |= {k: np.promote_types(x, types.get(k, x)) for k, x in member.types.items()}
    joined.declared = {
        name: (shape, types[name].name if name in types else dtype)
        for name, (shape, dtype) in joined.declared.items()
        if name not in dropped
    }
    for member in members:
        for episode in member.episodes:
            read = partial(_read, member, used[0].columns, types, dropped, episode)
            clip = partial(_clip, member, joined, episode)
            files = (*episode.files, *sorted(member.described_by))  # for the fingerprint
            joined.episodes.append(replace(episode, files=files, read=read, clip=clip))
    _report(used, config)
    return joined


def _numbered(
    listed: Sequence[tuple[ListedDataset, Dataset]], config: SourceConfig
) -> Iterator[_Member]:
    """Each dataset's numbers start after the last of the one before, and keep their gaps.

    Episodes that are damaged or absent count too, so mending a file renumbers nothing.
    """
    first = 0
    for entry, dataset in listed:
        own, name = entry.alone(config), _name_of(dataset)
        try:
            chosen = chosen_episodes(dataset, own)
        except InputError as error:
            raise InputError(f"In the entry {entry.path}, {error}") from None
        only_task = dataset.tasks[0] if len(dataset.tasks) == 1 else None
        episodes = [
            replace(
                each, index=first + each.index, task=each.task or only_task, weight=entry.weight
            )
            for each in chosen
        ]
        problems = []
        for problem in dataset.problems:
            if concerns(problem, dataset, own):
                numbers = [first + index for index in problem.episodes if own.takes(index)]
                if problem.blocking and not numbers:
                    numbers = [each.index for each in episodes]
                problems.append(replace(problem, episodes=tuple(numbers)))
        yield _Member(dataset, name, episodes, problems)
        first = 1 + max([episodes[-1].index, *(i for each in problems for i in each.episodes)])


def _name_of(dataset: Dataset) -> Path:
    """Its folder, or its file if that is all of it, since several may share a folder."""
    return dataset.metadata if dataset.episodes[-1].files == (dataset.metadata,) else dataset.root


def _refuse_repeats(listed: Sequence[tuple[ListedDataset, Dataset]]) -> None:
    """An episode that came twice could be both trained on and held out."""
    seen: set[tuple[Path, int]] = set()
    for entry, dataset in listed:
        own, place = entry.alone(SourceConfig()), _name_of(dataset).resolve()
        taken = {(place, each.index) for each in dataset.episodes if own.takes(each.index)}
        if twice := sorted(index for _, index in taken & seen):
            raise InputError(
                f"{name_episodes(twice).capitalize()} of {entry.path} would be read twice. List it "
                "once, with a weight if it should be drawn more often."
            )
        seen |= taken


def _probe(member: _Member) -> None:
    """Describe its columns and its pictures, from the first episodes that can be read."""
    for episode in member.episodes:
        with suppress(Unreadable):
            for name, values in episode.read().items():
                member.columns[name], member.types[name] = values.shape[1:], values.dtype
            break
    for camera in member.dataset.cameras:
        for episode in member.episodes:
            with suppress(Unreadable, StopIteration):
                picture = next(episode.clip(camera).decode())
                member.cameras[camera] = f"{picture.dtype.name} {list(picture.shape)}"
                break


def _rates(members: list[_Member], config: SourceConfig) -> Iterator[Problem]:
    first = next((each for each in members if each.dataset.fps), None)
    if not (first and first.dataset.fps and config._needs_the_files_rate):
        return
    theirs = f"{first.name} has {first.dataset.fps:g} fps"
    for member in members:
        if not (fps := member.dataset.fps):
            yield member.differs(None, f"gives no rate. {theirs}, which is assumed", blocking=False)
        elif not math.isclose(fps, first.dataset.fps, rel_tol=RATE_TOLERANCE):
            cause = f"has a rate of {fps:g} fps, and {theirs}, so a step would mean two things"
            yield member.differs(None, f"{cause}. If a file is wrong, dataset.fps sets all")


def _columns(members: list[_Member]) -> Iterator[Problem]:
    readable = [each for each in members if each.columns]
    for name in dict.fromkeys(name for each in readable for name in each.columns):
        first = next(each for each in readable if name in each.columns)
        for member in readable if name not in (*BOOKKEEPING, CORRECTED) else ():
            if name not in member.columns:
                own = [x for x in member.columns if x not in (*first.columns, *BOOKKEEPING)]
                instead = f". Only it has {', '.join(own)}" if own else ""
                yield member.differs(name, f"lacks this column, which {first.name} has{instead}")
            elif (shape := member.columns[name] or (1,)) != (theirs := first.columns[name] or (1,)):
                joints = [_in_brackets(each.dataset.joints.get(name)) for each in (member, first)]
                cause = f"has the shape {list(shape)}{joints[0]}, and {first.name} has "
                yield member.differs(name, f"{cause}{list(theirs)}{joints[1]}")


def _in_brackets(joints: list[str] | None) -> str:
    return f" (the joints {', '.join(joints)})" if joints else ""


def _cameras(members: list[_Member]) -> Iterator[Problem]:
    for name in dict.fromkeys(name for each in members for name in each.cameras):
        first = next(each for each in members if name in each.cameras)
        for member in members:
            if name not in member.dataset.cameras:
                own = ", ".join(member.dataset.cameras) or "none"
                cause = f"lacks this camera, which {first.name} has. It has {own}"
                yield member.differs(name, cause)
            elif (kind := member.cameras.get(name)) and kind != first.cameras[name]:
                cause = f"has pictures of {kind}, and {first.name} has {first.cameras[name]}"
                yield member.differs(name, cause)
            elif (own_ends := member.dataset.ranges.get(name)) and (
                own_ends != (ends := first.dataset.ranges.get(name, own_ends))
            ):
                cause = f"has the black and white {list(own_ends)}, and {first.name} has "
                yield member.differs(name, f"{cause}{list(ends)}")


def _joints(members: list[_Member]) -> Iterator[Problem]:
    """Note the order of joints that are only arranged otherwise. Other joints are a problem."""
    for name in dict.fromkeys(name for each in members for name in each.dataset.joints):
        first, *others = (each for each in members if name in each.dataset.joints)
        wanted = first.dataset.joints[name]
        for member in others:
            joints = member.dataset.joints[name]
            if joints == wanted or member.columns.get(name) != first.columns.get(name):
                continue
            if sorted(joints) == sorted(set(wanted)) and member.columns.get(name) == (len(wanted),):
                member.orders[name] = [joints.index(joint) for joint in wanted]
                member.described_by |= {member.dataset.metadata, first.dataset.metadata}
                log.info(f"In {member.name}, {name} is read in the order {', '.join(wanted)}.")
            else:
                cause = f"has the joints {', '.join(joints)}, and {first.name} has "
                yield member.differs(name, cause + ", ".join(wanted))


def _read(
    member: _Member,
    shapes: Shapes,
    types: dict[str, np.dtype],
    dropped: set[str],
    episode: RecordedEpisode,
) -> Columns:
    columns = {name: values for name, values in episode.read().items() if name not in dropped}
    if CORRECTED in types:  # Nobody corrected the episodes of a dataset that lacks the column.
        columns.setdefault(CORRECTED, np.zeros(episode.frames, bool))
    for name, values in columns.items():
        if (order := member.orders.get(name)) and values.shape[1:] == (len(order),):
            values = np.take(values, order, axis=1)
        elif {values.shape[1:], shapes.get(name)} == {(), (1,)}:  # two ways to store one number
            values = values.reshape(-1, *shapes[name])
        wide = np.promote_types(values.dtype, types.get(name, values.dtype))
        columns[name] = values.astype(wide, copy=False)
    return columns


def _clip(member: _Member, joined: Dataset, episode: RecordedEpisode, camera: str) -> Clip:
    if camera not in member.dataset.cameras:
        raise Unreadable(member.name, "has no such camera")
    member.dataset.own_channels |= joined.own_channels  # Its reader looks in its own set.
    return episode.clip(camera)


def _report(members: list[_Member], config: SourceConfig) -> None:
    chosen = [[e for e in each.episodes if config.takes(e.index)] for each in members]
    total = sum(e.weight * e.frames for episodes in chosen for e in episodes)
    for member, episodes in zip(members, chosen, strict=True):
        if episodes:
            frames, weight = sum(e.frames for e in episodes), episodes[0].weight
            log.info(
                f"{member.name} is {name_episodes([e.index for e in episodes])}: {frames} frames "
                f"of weight {weight:g}, or {frames * weight / total:.0%} of the whole."
            )
