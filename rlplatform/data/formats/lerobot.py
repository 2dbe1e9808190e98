"""Reading LeRobot v2.0, v2.1 and v3.0. Where data and metadata disagree, the data is trusted."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    is_camera,
)
from rlplatform.data.formats import tables
from rlplatform.data.formats.files import (
    DEPTH,
    MAX_EPISODES,
    decode_picture,
    inside,
    read_bytes,
    reading,
)
from rlplatform.data.formats.lerobot_metadata import Metadata
from rlplatform.data.formats.video import (
    Decoder,
    Span,
    Video,
    check_span,
    index_video,
    pair_rows,
    place_spans,
)
from rlplatform.data.stats import BOOKKEEPING

_CODECS = {"mp4v": "mpeg4", "avc1": "h264", "libx264": "h264", "libsvtav1": "av1", "h265": "hevc"}


@dataclass(frozen=True)
class _Place:
    """Where an episode's rows are."""

    file: Path
    schema: pa.Schema
    start: int
    stop: int
    order: np.ndarray | None  # its rows within that range, or None for all of them in order
    renamed: bool  # Its file is named after another episode than its rows are.
    task: int  # the `task_index` of its first frame, or -1

    def __len__(self) -> int:
        return self.stop - self.start if self.order is None else len(self.order)


def open_lerobot(root: Path, stack: ExitStack) -> Dataset:
    meta = Metadata(root)
    tasks = meta.tasks()
    dataset = Dataset(root, f"lerobot-{meta.version}", meta.file, fps=meta.fps)
    places = _locate(meta, dataset.problems)
    schemas = list({place.file: place.schema for place in places.values()}.values())
    stored = {field.name: field.type for schema in schemas for field in schema}
    for name, feature in meta.features.items():
        numbers = re.fullmatch(r"bool|(float|u?int)\d*", feature.dtype)
        is_array = numbers and is_camera(name, feature.shape, feature.dtype)
        if feature.dtype in ("video", "image") or is_array:
            dataset.cameras.append(name)
        if name in dataset.cameras or numbers:
            dataset.declared[name] = feature.shape, feature.dtype
        if numbers and feature.names:
            dataset.joints[name] = list(feature.names)
    dataset.cameras += [
        name for name in stored if name not in meta.features and tables.holds_bytes(stored[name])
    ]
    dataset.declared_std = meta.camera_deviations(set(dataset.cameras))
    recording = meta.recording()
    if recording.get("fps_assumed"):  # It was converted from a format that gives no rate.
        dataset.fps = None
    with suppress(KeyError, TypeError, ValueError):
        low, high = (list(map(float, recording[key])) for key in ("action_low", "action_high"))
        dataset.action_bounds = low, high
        ends = dict(recording["categories"]).items()
        dataset.categories = {name: (int(first), int(last)) for name, (first, last) in ends}

    by_policy = recording.get("command") in ("run", "deploy")
    reader = _Reader(meta, places, dataset, stack)
    for index, place in sorted(places.items()):
        read, clip = partial(reader.columns, place), partial(reader.clip, index, place)
        task = meta.listed_task(index) if place.task not in tasks else tasks[place.task]
        episode = RecordedEpisode(
            index, len(place), (place.file,), read, clip, task=task, by_policy=by_policy
        )
        dataset.episodes.append(episode)
    done = (episode.task for episode in dataset.episodes if episode.task is not None)
    dataset.tasks = list(dict.fromkeys([*tasks.values(), *done]))
    if places:
        dataset.problems += _check_metadata(meta, places, list(stored))
    dataset.problems += meta.problems
    return dataset


