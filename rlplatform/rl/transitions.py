"""A dataset as the rows of a replay buffer, in the cache."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces, to_unit_range
from rlplatform.data.column_mapping import ColumnMapping, map_columns
from rlplatform.data.config import DatasetConfig
from rlplatform.data.dataset import Columns, RecordedEpisode, Unreadable, as_ranges
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.frames import CameraFrames
from rlplatform.data.outline import Outline, outline
from rlplatform.data.sources import Target, as_input, joined
from rlplatform.data.stats import DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_state, prepared_shapes
from rlplatform.rl.replay import Episode, as_rows
from rlplatform.rl.reward_model import RewardModel
from rlplatform.storage import cache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transitions:
    """Where a dataset's rows are cached. A worker that is sent this maps the arrays itself."""

    fingerprint: str  # of the files' content, wherever they are
    source: str
    spaces: Spaces
    table: Path  # the cache's entry for all but the pictures
    images: dict[str, Path]
    held_out: list[tuple[int, int]]  # ranges of rows
    return_range: float  # from the worst episode's return to the best

    def load(self) -> Columns:
        table = cache.load(self.table)
        if "state" in table:
            table["observation/state"] = table.pop("state")
        images = {f"observation/{key}": cache.load(at)["frames"] for key, at in self.images.items()}
        return table | images


def prepare_transitions(
    config: DatasetConfig,
    target: Target | None,
    image_size: int | None,
    reward_shift: float,
    *,
    reward_model: RewardModel | None = None,
    expected: tuple[str, str] | None = None,
    build: bool = True,
) -> Transitions:
    """Check a dataset, fit it to `target`, and cache it unless that has been done.

    Args:
        reward_shift: Added to each decision's reward.
        reward_model: Gives the rewards, in place of any that the dataset has.
        expected: The fingerprint that it must have, and where the data that had it was.
        build: False stops short of decoding, and so of the faults that only decoding finds.
    """
    with open_dataset(config) as dataset:
        stats, digest_of = DatasetStats(dataset, config), lru_cache(None)(cache.file_digest)
        mapping = map_columns(stats, config, target, relabelled=reward_model is not None)
        images = [each for each in mapping.spaces.inputs if each.kind == "image"]
        names = [mapping.inputs[each.name][0].name for each in images]
        cameras = [CameraFrames(stats, name, digest_of) for name in names]
        relabeller = _Relabeller(stats, reward_model, digest_of) if reward_model else None
        stats.refuse_faults([*mapping.columns, *(relabeller.names if relabeller else ())])
        read = cameras + (relabeller.cameras if relabeller else [])

        source = [[e.index, e.frames, *map(digest_of, e.files)] for e in stats.episodes]
        fingerprint = cache.digest([source, [camera.fingerprint for camera in read]])
        if expected and expected[0] != fingerprint:
            raise InputError(
                f"dataset.path: the data in {dataset.root} has the fingerprint {fingerprint}, and "
                f"this run was trained on {expected[0]}, then in {expected[1]}. Point dataset.path "
                "at those files, or start a run of another name with init_from."
            )
        outlines = _outlines(stats, mapping, read, config.stride)
        if relabeller and build:
            outlines = relabeller.relabel(outlines)
        kept = {index: each.frames for index, each in outlines.items()}
        shapes = prepared_shapes(mapping.spaces, image_size)
        entries = {}
        for number, (image, name, camera) in enumerate(zip(images, names, cameras, strict=True)):
            stored = replace(as_input(stats, name, mapping.inputs[image.name]), crop=image.crop)
            entries[f"image{number}"] = camera.entry(stored, shapes[f"image{number}"][1:], kept)
        table = _table(stats, mapping, config, outlines, reward_shift, fingerprint)
        cache.require_space([table, *entries.values()])
        if build:
            for entry in (table, *entries.values()):
                entry.build()

    has_env = bool(target and target.action_repeat)
    held_out = _hold_out(list(outlines), config.holdout, has_env)
    _report(stats, mapping, outlines, held_out)
    ends = dict(zip(kept, accumulate(map(len, kept.values())), strict=True))
    return Transitions(
        fingerprint,
        str(dataset.root),
        mapping.spaces,
        table.folder,
        {key: entry.folder for key, entry in entries.items()},
        [(ends[index] - len(kept[index]), ends[index]) for index in held_out],
        float(np.ptp(_returns(stats, mapping, config, outlines))),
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
    stats: DatasetStats, mapping: ColumnMapping, cameras: list[CameraFrames], stride: int
) -> dict[int, Outline]:
    outlines = {}
    names = {source.name for sources in mapping.inputs.values() for source in sources}
    for episode, columns in _each_episode(stats, mapping):
        counts = [len(columns[name]) for name in names if name in columns]
        counts += [camera.counts[episode.index] for camera in cameras]
        if mapping.terminal:
            terminated = columns[mapping.terminal].ravel()[-1] != 0
        elif not mapping.success:
            terminated = False
        else:  # `next.done` cannot tell, as it is also set when time runs out.
            success = columns[mapping.success].ravel()
            terminated = success[-1] != 0 and not success[:-1].any()
        each = outline(episode.frames, min(counts), bool(terminated), stride)
        if len(each.steps) > 1:
            outlines[episode.index] = each
    if not outlines:
        raise InputError(
            f"With dataset.stride={stride}, no episode is long enough for one transition: the "
            f"longest has {max(e.frames for e in stats.episodes)} frame(s). Lower it, or use "
            "longer episodes."
        )
    return outlines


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
    layout = {
        "action": ((count, mapping.spaces.action_size), "float32"),
        "reward": ((count,), "float32"),
        **dict.fromkeys(("terminated", "unseen"), ((count,), "bool")),
        **dict.fromkeys(("elapsed", "remaining"), ((count,), "int32")),
    }
    if state := prepared_shapes(mapping.spaces, None).get("state"):
        layout["state"] = ((count, *state), "float32")

    def fill(append: cache.Append) -> None:
        for episode, columns in _each_episode(stats, mapping):
            if episode.index in outlines:
                for name, rows in make(columns, outlines[episode.index]).items():
                    append(name.removeprefix("observation/"), rows)

    settings = config.model_dump(include={"stride", "reward_scale", "reward_shift"})
    key = {"source": fingerprint, "fit": asdict(mapping), "shift": reward_shift, **settings}
    if not mapping.reward:
        labels = [(x.terminated, np.asarray(x.rewards).tolist()) for x in outlines.values()]
        key["judged"] = cache.digest(labels)
    return cache.Entry(key, layout, fill)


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


