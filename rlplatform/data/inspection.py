"""`rlplatform data inspect`: what a dataset holds, and what is wrong with it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
from einops import rearrange
from PIL import Image, ImageDraw, ImageOps

from rlplatform.core.console import number, progress_bar, table
from rlplatform.core.errors import InputError, printable, suggest
from rlplatform.core.spaces import image_axes
from rlplatform.data.config import DatasetConfig, SourceConfig
from rlplatform.data.dataset import (
    Problem,
    RecordedEpisode,
    Unreadable,
    as_ranges,
    describe,
    name_episodes,
)
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.kinds import read_as
from rlplatform.data.picture_range import usual_range
from rlplatform.data.stats import ACTIONS, REWARDS, SUCCESSES, Column, DatasetStats, named

MAX_LINES = 40  # of warnings on the screen
MAX_LISTED = 8  # tasks, masks or lists of joints
ROWS, FRAMES, SIDE, CAPTION = 12, 8, 160, 14  # a contact sheet's layout; the last two in pixels


@dataclass(frozen=True)
class Report:
    """Its fields are the keys of `--json`."""

    path: str
    format: str
    fps: float | None
    episodes: int
    frames: int
    lengths: dict[int, int]  # by episode
    tasks: list[str]
    episodes_by_task: dict[str, list[int]]
    joints: dict[str, list[str]]  # the names of a column's values
    masks: dict[str, list[int]]
    cameras: list[str]
    columns: dict[str, dict[str, Any]]  # the cameras too
    labels: dict[str, dict[str, int]]
    returns: dict[str, Any] | None
    bad_episodes: list[int]
    warnings: list[str]


def inspect(config: DatasetConfig, decode: bool = True, sheet: Path | None = None) -> Report:
    """Without `decode`, videos are checked from their packets, and have no figures."""
    with open_dataset(config) as dataset:
        read_as(dataset, config, None)
        stats = DatasetStats(dataset, config)
        returns = _returns(stats, config.reward)
        if sheet:
            _save_contact_sheet(stats, config, sheet)
        for camera in stats.cameras:
            _check_camera(stats, camera, decode)
    found = stats.columns | stats.cameras
    labels = {name: c.labels for name, c in found.items() if c.labels and name not in ACTIONS}
    # A camera with no pictures at all is no reason to give up on every episode.
    faults = [problem for problem in stats.about(found) if problem.blocking]
    return Report(
        str(dataset.root),
        dataset.format,
        dataset.fps,
        len(stats.episodes),
        sum(episode.frames for episode in stats.episodes),
        {episode.index: episode.frames for episode in stats.episodes},
        dataset.tasks,
        _episodes_by_task(stats),
        {name: joints for name, joints in dataset.joints.items() if name in stats.columns},
        dataset.masks,
        list(stats.cameras),
        {name: _summary(column) for name, column in found.items()},
        {name: {f"{k:g}": n for k, n in sorted(each.items())} for name, each in labels.items()},
        returns,
        sorted({index for fault in faults for index in fault.episodes}),
        [*describe(stats.problems, dataset.root), *_limits_on_use(stats)],
    )


def as_text(report: Report) -> str:
    lengths = report.lengths.values()
    rate = f" at {report.fps:g} fps" if report.fps else ""
    lines = [
        f"{report.path}  ({report.format})",
        f"Episodes: {report.episodes} ({as_ranges(report.lengths, most=8)}), of {min(lengths)} to "
        f"{max(lengths)} frames",
        f"Frames:   {report.frames}{rate}",
        f"Cameras:  {', '.join(report.cameras) or 'none'}",
    ]
    lines += _under("Task:" if len(report.episodes_by_task) < 2 else "Tasks:", _task_lines(report))
    lines += _under("Joints:", _joint_lines(report))
    lines += _under("Masks:", [f"{k} ({name_episodes(v)})" for k, v in report.masks.items() if v])
    if report.returns:
        low, mean, high = (number(report.returns[key]) for key in ("min", "mean", "max"))
        column = report.returns["column"]
        lines.append(f"Returns:  {mean} on average, from {low} to {high} ({column})")
    rows = [["COLUMN", "SHAPE", "TYPE", "MIN", "MEAN", "MAX"]]
    for name, each in report.columns.items():
        figures = (number(each[key]) for key in ("min", "mean", "max"))
        kind = each.get("codec", "uint8") if each["dtype"] == "uint8" else each["dtype"]
        rows.append([printable(name), str(each["shape"]), kind, *figures])
    lines += ["", *table(rows).splitlines(), ""]
    for name, counts in report.labels.items():
        total = sum(counts.values())
        shares = (f"{value} in {n} ({n / total:.1%})" for value, n in counts.items())
        lines.append(f"{name} is {', '.join(shares)}")
    if report.labels:
        lines.append("")
    lines += [f"warning: {warning}" for warning in report.warnings[:MAX_LINES]]
    if len(report.warnings) > MAX_LINES:
        lines.append(f"--json lists {len(report.warnings) - MAX_LINES} more.")
    if (bad := report.bad_episodes) and set(report.lengths) - set(bad):
        lines.append("A fault in one column or camera matters only to a run that uses it.")
        lines.append(f"To leave out the faulty ones: dataset.exclude={as_ranges(bad)}")
    if not report.warnings:
        lines.append("No problems found.")
    return "\n".join(map(printable, lines))


def _under(heading: str, lines: list[str]) -> list[str]:
    if len(lines) > MAX_LISTED + 1:
        lines = [*lines[:MAX_LISTED], f"--json lists {len(lines) - MAX_LISTED} more."]
    return [f"{'' if number else heading:10}{line}" for number, line in enumerate(lines)]


def _task_lines(report: Report) -> list[str]:
    if len(done := report.episodes_by_task) < 2:
        return [task[:200] for task in done or report.tasks]
    return [f"{task[:200]} ({name_episodes(indices)})" for task, indices in done.items()]


def _joint_lines(report: Report) -> list[str]:
    """Columns with the same joints, as a state and an action often are, share a line."""
    columns = defaultdict(list)
    for name, joints in report.joints.items():
        columns[shorten(", ".join(joints), 600, placeholder=" ...")].append(name)
    return [f"{' and '.join(names)}: {joints}" for joints, names in columns.items()]


def _episodes_by_task(stats: DatasetStats) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for episode in stats.episodes:
        if episode.task is not None:
            found.setdefault(episode.task, []).append(episode.index)
    return found


def _check_camera(stats: DatasetStats, camera: str, decode: bool) -> None:
    column, spreads = stats.cameras[camera], []
    total = sum(episode.frames for episode in stats.episodes)
    with progress_bar(None, f"Checking {camera}", "frame", total) as bar:
        for episode, clip in stats.clips(camera):
            pictures = stats.pictures(episode, clip, camera) if decode else ()
            for frame, picture in enumerate(pictures):
                column.low = np.minimum(column.low, picture.min())
                column.high = np.maximum(column.high, picture.max())
                column.total += float(picture.sum(dtype=np.float64))
                column.count += picture.size
                if frame == 0 and column.dtype == "uint8":
                    spreads.append(picture.std((0, 1)).mean() / 255)
            bar.update(episode.frames)
    stated = stats.dataset.declared_std.get(camera, math.nan)
    if spreads and stated < np.mean(spreads) / 4:
        cause = (
            f"gives a deviation of {stated:.2g}, and it is {np.mean(spreads):.2g} within first "
            "frames alone. Stored statistics are never used here"
        )
        stats.problems.append(Problem(stats.dataset.root / "meta/stats.json", cause, (), camera))


def _summary(column: Column) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(("min", "mean", "max"))
    if column.count and math.isfinite(mean := column.total / column.count):
        figures = {"min": float(column.low.min()), "mean": mean, "max": float(column.high.max())}
    codec = {"codec": column.codec} if column.codec else {}
    return {"shape": list(column.shape), "dtype": column.dtype, **figures, **codec}


def _returns(stats: DatasetStats, given: str | None) -> dict[str, Any] | None:
    if given and given not in stats.columns:
        raise InputError(
            f"dataset.reward: there is no column {given!r}.{suggest(given, stats.columns)} "
            "Leave it out to list them."
        )
    name = given or stats.first(REWARDS)
    sums = np.array(list(stats.columns[name].sums.values()) if name else [np.nan])
    if not np.isfinite(sums.sum()):
        return None
    figures = {"min": sums.min(), "mean": sums.mean(), "max": sums.max()}
    return {"column": name, **{key: float(value) for key, value in figures.items()}}


def _limits_on_use(stats: DatasetStats) -> Iterator[str]:
    if len(stats.episodes) == 1:
        yield "There is one episode, so none can be held out."
    if stats.dataset.discrete:
        yield "The actions are discrete, and TD-MPC needs continuous ones."
    observed = (name for name in stats.columns if name.startswith("observation"))
    yield from filter(None, map(stats.flattened, observed))
    for name, camera in stats.cameras.items():
        known = camera.dtype == "uint8" or name in stats.dataset.ranges | stats.dataset.given_ranges
        if camera.count and not (known or usual_range(float(camera.low), float(camera.high))):
            yield (
                f"{name} has no usual range, such as 0 to 1. Unless an environment declares its "
                f"black and white, give them as dataset.picture_range.{name}=[LOW,HIGH]."
            )
    for name in (*REWARDS, *SUCCESSES):
        if name in stats.columns and len(labels := stats.columns[name].labels or ()) == 1:
            yield f"{name} is always {next(iter(labels)):g}, a single class for a classifier."


def _save_contact_sheet(stats: DatasetStats, config: SourceConfig, path: Path) -> None:
    """Save a row of frames for each camera in a few episodes, with `dataset.crop` as a box."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--sheet is {path}. Give a file that ends in .png or .jpg.")
    if not stats.cameras:
        stats.refuse_faults(stats.dataset.cameras)
        raise InputError("--sheet needs a camera, and the dataset has none. Leave it out.")
    crops = {named(name, stats.cameras, "dataset.crop"): box for name, box in config.crop.items()}
    chosen = _evenly_spaced(len(stats.episodes), max(1, ROWS // len(stats.cameras)))
    rows = [(stats.episodes[index], camera) for index in chosen for camera in stats.cameras]

    sheet = Image.new("RGB", (FRAMES * SIDE, len(rows) * (SIDE + CAPTION)), "white")
    draw, top = ImageDraw.Draw(sheet), 0
    for episode, camera in rows:
        draw.text((2, top + 1), f"episode {episode.index}, {camera!a}", "black")
        top, height = top + CAPTION, 0
        for column, (frame, picture) in enumerate(_sample_frames(episode, camera)):
            if camera in crops:
                y, x, h, w = crops[camera]
                line = max(1, max(picture.size) // 80)
                ImageDraw.Draw(picture).rectangle((x, y, x + w - 1, y + h - 1), None, "red", line)
            small, left = ImageOps.contain(picture, (SIDE - 2, SIDE - 2)), column * SIDE
            sheet.paste(small, (left + 1, top))
            draw.text((left + 4, top + 2), str(frame), "white", stroke_width=1, stroke_fill="black")
            height = max(height, small.height)
        top += height
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.crop((0, 0, sheet.width, top + 2)).save(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def _sample_frames(episode: RecordedEpisode, camera: str) -> Iterator[tuple[int, Image.Image]]:
    with suppress(Unreadable):  # The report names it.
        clip = episode.clip(camera)
        wanted = _evenly_spaced(clip.count, FRAMES)
        for frame, array in enumerate(clip.decode()):
            if frame in wanted and (axes := image_axes(array.shape, "uint8")):
                channels = " ".join(axis for axis in "kc" if axis in axes)
                array = rearrange(array, f"{axes} -> h w ({channels})")
                rgb = array[..., :3] if array.shape[2] >= 3 else array[..., [0, 0, 0]]
                if rgb.dtype != np.uint8:  # Each is shown from its own least to its greatest.
                    x = np.nan_to_num(rgb.astype(np.float64), posinf=0, neginf=0)
                    rgb = (255 * (x - x.min()) / (np.ptp(x) or 1)).round().astype(np.uint8)
                yield frame, Image.fromarray(np.ascontiguousarray(rgb))


def _evenly_spaced(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round()).astype(int).tolist()