def _locate(meta: Metadata, problems: list[Problem]) -> dict[int, _Place]:
    expected = defaultdict(list)
    for episode in meta.episodes:
        with suppress(Unreadable):
            expected[meta.data_file(episode)].append(episode)
    places: dict[int, _Place] = {}
    for file, named in meta.data_files():
        try:
            for index, place in _episodes_in(file, named, problems):
                if index in places:
                    cause = f"repeats an episode of {places[index].file.relative_to(meta.root)}"
                    problems.append(Problem(file, cause, (index,), blocking=True))
                places.setdefault(index, place)
        except Unreadable as error:
            lost = tuple(expected[file]) if named is None else (named,)
            problems.append(Problem(file, error.cause, lost, blocking=True))
    explained = {index for problem in problems for index in problem.episodes} | places.keys()
    for file, episodes in expected.items():
        if absent := tuple(index for index in episodes if index not in explained):
            cause = "lacks rows that the metadata lists" if file.exists() else "is absent"
            problems.append(Problem(file, f"{cause}, as in a subset or a partial download", absent))
    return places


def _episodes_in(
    file: Path, named: int | None, problems: list[Problem]
) -> Iterator[tuple[int, _Place]]:
    """Boundaries come from `episode_index`, and the order of frames from `frame_index`."""
    with reading(file, "parquet"), tables.open_parquet(file) as parquet:
        schema, count = parquet.schema_arrow.remove_metadata(), parquet.metadata.num_rows
        keys = "episode_index", "frame_index", "task_index"
        table = parquet.read([key for key in keys if key in schema.names], use_threads=False)
    if not count:
        raise Unreadable(file, "has no rows")
    index, frame, tasks = (_integers(table, key) for key in keys)
    renamed = False
    if named is not None and (index is None or (index == index[0]).all()):
        if renamed := index is not None and bool(index[0] != named):
            cause = "has another episode_index than its name, which is taken as the right one"
            problems.append(Problem(file, cause, (named,)))
        index = np.full(count, named)
    if index is None:
        raise Unreadable(file, "needs a whole number, 0 or more, in each row's episode_index")
    order = np.argsort(index, kind="stable") if frame is None else np.lexsort((frame, index))
    for rows in np.split(order, np.flatnonzero(np.diff(index[order])) + 1):
        episode, start, stop = int(index[rows[0]]), int(rows.min()), int(rows.max()) + 1
        steps = np.ones(0) if frame is None else np.diff(frame[rows])
        if (steps == 0).any():
            cause = "repeats a frame_index within the episode, as after a faulty merge"
            problems.append(Problem(file, cause, (episode,), blocking=True))
        elif (steps > 1).any():
            cause = "skips values of frame_index, so some rows are not one step apart"
            problems.append(Problem(file, cause, (episode,)))
        within = None if (np.diff(rows) == 1).all() else rows - start
        task = -1 if tasks is None else int(tasks[rows[0]])
        yield episode, _Place(file, schema, start, stop, within, renamed, task)


def _integers(table: pa.Table, key: str) -> np.ndarray | None:
    values = tables.as_array(table[key]) if key in table.column_names else None
    if values is None or values.size != len(values):
        return None
    whole = (values >= 0) & (values < 2**53) & (values == np.floor(values))
    return values.ravel().astype(np.int64) if whole.all() else None


def _renumbered(meta: Metadata, places: dict[int, _Place]) -> dict[int, _Place]:
    """The episodes that seem to have moved to another's number, as when one is deleted by hand."""
    lengths = {index: row.get("length") for index, row in meta.episodes.items()}
    odd = [index for index, place in places.items() if lengths.get(index, len(place)) != len(place)]
    shifts = (shift for shift in range(-8, 9) if shift)
    moved = max(([i for i in odd if lengths.get(i + n) == len(places[i])] for n in shifts), key=len)
    first = min(odd) if len(moved) >= 2 and 2 * len(moved) > len(odd) else math.inf
    return {index: place for index, place in places.items() if index >= first or place.renamed}


