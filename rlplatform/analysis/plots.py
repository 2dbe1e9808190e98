"""The figures of a comparison, and of a run's report."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rlplatform.analysis import statistics
from rlplatform.analysis.comparison import Comparison, as_label
from rlplatform.analysis.ranking import MIN_RUNS
from rlplatform.analysis.reading import ComparedRun
from rlplatform.core.errors import printable
from rlplatform.runs.curves import literal
from rlplatform.runs.metrics import Row

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MAX_PANELS = 60
POINTS = 100


def curves(comparison: Comparison, methods: Sequence[str], against: str) -> Figure | None:
    """A panel for each task, with the first few methods. `against` is `step` or `seconds`."""
    metric, runs, tasks = comparison.metric, comparison.by_method, comparison.tasks[:MAX_PANELS]
    if not comparison.has_curves:
        metric = "eval/" + metric.partition("/")[2]  # For test/loss, draw eval/loss.
    methods = methods[: len(COLOURS)]
    figure, panels = _panels(len(tasks), legend_lines=len(methods))
    lines = {}
    for task, axes in zip(tasks, panels, strict=True):
        for method, colour in zip(methods, COLOURS, strict=False):
            if found := band(runs[method].get(task, []), metric, against):
                x, middle, low, high = found
                marker = "o" if len(x) == 1 else ""
                (lines[method],) = axes.plot(x, middle, color=colour, marker=marker)
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set(title=_text(task, 40), xlabel=against, ylabel=_text(metric, 40))
        axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    if not lines:
        return None
    caveats = {word for run in comparison.runs for word in run.summary["caveats"]}
    labels = [_text(method, 70) for method in lines]
    title = ", ".join(sorted(caveats)) or None
    figure.legend(lines.values(), labels, loc="outside lower center", frameon=False, title=title)
    return figure


def band(runs: Sequence[ComparedRun], metric: str, against: str) -> tuple[np.ndarray, ...] | None:
    """The x values, the IQM, and its interval. With few runs, the interval is their range."""
    tables: list[np.ndarray] = [
        np.array(points).T
        for run in runs
        if (points := [(r[against], r[metric]) for r in run.rows if r.get(metric) is not None])
    ]
    if not tables:
        return None
    first, last = max(each[0, 0] for each in tables), min(each[0, -1] for each in tables)
    x = np.unique(np.concatenate([each[0] for each in tables]).clip(min(first, last), last))
    x = x if len(x) <= POINTS else np.linspace(x[0], x[-1], POINTS)
    y = np.stack([np.interp(x, *each) for each in tables], 1)
    if len(tables) < MIN_RUNS:
        return x, statistics.iqm(y), y.min(1), y.max(1)
    draws = np.random.default_rng(0).integers(len(tables), size=(500, len(tables)))
    return x, statistics.iqm(y), *np.percentile(statistics.iqm(y[:, draws]), [2.5, 97.5], axis=1)


def parameters(comparison: Comparison) -> Figure | None:
    """A panel for each setting that differs, with a dot for each run and a colour for each task."""
    if not (keys := comparison.varied[:MAX_PANELS]):
        return None
    tasks = comparison.tasks[: len(COLOURS)]
    figure, panels = _panels(len(keys), legend_lines=len(tasks) if len(tasks) > 1 else 0)
    dots = {}
    for key, axes in zip(keys, panels, strict=True):
        runs = [r for r in comparison.runs if key in r.settings and r.task in tasks]
        values = [run.settings[key] for run in runs]
        if not all(type(value) in (int, float) for value in values):
            names = sorted(set(words := [as_label(value, values) for value in values]))
            axes.set_xticks(range(len(names)), [_text(name, 16) for name in names])
            axes.set_xlim(-0.5, len(names) - 0.5)
            values = list(map(names.index, words))
        elif values and 0 < 20 * min(values) <= max(values):
            axes.set_xscale("log")
        for task, colour in zip(tasks, COLOURS, strict=False):
            own = [(x, run.score) for x, run in zip(values, runs, strict=True) if run.task == task]
            if own:
                dots[task] = axes.scatter(*zip(*own, strict=True), s=18, color=colour, alpha=0.7)
        axes.set(xlabel=_text(key, 40), ylabel="score")
    if len(tasks) > 1:
        labels = [_text(task, 70) for task in dots]
        figure.legend(dots.values(), labels, loc="outside lower center", frameon=False)
    return figure


def metrics(rows: Sequence[Row], titles: Mapping[str, Sequence[str]]) -> Figure:
    """For each title, a panel with those metrics of one run. Long curves are smoothed."""
    figure, panels = _panels(min(len(titles), MAX_PANELS), legend_lines=0)
    for (title, names), axes in zip(titles.items(), panels, strict=False):
        for name, colour in zip(names, COLOURS, strict=False):
            points = np.array(
                [(r["step"], r[name]) for r in rows if r.get(name) is not None], float
            )
            x, y = np.transpose(
                [run.mean(0) for run in np.array_split(points, min(len(points), 300))]
            )
            label = _text(name.removeprefix("diagnostics/"), 30)
            axes.plot(x, y, color=colour, marker="." if len(x) < 30 else "", label=label)
        axes.set(xlabel="step")
        axes.set_title(_text(title, 45), fontsize=10)
        axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        if len(names) > 1:
            axes.legend(frameon=False, fontsize=8)
    return figure


def as_file(figure: Figure, kind: str) -> bytes:
    """As `svg` or `pdf`. Publishers refuse the Type 3 fonts that a PDF would otherwise have."""
    settings: Any = {"pdf.fonttype": 42, "svg.hashsalt": "rlplatform"}
    with matplotlib.rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure.savefig(file := io.BytesIO(), format=kind, bbox_inches="tight")
    return file.getvalue()


def _panels(count: int, legend_lines: int) -> tuple[Figure, list[Any]]:
    columns = min(count, 3)
    rows, width = math.ceil(count / columns), 5.2 if count == 1 else 3.6
    height = 0.72 * width * rows + 0.24 * legend_lines
    figure = Figure((width * columns, height), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _text(text: str, width: int) -> str:
    return literal(textwrap.fill(printable(text), width, max_lines=3, placeholder=" ..."))