def _hold_out(episodes: list[int], share: float | None, has_env: bool) -> list[int]:
    """Choose the held-out episodes. They do not depend on the seed, so runs can be compared."""
    if not (wanted := (0 if has_env else 0.1) if share is None else share):
        return []
    if len(episodes) == 1:
        if share:
            raise InputError("dataset.holdout needs two episodes or more. Set it to 0.")
        log.warning("The dataset has one episode, so none is held out to report losses on.")
        return []
    count = min(max(1, round(wanted * len(episodes))), len(episodes) - 1)
    return sorted(sorted(episodes, key=cache.digest)[:count])


def _report(
    stats: DatasetStats, mapping: ColumnMapping, outlines: dict[int, Outline], held_out: list[int]
) -> None:
    unread = set(stats.dataset.cameras) - set(stats.cameras)
    stats.warn(mapping.columns | unread)
    if mapping.reward and (reward := stats.columns[mapping.reward]).low == reward.high:
        log.warning(f"{mapping.reward} is {reward.low.item():g} throughout, so it shows no goal.")
    if paid := [each.rewards.any() for each in outlines.values() if each.rewards is not None]:
        level = logging.INFO if any(paid) else logging.WARNING
        log.log(level, f"The classifier finds a success in {sum(paid)} of {len(paid)} episodes.")
    pairs = {key: " + ".join(map(str, sources)) for key, sources in mapping.inputs.items()}
    log.info(
        "Dataset: %d transitions in %d episodes, of which %d terminate. The agent sees %s.%s",
        sum(len(each.steps) - 1 for each in outlines.values()),
        len(outlines),
        sum(each.terminated for each in outlines.values()),
        ", ".join(key if key == text else f"{text} as {key}" for key, text in pairs.items()),
        f" Held out: {as_ranges(held_out, most=12)}." if held_out else "",
    )


class _Relabeller:
    """A classifier's verdicts on a dataset's frames, computed once and then cached."""

    def __init__(
        self, stats: DatasetStats, reward_model: RewardModel, digest_of: Callable[[Path], str]
    ) -> None:
        self._stats, self._reward_model = stats, reward_model
        wanted, given = reward_model.model._inputs, reward_model.settings.cameras
        paired = stats.cameras_for(wanted, given, "classifier.cameras.CAMERA=NAME")
        self.names = list(paired.values())
        self.cameras = [CameraFrames(stats, name, digest_of) for name in self.names]

    def relabel(self, outlines: Mapping[int, Outline]) -> dict[int, Outline]:
        """The episodes' outlines, with the classifier's rewards and terminations."""
        kept = {index: outline.frames for index, outline in outlines.items()}
        counts = [len(frames) for frames in kept.values()]

        def fill(append: cache.Append) -> None:
            streams = [camera.pictures(kept) for camera in self.cameras]
            frames = zip(*streams, strict=False)
            with progress_bar(None, "Relabelling", "frame", sum(counts)) as bar:
                while batch := list(islice(frames, 16)):
                    append("success", self._reward_model.sees_success_in(batch))
                    bar.update(len(batch))
            self._stats.refuse_faults(self.names)

        rows = cache.digest([(index, frames.tolist()) for index, frames in kept.items()])
        key = {"classifier": self._reward_model.fingerprint, "rows": rows}
        sources = {"sources": [camera.fingerprint for camera in self.cameras]}
        entry = cache.Entry(key | sources, {"success": ((sum(counts),), "bool")}, fill)
        entry.build()
        parts = np.split(cache.load(entry.folder)["success"], np.cumsum(counts)[:-1])
        reward, ends = self._reward_model.settings.reward, self._reward_model.settings.terminate
        pairs = zip(kept, parts, strict=True)
        return {index: outlines[index].relabelled(x, reward, ends) for index, x in pairs}