def _check_metadata(meta: Metadata, places: dict[int, _Place], stored: list[str]) -> list[Problem]:
    found, causes = [], []
    listing = meta.root / ("meta/episodes" if meta.shared_files else "meta/episodes.jsonl")
    for index, place in places.items():
        if meta.episodes and index not in meta.episodes:
            found.append(Problem(listing, "does not list rows that are present", (index,)))
        elif (length := meta.episodes.get(index, {}).get("length", len(place))) != len(place):
            cause = f"gives the length {str(length)[:20]}, and the episode has {len(place)} rows"
            found.append(Problem(listing, cause, (index,)))
    present = {"total_episodes": len(places), "total_frames": sum(map(len, places.values()))}
    for key, count in present.items():
        if meta.info.get(key, count) != count:
            causes.append(f"gives {key} as {str(meta.info[key])[:20]}, and {count} are present")
    ends = [int(end) for end in re.findall(r"\d+:(\d{1,18})", str(meta.info.get("splits")))]
    if MAX_EPISODES > max(ends, default=0) > max([*places, *meta.episodes]) + 1:
        causes.append(f"has splits that run to episode {max(ends)}, past the last. They go unused")
    if undeclared := [name for name in stored if name not in meta.features]:
        causes.append(f"leaves the columns {', '.join(undeclared)} out of its features")
    found += [Problem(meta.file, cause) for cause in causes]
    if lacking := [name for name in BOOKKEEPING if name not in stored]:
        cause = f"lacks the standard columns {', '.join(lacking)}, which training does without"
        found.append(Problem(next(iter(places.values())).file, cause))
    return found


