"""Every video's features in one memory-mapped table, with a row for each second."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache as once
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlplatform.algorithms.diffusion.data.procedures import AnnotatedVideo, Procedures, Step
from rlplatform.algorithms.diffusion.planner import PictureEncoder
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError, brief
from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import reading
from rlplatform.data.formats.video import Decoder, Video, index_video
from rlplatform.data.pickles import as_array, read_numpy
from rlplatform.storage import cache, eviction
from rlplatform.supervised.pretrained import Backbone

log = logging.getLogger(__name__)
MOST_WIDTH = 65_536


@dataclass(frozen=True)
class FeatureTable:
    folder: Path  # the cache entry, whose name is a hash of its content
    lengths: np.ndarray  # the number of rows of each video
    width: int

    def open(self) -> np.ndarray:
        return cache.load(self.folder)["values"].reshape(-1, self.width)


def table_entry(key: Any, videos: Callable[[], Iterable[np.ndarray]]) -> cache.Entry:
    """`videos` yields each video's rows. It is called only if the cache lacks `key`."""

    def fill(append: cache.Append) -> None:
        for rows in videos():
            append("values", rows.ravel())
            append("shapes", np.array([rows.shape]))

    layout = {"values": ((0,), "float32"), "shapes": ((0, 2), "int64")}
    return cache.Entry({"seconds of": cache.digest(key)}, layout, fill, "features of videos")


def build_table(key: Any, videos: Callable[[], Iterable[np.ndarray]]) -> FeatureTable:
    (entry := table_entry(key, videos)).build()
    shapes = np.array(cache.load(entry.folder)["shapes"])
    return FeatureTable(entry.folder, shapes[:, 0], int(shapes[0, 1]))


def table_of_files(files: Sequence[Path]) -> FeatureTable:
    def videos() -> Iterable[np.ndarray]:
        width = None
        for file in progress_bar(files, "Reading features", "video"):
            rows = read_features(file)
            if rows.ndim != 2:
                raise Unreadable(file, f"has the shape {list(rows.shape)}, not [seconds, features]")
            if rows.shape[1] != (width := width or rows.shape[1]):
                cause = f"has {rows.shape[1]} features a second, and {files[0].name} has {width}"
                raise Unreadable(file, cause)
            yield rows

    table = build_table(digests(files), videos)
    eviction.make_room(0)  # Its size was not known beforehand.
    return table


def digests(files: Sequence[Path]) -> list[str]:
    found = []
    for file in progress_bar(files, "Checking files", "file"):
        if not file.is_file():
            raise Unreadable(file, "is not a file")
        found.append(cache.file_digest(file))
    return found


def read_features(file: Path) -> np.ndarray:
    """Read a plain array, or the `frames_features` of a pickled dict."""
    with reading(file, "features"):
        if isinstance(content := read_numpy(file), dict):
            if "frames_features" not in content:
                raise Unreadable(file, f"has no frames_features, only {brief(list(content))}")
            content = content["frames_features"]
        return _checked(as_array(content), file)


def read_embeddings(file: Path, count: int) -> np.ndarray:
    """Read step embeddings [A, D]. A dict is taken in the order of its keys, as in the papers."""
    with reading(file, "embeddings"):
        if isinstance(content := read_numpy(file), dict):
            content = content.get("steps_to_embeddings", content)
            content = np.stack([as_array(content[key]).ravel() for key in sorted(content)])
        table = _checked(as_array(content), file)
    if table.ndim != 2 or len(table) != count:
        raise Unreadable(file, f"has the shape {list(table.shape)}, and there are {count} steps")
    return table


def _checked(values: np.ndarray, file: Path) -> np.ndarray:
    if not values.size:
        raise Unreadable(file, "is empty")
    if values.ndim == 2 and values.shape[1] > MOST_WIDTH:
        raise Unreadable(file, f"has rows of over {MOST_WIDTH} values, the limit")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise Unreadable(file, "holds NaN or infinity")
    return values


