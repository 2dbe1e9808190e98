"""A dataset as the rows of a replay buffer, in the cache."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces, to_unit_range
from rlplatform.data.column_mapping import ColumnMapping, map_columns
from rlplatform.data.config import DatasetConfig
from rlplatform.data.dataset import Columns, Dataset, RecordedEpisode, Unreadable, as_ranges
from rlplatform.data.formats.detect import open_as_trained
from rlplatform.data.frames import CameraFrames
from rlplatform.data.holdout import hold_out
from rlplatform.data.kinds import read_as
from rlplatform.data.outline import Outline, outline
from rlplatform.data.sources import Target, joined
from rlplatform.data.stats import DatasetStats
from rlplatform.data.success import final_successes
from rlplatform.nn.prepare import as_tensor, prepare_state, prepared_shapes
from rlplatform.rl.relabelling import Relabeller
from rlplatform.rl.replay import Episode, as_rows
from rlplatform.rl.reward_model import RewardModel
from rlplatform.storage import cache
from rlplatform.storage.parts import Parts

log = logging.getLogger(__name__)
_Checked = tuple[DatasetStats, ColumnMapping, list[CameraFrames], Relabeller | None, str]


@dataclass(frozen=True)
class Transitions:
    """Where a dataset's rows are cached. A worker that is sent this maps the arrays itself."""

    fingerprint: str  # of the files' content, wherever they are
    source: str
    spaces: Spaces
    table: Path  # the cache's entry for all but the pictures
    images: dict[str, Parts]
    held_out: list[tuple[int, int]]  # ranges of rows
    return_range: float  # from the worst episode's return to the best
    lengths: tuple[int, ...] = ()  # each episode's decisions
    # If it joins the datasets of several tasks: each task's own, and the rows that it has here.
    tasks: dict[str, tuple["Transitions", range]] = field(default_factory=dict)
    weights: tuple[float, ...] = ()  # each episode's, in drawing

    @cached_property
    def terminates(self) -> bool:
        return bool(cache.load(self.table)["terminated"].any())

    @property
    def origin(self) -> Any:
        """What a checkpoint keeps, to recognise the data."""
        by_task = {name: own.origin for name, (own, _) in self.tasks.items()}
        return by_task or (self.fingerprint, self.source)

    def load(self) -> Columns:
        table = cache.load(self.table)
        if "state" in table:
            table["observation/state"] = table.pop("state")
        images = {f"observation/{key}": parts.load() for key, parts in self.images.items()}
        return table | images


def prepare_transitions(
    config: DatasetConfig,
    target: Target | None,
    image_size: int | None,
    reward_shift: float,
    *,
    reward_model: RewardModel | None = None,
    expected: str | None = None,
    trained_on: str | None = None,
    build: bool = True,
) -> Transitions:
    """Check a dataset, fit it to `target`, and cache it unless that has been done.

    Args:
        reward_shift: Added to each decision's reward.
        reward_model: Gives the rewards, in place of any that the dataset has.
        expected: The fingerprint that it must have.
        trained_on: Where a stored run found its data.
        build: False stops short of decoding, and so of the faults that only decoding finds.
    """
    digest_of = lru_cache(None)(cache.file_digest)

    def check(dataset: Dataset) -> _Checked:
        read_as(dataset, config, target.spaces.inputs if target else None)
        stats = DatasetStats(dataset, config)
        mapping = map_columns(stats, config, target, relabelled=reward_model is not None)
        names = [mapping.inputs[e.name][0].name for e in mapping.spaces.inputs if e.kind == "image"]
        cameras = [CameraFrames(stats, name, digest_of) for name in names]
        relabeller = Relabeller(stats, reward_model, digest_of) if reward_model else None
        stats.refuse_faults([*mapping.columns, *(relabeller.names if relabeller else ())])
        cameras += relabeller.cameras if relabeller else []
        source = [[e.index, e.frames, *map(digest_of, e.files)] for e in stats.episodes]
        fingerprint = cache.digest([source, [camera.fingerprint for camera in cameras]])
        if expected and expected != fingerprint:
            raise InputError(
                f"dataset.path: the data in {dataset.root} has the fingerprint {fingerprint}, and "
                f"this run was trained on {expected}, then in {trained_on}. Point dataset.path "
                "at those files, or start a run of another name with init_from."
            )
        return stats, mapping, cameras, relabeller, fingerprint

    with open_as_trained(config, trained_on, check) as checked:
        stats, mapping, cameras, relabeller, fingerprint = checked
        final = 0 if relabeller else final_successes(stats, config.reward, config.success_frames)
        outlines = _outlines(stats, mapping, cameras, config, final)
        if relabeller and build:
            outlines = relabeller.relabel(outlines)
        kept = {index: each.frames for index, each in outlines.items()}
        shapes, inputs = prepared_shapes(mapping.spaces, image_size), list(mapping.spaces.inputs)
        entries = {}
        images = [each for each in inputs if each.kind == "image"]
        for number, (image, camera) in enumerate(zip(images, cameras, strict=False)):
            stored = replace(camera.as_input(image if target else None), crop=image.crop)
            entries[f"image{number}"] = camera.entry(stored, shapes[f"image{number}"][1:], kept)
            if not target:
                inputs[inputs.index(image)] = replace(image, low=stored.low, high=stored.high)
        mapping = replace(mapping, spaces=replace(mapping.spaces, inputs=tuple(inputs)))
        table = _table(stats, mapping, config, outlines, reward_shift, fingerprint)
        cache.require_space([table, *entries.values()])
        if build:
            table.build()
            for entry in entries.values():
                entry.build()

    has_env = bool(target and target.action_repeat)
    held_out = hold_out(list(outlines), config.holdout, has_env)
    _report(stats, mapping, outlines, held_out, final)
    ends = dict(zip(kept, accumulate(map(len, kept.values())), strict=True))
    return Transitions(
        fingerprint,
        str(stats.dataset.root),
        mapping.spaces,
        table.folder,
        {key: entry.parts for key, entry in entries.items()},
        [(ends[index] - len(kept[index]), ends[index]) for index in held_out],
        float(np.ptp(_returns(stats, mapping, config, outlines))),
        tuple(len(each.steps) - 1 for each in outlines.values()),
        weights=tuple(each.weight for each in stats.episodes if each.index in outlines),
    )


