"""What a comparison's scores say: each method's figure, and whether it truly beats another."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from rlplatform.analysis import statistics
from rlplatform.analysis.comparison import Comparison, shown
from rlplatform.core.console import number, table
from rlplatform.core.errors import printable

FEWEST_A_TASK, FEWEST_IN_ALL = 3, 5  # runs, below which a bootstrap interval is far too narrow
ALL_PAIRS = 4  # With more methods than this, the best is compared with each of the others.
SHOWN = 20  # methods, on a terminal


@dataclass(frozen=True)
class Figure:
    """An interquartile mean. It has no interval if there are too few runs for one."""

    runs: int
    iqm: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        ends = "" if self.low is None else f" [{number(self.low)}, {number(self.high)}]"
        return number(self.iqm) + ends


@dataclass(frozen=True)
class Standing:
    method: str
    settings: dict[str, Any]
    tasks: dict[str, Figure]
    overall: Figure | None  # None if it lacks a task
    too_few_seeds: bool
    failed: int  # runs, which its figures leave out

    @property
    def runs(self) -> int:
        return sum(figure.runs for figure in self.tasks.values())

    @property
    def counted(self) -> str:
        return f"{self.runs}" + f", and {self.failed} failed" * bool(self.failed)


@dataclass(frozen=True)
class Duel:
    method: str
    over: str
    probability: float
    low: float | None
    high: float | None
    verdict: str

    def __str__(self) -> str:
        ends = "" if self.low is None else f" [{self.low:.2f}, {self.high:.2f}]"
        return f"{self.probability:.2f}{ends}"


@dataclass(frozen=True)
class Standings:
    methods: list[Standing]  # the best first
    improvements: list[Duel]
    how: str


def rank(comparison: Comparison) -> Standings:
    sign, tasks, cells = 1 if comparison.mode == "max" else -1, comparison.tasks, comparison.cells
    scores = {
        method: {task: np.array([e.score for e in runs]) for task, runs in by_task.items()}
        for method, by_task in cells.items()
    }
    scales = {task: _scale(comparison, task) for task in tasks}
    methods = []
    for method, own in scores.items():
        scaled = [(own[task] - scales[task][0]) / scales[task][1] for task in tasks if task in own]
        overall = _figure(scaled) if len(own) == len(tasks) else None
        each = {t: overall if overall and len(tasks) == 1 else _figure([own[t]]) for t in own}
        first = next(iter(cells[method].values()))[0]
        settings = {key: first.settings[key] for key in comparison.varied if key in first.settings}
        failed = comparison.failed[method]
        methods.append(Standing(method, settings, each, overall, _too_few(scaled), failed))
    methods.sort(key=lambda m: (m.overall is None, -sign * m.overall.iqm if m.overall else 0))
    names = [each.method for each in methods]
    pairs = (
        combinations(names, 2) if len(names) <= ALL_PAIRS else ((names[0], n) for n in names[1:])
    )
    duels = [
        _duel(
            one, other, *([sign * scores[name][task] for task in common] for name in (one, other))
        )
        for one, other in pairs
        if (common := [task for task in scores[one] if task in scores[other]])
    ]
    for place, duel in enumerate(duels):
        if comparison.failed[duel.method] or comparison.failed[duel.over]:
            duels[place] = replace(duel, verdict=f"{duel.verdict}, leaving failed runs out")
    return Standings(methods, duels, _how(comparison))


def _scale(comparison: Comparison, task: str) -> tuple[float, float]:
    """Its zero and unit."""
    entries = [entry for entry in comparison.entries if entry.task == task]
    ends = _given_range(comparison, task) or [entry.score for entry in entries]
    return (min(ends), max(ends) - min(ends) or 1) if len(comparison.tasks) > 1 else (0, 1)


def _given_range(comparison: Comparison, task: str) -> list[float] | None:
    """A sweep's, which is in the units of that sweep's metric."""
    swept = (e for e in comparison.entries if e.task == task and e.swept and e.scale)
    return next((e.scale for e in swept if e.swept and e.swept["name"] == comparison.metric), None)


def _too_few(scores: statistics.Scores) -> bool:
    return min(map(len, scores)) < FEWEST_A_TASK or sum(map(len, scores)) < FEWEST_IN_ALL


def _figure(scores: statistics.Scores) -> Figure:
    ends = (None, None) if _too_few(scores) else statistics.interval(statistics.pooled_iqm, scores)
    return Figure(sum(map(len, scores)), float(statistics.pooled_iqm(scores)), *ends)


def _duel(one: str, other: str, ours: statistics.Scores, theirs: statistics.Scores) -> Duel:
    chance = float(statistics.improvement(ours, theirs))
    if _too_few(ours) or _too_few(theirs):
        return Duel(one, other, chance, None, None, "too few seeds to tell")
    low, high = statistics.interval(statistics.improvement, ours, theirs)
    verdict = "better" if low > 0.5 else "worse" if high < 0.5 else "no clear difference"
    return Duel(one, other, chance, low, high, verdict)


def _how(comparison: Comparison) -> str:
    metric, last = comparison.metric, comparison.last
    how = f"the mean of its last {last} values of {metric}" if last else f"its best {metric}"
    if not any(metric in row for entry in comparison.entries for row in entry.rows):
        how = f"its {metric}"
    text = (
        f"A run's score is {how}; {'higher' if comparison.mode == 'max' else 'lower'} is better. "
    )
    text += "Figures are interquartile means (IQM), with 95% bootstrap intervals."
    if len(comparison.tasks) > 1:
        given = all(_given_range(comparison, task) for task in comparison.tasks)
        ends = "its range" if given else "its range, or else its lowest and highest score here,"
        text += f" Over tasks, each is scaled so that {ends} runs from 0 to 1."
    return text


def notes_of(comparison: Comparison, standings: Standings) -> list[str]:
    notes = []
    if few := sum(each.too_few_seeds for each in standings.methods):
        notes.append(
            f"{few} of {len(standings.methods)} method(s) have too few seeds to tell. An interval "
            f"needs {FEWEST_A_TASK} runs on each task, and {FEWEST_IN_ALL} in all."
        )
    if any(not each.too_few_seeds and each.runs < 10 for each in standings.methods):
        notes.append("With under 10 runs of a method, its intervals are somewhat too narrow.")
    if any(len({f.runs for f in each.tasks.values()}) > 1 for each in standings.methods):
        notes.append(
            "A method's tasks have unequal numbers of runs, and weigh in its IQM by those."
        )
    return notes + comparison.notes


def as_text(comparison: Comparison, standings: Standings) -> str:
    tasks = comparison.tasks if 1 < len(comparison.tasks) <= 6 else []
    rows = [["METHOD", "RUNS", "IQM", *tasks]]
    for each in standings.methods[:SHOWN]:
        runs = each.counted
        by_task = (str(each.tasks.get(task, "")) for task in tasks)
        rows.append([each.method, runs, str(each.overall or "lacks a task"), *by_task])
    parts = [printable(standings.how), _table(rows)]
    parts += [f"... and {len(standings.methods) - SHOWN} more."] * (len(standings.methods) > SHOWN)
    if duels := [[d.method, d.over, str(d), d.verdict] for d in standings.improvements[:SHOWN]]:
        parts.append(_table([["METHOD", "OVER", "PROBABILITY OF IMPROVEMENT", ""], *duels]))
    return "\n\n".join([*parts, "\n".join(map(printable, notes_of(comparison, standings)))]).strip()


def _table(rows: list[list[str]]) -> str:
    return table([list(map(printable, row)) for row in rows])


def runs_csv(comparison: Comparison) -> bytes:
    keys = comparison.varied
    header = ["run", "method", "task", "seed", "metric", "score", "caveats", *keys]
    rows = [
        [
            e.name,
            e.method,
            e.task,
            e.seed,
            comparison.metric,
            e.score,
            ", ".join(e.summary["caveats"]),
        ]
        + [e.settings.get(key) for key in keys]
        for e in comparison.entries
    ]
    return _csv([header, *rows])


def summary_csv(standings: Standings) -> bytes:
    rows: list[list[Any]] = [["method", "task", "runs", "iqm", "low", "high"]]
    for each in standings.methods:
        overall = [("all tasks, normalised", each.overall)] * (len(each.tasks) > 1)
        for task, figure in (*overall, *each.tasks.items()):
            rows += [[each.method, task, *vars(figure).values()]] if figure else []
    return _csv(rows)


def _csv(rows: Sequence[Sequence[Any]]) -> bytes:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = printable(value if isinstance(value, str) else shown(value))
        # A spreadsheet would run it as a formula. The apostrophe is its own mark for text.
        return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text

    # Text is quoted, or a spreadsheet that splits at semicolons could start a cell inside it.
    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(cell, row) for row in rows
    )
    return file.getvalue().encode("utf-8-sig")