def with_files(procedures: Procedures) -> Procedures:
    """Drop the videos that have no features, as the papers do."""
    videos = [video for video in procedures.videos if video.file]
    if lacking := [video.name for video in procedures.videos if not video.file]:
        if not videos:
            raise InputError(
                f"There are no features in {procedures.features}, such as {lacking[0]}.npy. Put "
                "them there or set dataset.features. The preset diffusion-oracle needs none."
            )
        log.warning(
            "%d of %d videos have no features in %s, and are left out, such as %s.",
            *(len(lacking), len(procedures.videos), procedures.features, brief(lacking[0])),
        )
    return replace(procedures, videos=videos)


def fit_to_lengths(procedures: Procedures, lengths: np.ndarray) -> Procedures:
    """Check steps against each video's length. Public videos that overrun go, as in the papers."""
    videos, dropped = [], []
    for video, length in zip(procedures.videos, lengths.tolist(), strict=True):
        late = any(step.start >= length for step in video.steps)
        long = bool(video.steps) and math.ceil(video.steps[-1].end) > length
        if procedures.kind == "own":
            video = _within(video, length, procedures.actions)
        elif not video.windows and {"crosstask": late, "coin": long}.get(procedures.kind):
            dropped.append(video.name)
            video = replace(video, steps=[])
        videos.append(video)
    pairs = zip(videos, lengths, strict=True)
    covered = [max(step.end for step in v.steps) / length for v, length in pairs if v.steps]
    if procedures.kind == "own" and np.median(covered) < 0.15:
        log.warning(
            "In most videos, the steps end within the first %.1f%%. Check that times are seconds, "
            "and that features have one row a second.",
            100 * np.median(covered),
        )
    if dropped:
        message = "%d video(s) have steps past the end of their features, and are left out: %s."
        log.warning(message, len(dropped), brief(dropped))
    return replace(procedures, videos=videos)


def _within(video: AnnotatedVideo, length: int, actions: list[str]) -> AnnotatedVideo:
    def outside(steps: list[Step]) -> list[Step]:
        return [s for s in steps if s.start > length or not s.start <= s.end <= 1.05 * length + 2]

    if not (steps := outside(video.steps)):
        return video
    if video.in_minutes and not outside(video.in_minutes):
        log.info("In %s, times such as 1:23:00 are read as minutes and seconds.", brief(video.name))
        return replace(video, steps=video.in_minutes)
    raise InputError(
        f"The step {brief(actions[steps[0].action])} runs from {steps[0].start:g} s to "
        f"{steps[0].end:g} s, and {video.file} is {length} s long. Correct the times, which are "
        "seconds and not frames. Features need one row a second."
    )


def middle_frames(video: Video) -> np.ndarray:
    """For each second that the video reaches into, the frame that is showing halfway through."""
    seconds = np.arange(math.floor(video.seconds[-1]) + 1) + 0.5
    return video.seconds.searchsorted(seconds, side="right") - 1


def table_of_videos(
    files: Sequence[Path], backbone: Backbone, size: int, device: torch.device, dry_run: bool
) -> FeatureTable:
    """Embed one frame a second. Each video is also cached alone, so a new one is cheap to add.

    In a dry run, nothing is decoded, and the returned table cannot be opened.
    """
    encoder = once(lambda: PictureEncoder(backbone.build(), size).to(device))
    keys = [[digest, backbone.fingerprint, size] for digest in digests(files)]

    def embed(file: Path) -> Iterable[np.ndarray]:
        video, rows = index_video(file), []
        frames = middle_frames(video).tolist()
        with closing(Decoder()) as decoder:
            for start in range(0, len(frames), 16):
                pictures = [decoder.upright(video, frame) for frame in frames[start : start + 16]]
                rows.append(encoder()(pictures).cpu().numpy())
                bar.update(len(pictures))
        yield np.concatenate(rows)

    def videos() -> Iterable[np.ndarray]:
        for file, key in zip(files, keys, strict=True):
            yield build_table(key, lambda: embed(file)).open()  # noqa: B023

    if dry_run:
        lengths = np.array([len(middle_frames(index_video(file))) for file in files])
        width = encoder()([np.zeros((size, size, 3), np.uint8)]).shape[1]
        return FeatureTable(table_entry(keys, videos).folder, lengths, width)
    with progress_bar(None, "Embedding", "frame") as bar:
        table = build_table(keys, videos)
    eviction.make_room(0)  # Its size was not known beforehand.
    return table