def _each_episode(
    stats: DatasetStats, mapping: ColumnMapping
) -> Iterator[tuple[RecordedEpisode, Columns]]:
    """Each episode's columns. In D4RL, `next_observations` supplies the final observation."""
    for episode in progress_bar(stats.episodes, "Reading", "episode"):
        try:
            columns = episode.read()
        except Unreadable as error:
            raise InputError(f"{error}. It changed while it was being read: try again.") from None
        for name in mapping.columns & columns.keys():
            following = columns.get(f"next_{name}")
            usable = following is not None and following.shape == columns[name].shape
            if following is not None and usable and np.isfinite(following[-1]).all():
                columns[name] = np.concatenate([columns[name], following[-1:]])
        if mapping.reward:  # Minari's infos also have a first row, from the reset.
            columns[mapping.reward] = columns[mapping.reward][-episode.frames :]
        yield episode, columns


def _outlines(
    stats: DatasetStats,
    mapping: ColumnMapping,
    cameras: list[CameraFrames],
    config: DatasetConfig,
    final: int,
) -> dict[int, Outline]:
    """If the `final` frames of every episode are a success, it ends with the first of them."""
    outlines, stride = {}, config.stride
    names = {source.name for sources in mapping.inputs.values() for source in sources}
    for episode, columns in _each_episode(stats, mapping):
        counts = [len(columns[name]) for name in names if name in columns]
        counts += [camera.counts[episode.index] for camera in cameras]
        if final:
            each = outline(episode.frames - final + 1, min(counts), True, stride)
            each = each.succeeding(config.reward_scale, config.reward_shift)
        else:
            each = outline(episode.frames, min(counts), _terminates(mapping, columns), stride)
        if len(each.steps) > 1:
            outlines[episode.index] = each
    if not outlines:
        raise InputError(
            f"With dataset.stride={stride}, no episode is long enough for one transition: the "
            f"longest has {max(e.frames for e in stats.episodes)} frame(s). Lower it, or use "
            "longer episodes."
        )
    return outlines


def _terminates(mapping: ColumnMapping, columns: Columns) -> bool:
    if mapping.terminal:
        return bool(columns[mapping.terminal].ravel()[-1] != 0)
    if not mapping.success:  # `next.done` cannot tell, as it is also set when time runs out.
        return False
    success = columns[mapping.success].ravel()
    return bool(success[-1] != 0 and not success[:-1].any())


def table_layout(count: int, actions: int, states: tuple[int, ...] | None) -> cache.Layout:
    layout = {
        "action": ((count, actions), "float32"),
        "reward": ((count,), "float32"),
        **dict.fromkeys(("terminated", "unseen"), ((count,), "bool")),
        **dict.fromkeys(("elapsed", "remaining"), ((count,), "int32")),
    }
    return layout | ({"state": ((count, *states), "float32")} if states else {})