class _Reader:
    """Keeps its place in the latest files, so that reading episodes in order reads each once."""

    def __init__(
        self, meta: Metadata, places: dict[int, _Place], dataset: Dataset, stack: ExitStack
    ) -> None:
        cameras = dataset.cameras
        self._meta, self._cameras, self._own_channels = meta, cameras, dataset.own_channels
        self._renumbered = _renumbered(meta, places)
        self._has_stale_videos = lru_cache(None)(self._videos_kept_old_numbers)
        self._rows = lru_cache(len(cameras) + 2)(tables.Rows)
        self._video = lru_cache(len(cameras) + 1)(index_video)
        self._spans = lru_cache(len(cameras) + 1)(self._place_spans)
        self._sharing = lru_cache(None)(self._episodes_by_video)
        self._decoders = {camera: Decoder() for camera in cameras}
        stack.callback(self._rows.cache_clear)
        for decoder in self._decoders.values():
            stack.callback(decoder.close)

    def columns(self, place: _Place, only: Sequence[str] | None = None) -> Columns:
        names = tuple(
            field.name
            for field in place.schema
            if field.name not in self._cameras and tables.holds_numbers(field.type)
            if only is None or field.name in only
        )
        if not names:
            return {}
        with reading(place.file, "parquet"):
            table = pa.Table.from_batches(self._batches(place, names, 1024))
            arrays = {name: tables.as_array(table[name]) for name in names}
        return {name: array for name, array in arrays.items() if array is not None}

    def clip(self, episode: int, place: _Place, camera: str) -> Clip:
        feature = self._meta.features.get(camera)
        if feature and feature.dtype == "video":
            if feature.depth:
                raise Unreadable(self._meta.file, f"says that it {DEPTH}")
            return self._video_clip(episode, place, camera)
        if camera not in place.schema.names:
            raise Unreadable(place.file, "has no column for this camera")
        kind = place.schema.field(camera).type
        codec = "array" if tables.holds_numbers(kind) else "image"
        decode = partial(self._pictures, place, camera)
        return Clip((place.file, *self._picture_files(place, camera)), len(place), decode, codec)

    def _batches(
        self, place: _Place, names: tuple[str, ...], size: int
    ) -> Iterator[pa.RecordBatch]:
        batches = self._rows(place.file, names, size).take(place.start, place.stop)
        if place.order is None:
            return batches
        return iter(pa.Table.from_batches(batches).take(place.order).to_batches())

    def _pictures(self, place: _Place, camera: str) -> Iterator[np.ndarray]:
        with reading(place.file, "pictures"):
            for batch in self._batches(place, (camera,), 8):
                if not tables.holds_numbers(batch[camera].type):
                    values = batch[camera].to_pylist()
                    yield from (self._decode(value, place.file, camera) for value in values)
                    continue
                feature = self._meta.features[camera]
                if (arrays := tables.as_array(batch[camera])) is None:
                    raise Unreadable(place.file, "holds arrays that are not pictures of one shape")
                if arrays.ndim == 2 and arrays.shape[1] == math.prod(feature.shape):
                    arrays = arrays.reshape(-1, *feature.shape)
                if feature.dtype in ("uint8", "image") and arrays.dtype.kind in "iu":
                    if (arrays >> 8).any():
                        raise Unreadable(place.file, "holds arrays that are not 8-bit pictures")
                    arrays = arrays.astype(np.uint8)
                yield from arrays

    def _decode(self, value: object, file: Path, camera: str) -> np.ndarray:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            file = inside(self._meta.root, value, file)
            with reading(file, "a picture"):
                value = read_bytes(file, 256 * 2**20)
        if not isinstance(value, bytes):
            raise Unreadable(file, "has a row with no picture")
        return decode_picture(value, file, keep_channels=camera in self._own_channels)

    def _picture_files(self, place: _Place, camera: str) -> list[Path]:
        """The pictures that are files of their own, and so a part of the fingerprint."""
        kind = place.schema.field(camera).type
        names = {path.name for path in self._meta.root.iterdir() if not path.name.startswith(".")}
        if tables.holds_numbers(kind) or names <= {"data", "meta", "README.md"}:
            return []
        with reading(place.file, "pictures"):
            values = (x for b in self._batches(place, (camera,), 8) for x in b[camera].to_pylist())
            values = (x.get("bytes") or x.get("path") if isinstance(x, dict) else x for x in values)
            return [inside(self._meta.root, x, place.file) for x in values if isinstance(x, str)]

    def _video_clip(self, episode: int, place: _Place, camera: str) -> Clip:
        meta = self._meta
        if episode in self._renumbered and self._has_stale_videos(camera):
            cause = "seems to show another episode: the rows were renumbered, and the videos not"
            raise Unreadable(meta.video_file(episode, camera), cause)
        video, span = self._find(episode, camera)
        positions, warning = pair_rows(video, span, len(place), self._times(place), meta.fps)
        warnings = [warning] if warning else []
        claimed = str(meta.features[camera].codec or video.codec)
        if _CODECS.get(claimed, claimed) != video.codec:
            warnings.append(f"is {video.codec}, and the metadata says {claimed[:20]}")

        def decode() -> Iterator[np.ndarray]:
            return (self._decoders[camera].picture(video, int(each)) for each in positions)

        where = f"{positions[0]}-{positions[-1]}"
        return Clip((video.path,), len(place), decode, video.codec, where, tuple(warnings))

    def _find(self, episode: int, camera: str) -> tuple[Video, Span]:
        video = self._video(self._meta.video_file(episode, camera))
        if not self._meta.shared_files:
            return video, (0, len(video))
        self._meta.span(episode, camera)  # This raises if the metadata gives no span.
        return video, check_span(video, self._spans(video.path, camera), episode)

    def _videos_kept_old_numbers(self, camera: str) -> bool:
        for episode, place in self._renumbered.items():
            with suppress(Unreadable):
                first, stop = self._find(episode, camera)[1]
                if stop - first != len(place):
                    return True
        return False

    def _times(self, place: _Place) -> np.ndarray | None:
        columns = self.columns(place, ("timestamp", "frame_index"))
        for name, unit in (("timestamp", 1), ("frame_index", self._meta.fps)):
            if name in columns and columns[name].size == len(place):
                return columns[name].ravel().astype(np.float64) / unit
        return None

    def _place_spans(self, file: Path, camera: str) -> dict[int, Span]:
        return place_spans(self._video(file), self._sharing(camera)[file], self._meta.fps)

    def _episodes_by_video(self, camera: str) -> dict[Path, dict[int, tuple[float, float]]]:
        claims: dict[Path, dict[int, tuple[float, float]]] = defaultdict(dict)
        for episode in self._meta.episodes:
            with suppress(Unreadable):
                span = self._meta.span(episode, camera)
                claims[self._meta.video_file(episode, camera)][episode] = span
        return claims
