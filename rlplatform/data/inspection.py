"""`rlplatform data inspect`: what a dataset holds, and what is wrong with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.console import number, progress_bar, table
from rlplatform.core.errors import InputError, printable, suggest
from rlplatform.data import stats as roles
from rlplatform.data.config import DatasetConfig
from rlplatform.data.dataset import Problem, as_ranges, describe
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.stats import Column, DatasetStats

MOST_LINES = 40  # of warnings on the screen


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
    cameras: list[str]
    columns: dict[str, dict[str, Any]]  # the cameras too
    labels: dict[str, dict[str, int]]
    returns: dict[str, Any] | None
    bad_episodes: list[int]
    warnings: list[str]


def inspect(config: DatasetConfig, decode: bool = True, sheet: Path | None = None) -> Report:
    """Without `decode`, videos are checked from their packets, and have no figures."""
    with open_dataset(config) as dataset:
        survey = DatasetStats(dataset, config)
        returns = _returns(survey, config.reward)
        if sheet:
            from rlplatform.data.contact_sheet import save_contact_sheet

            save_contact_sheet(survey, config, sheet)
        for camera in survey.cameras:
            _look_through(survey, camera, decode)
    found = survey.columns | survey.cameras
    labels = {name: c.labels for name, c in found.items() if c.labels and name not in roles.ACTIONS}
    # A camera with no pictures at all is no reason to give up on every episode.
    faults = [problem for problem in survey.about(found) if problem.blocking]
    return Report(
        str(dataset.root),
        dataset.format,
        dataset.fps,
        len(survey.episodes),
        sum(episode.frames for episode in survey.episodes),
        {episode.index: episode.frames for episode in survey.episodes},
        dataset.tasks,
        list(survey.cameras),
        {name: _figures(column) for name, column in found.items()},
        {name: {f"{k:g}": n for k, n in sorted(each.items())} for name, each in labels.items()},
        returns,
        sorted({index for fault in faults for index in fault.episodes}),
        [*describe(survey.problems, dataset.root), *_limits_on_use(survey)],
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
    if report.tasks:
        more = f" (and {len(report.tasks) - 1} more)" * (len(report.tasks) > 1)
        lines.append(f"Task:     {report.tasks[0][:200]}{more}")
    if report.returns:
        low, mean, high = (number(report.returns[key]) for key in ("min", "mean", "max"))
        lines.append(
            f"Returns:  {mean} on average, from {low} to {high} ({report.returns['column']})"
        )
    rows = [["COLUMN", "SHAPE", "TYPE", "MIN", "MEAN", "MAX"]]
    for name, each in report.columns.items():
        figures = (number(each[key]) for key in ("min", "mean", "max"))
        rows.append(
            [printable(name), str(each["shape"]), each.get("codec", each["dtype"]), *figures]
        )
    lines += ["", *table(rows).splitlines(), ""]
    for name, counts in report.labels.items():
        total = sum(counts.values())
        shares = (f"{value} in {n} ({n / total:.1%})" for value, n in counts.items())
        lines.append(f"{name} is {', '.join(shares)}")
    lines += [""] * bool(report.labels) + [f"warning: {w}" for w in report.warnings[:MOST_LINES]]
    if len(report.warnings) > MOST_LINES:
        lines.append(f"--json lists {len(report.warnings) - MOST_LINES} more.")
    if report.bad_episodes and set(report.lengths) - set(report.bad_episodes):
        lines.append(
            f"To leave out the faulty ones: dataset.exclude={as_ranges(report.bad_episodes)}"
        )
    return "\n".join(map(printable, lines + ["No problems found."] * (not report.warnings)))


def _look_through(survey: DatasetStats, camera: str, decode: bool) -> None:
    column, spreads = survey.cameras[camera], []
    total = sum(episode.frames for episode in survey.episodes)
    with progress_bar(None, f"Checking {camera}", "frame", total) as bar:
        for episode, clip in survey.clips(camera):
            for frame, picture in enumerate(
                survey.pictures(episode, clip, camera) if decode else ()
            ):
                column.low = np.minimum(column.low, picture.min())
                column.high = np.maximum(column.high, picture.max())
                column.total += int(picture.sum(dtype=np.uint64))
                column.count += picture.size
                if frame == 0:
                    spreads.append(picture.std((0, 1)).mean() / 255)
            bar.update(episode.frames)
    stated = survey.dataset.declared_std.get(camera, math.nan)
    if spreads and stated < np.mean(spreads) / 4:
        cause = (
            f"gives a deviation of {stated:.2g}, and it is {np.mean(spreads):.2g} within first "
            "frames alone. Stored statistics are never used here"
        )
        survey.problems.append(Problem(survey.dataset.root / "meta/stats.json", cause, (), camera))


def _figures(column: Column) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(("min", "mean", "max"))
    if column.count and math.isfinite(mean := column.total / column.count):
        figures = {"min": float(column.low.min()), "mean": mean, "max": float(column.high.max())}
    codec = {"codec": column.codec} if column.codec else {}
    return {"shape": list(column.shape), "dtype": column.dtype, **figures, **codec}


def _returns(survey: DatasetStats, given: str | None) -> dict[str, Any] | None:
    if given and given not in survey.columns:
        raise InputError(
            f"dataset.reward: there is no column {given!r}.{suggest(given, survey.columns)} "
            "Leave it out to list them."
        )
    name = given or survey.first(roles.REWARDS)
    sums = np.array(list(survey.columns[name].sums.values()) if name else [np.nan])
    if not np.isfinite(sums.sum()):
        return None
    figures = {"min": sums.min(), "mean": sums.mean(), "max": sums.max()}
    return {"column": name, **{key: float(value) for key, value in figures.items()}}


def _limits_on_use(survey: DatasetStats) -> Iterator[str]:
    if len(survey.dataset.episodes) == 1:
        yield "There is one episode, so none can be held out."
    if survey.dataset.discrete:
        yield "The actions are discrete, and TD-MPC needs continuous ones."
    for name in (*roles.REWARDS, *roles.SUCCESSES):
        if name in survey.columns and len(labels := survey.columns[name].labels or ()) == 1:
            yield f"{name} is {next(iter(labels)):g} in every frame, so it has a single class."