def _table(
    stats: DatasetStats,
    mapping: ColumnMapping,
    config: DatasetConfig,
    outlines: dict[int, Outline],
    reward_shift: float,
    fingerprint: str,
) -> cache.Entry:
    make = partial(_rows, mapping, config, reward_shift)
    count = sum(len(each.steps) for each in outlines.values())
    states = prepared_shapes(mapping.spaces, None).get("state")
    layout = table_layout(count, mapping.spaces.action_size, states)

    def fill(append: cache.Append) -> None:
        for episode, columns in _each_episode(stats, mapping):
            if episode.index in outlines:
                for name, rows in make(columns, outlines[episode.index]).items():
                    append(name.removeprefix("observation/"), rows)

    settings = config.model_dump(include={"stride", "reward_scale", "reward_shift"})
    fit = asdict(mapping) | {"spaces": mapping.spaces.state_dict()}
    key = {"source": fingerprint, "fit": fit, "shift": reward_shift, **settings}
    if not mapping.reward:
        labels = [(x.terminated, np.asarray(x.rewards).tolist()) for x in outlines.values()]
        key["judged"] = cache.digest(labels)
    return cache.Entry(key, layout, fill, f"states, actions and rewards of {stats.dataset.root}")


def _rows(
    mapping: ColumnMapping,
    config: DatasetConfig,
    reward_shift: float,
    columns: Columns,
    outline: Outline,
) -> Columns:
    states = []
    for each in mapping.spaces.inputs:
        if each.kind != "image":
            values = joined(mapping.inputs[each.name], columns)[outline.frames]
            states.append(prepare_state(as_tensor(values.reshape(-1, *each.shape)), each).numpy())
    starts, stop = outline.steps[:-1], outline.steps[-1]
    low, high = np.array([mapping.action_low, mapping.action_high])
    actions = joined(mapping.action, columns)[:stop].clip(low, high)
    actions = np.add.reduceat(actions, starts) / np.diff(outline.steps)[:, None]
    if (rewards := outline.rewards) is None:
        rewards = columns[str(mapping.reward)].ravel()[:stop].astype(np.float64)
        rewards = np.add.reduceat(config.reward_scale * rewards + config.reward_shift, starts)
    if not np.abs(rewards + reward_shift).max() < 1e30:
        raise InputError("The dataset has a reward above 1e30. Lower dataset.reward_scale.")
    rows = as_rows(
        Episode(
            {"state": np.concatenate(states, 1)} if states else {},
            to_unit_range(actions, low, high).clip(-1 + 1e-5, 1 - 1e-5),
            rewards + reward_shift,
            outline.terminated,
        )
    )
    return rows | {"unseen": rows["terminated"] & (outline.frames[-1] < stop)}


def _returns(
    stats: DatasetStats, mapping: ColumnMapping, config: DatasetConfig, outlines: dict[int, Outline]
) -> list[float]:
    if not mapping.reward:
        return [0 if each.rewards is None else each.rewards.sum() for each in outlines.values()]
    sums, scale = stats.columns[mapping.reward].sums, config.reward_scale
    return [scale * sums[each.index] + config.reward_shift * each.frames for each in stats.episodes]


def _report(
    stats: DatasetStats,
    mapping: ColumnMapping,
    outlines: dict[int, Outline],
    held_out: list[int],
    final: int,
) -> None:
    unread = set(stats.dataset.cameras) - set(stats.cameras)
    stats.warn(mapping.columns | unread)
    if mapping.reward and (reward := stats.columns[mapping.reward]).low == reward.high:
        warning = f"{mapping.reward} is {reward.low.item():g} throughout, so it shows no goal."
        if reward.high == 0:
            warning += " If every episode ends in success, set dataset.reward=success and "
            warning += "dataset.success_frames=1."
        log.warning("%s", warning)
    if final:
        log.info(f"Every episode is taken to end in success, in its last {final} frame(s).")
    elif paid := [each.rewards.any() for each in outlines.values() if each.rewards is not None]:
        level = logging.INFO if any(paid) else logging.WARNING
        log.log(level, f"The classifier finds a success in {sum(paid)} of {len(paid)} episodes.")
    pairs = {key: " + ".join(map(str, sources)) for key, sources in mapping.inputs.items()}
    log.info(
        "Dataset: %d transitions in %d episodes, of which %d terminate. The agent sees %s.%s",
        sum(len(each.steps) - 1 for each in outlines.values()),
        len(outlines),
        sum(each.terminated for each in outlines.values()),
        ", ".join(key if key == text else f"{text} as {key}" for key, text in pairs.items()),
        f" Held out: episode(s) {as_ranges(held_out, most=12)}." if held_out else "",
    )
