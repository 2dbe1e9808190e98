"""Ranking the methods of a comparison, and writing the ranking as text and as CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from rlplatform.analysis import statistics
from rlplatform.analysis.comparison import Comparison, as_label
from rlplatform.core.console import number, table
from rlplatform.core.errors import printable

MIN_RUNS_PER_TASK, MIN_RUNS = 3, 5  # With fewer runs, a bootstrap interval is far too narrow.
ALL_PAIRS = 4  # With more methods than this, the best is compared with each of the others.
MAX_ROWS = 20  # how many methods the terminal shows


@dataclass(frozen=True)
class Estimate:
    """An interquartile mean. It has no interval if there are too few runs for one."""

    runs: int
    iqm: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        ends = "" if self.low is None else f" [{number(self.low)}, {number(self.high)}]"
        return number(self.iqm) + ends


@dataclass(frozen=True)
class MethodResult:
    method: str
    settings: dict[str, Any]
    tasks: dict[str, Estimate]
    overall: Estimate | None  # None if it lacks a task
    too_few_seeds: bool
    failed: int  # how many runs failed, and are left out of its estimates

    @property
    def runs(self) -> int:
        return sum(estimate.runs for estimate in self.tasks.values())

    @property
    def run_count_text(self) -> str:
        return f"{self.runs}, and {self.failed} failed" if self.failed else str(self.runs)


@dataclass(frozen=True)
class Improvement:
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
class Ranking:
    methods: list[MethodResult]  # the best first
    improvements: list[Improvement]
    scoring: str  # how the scores were computed, in words
    notes: list[str]


def rank(comparison: Comparison) -> Ranking:
    sign = 1 if comparison.mode == "max" else -1
    tasks, by_method = comparison.tasks, comparison.by_method
    scores = {
        method: {task: np.array([r.score for r in runs]) for task, runs in by_task.items()}
        for method, by_task in by_method.items()
    }
    scales = {task: _scale(comparison, task) for task in tasks}
    methods = []
    for method, own in scores.items():
        scaled = [(own[task] - scales[task][0]) / scales[task][1] for task in tasks if task in own]
        overall = _estimate(scaled) if len(own) == len(tasks) else None
        each = {t: overall if overall and len(tasks) == 1 else _estimate([own[t]]) for t in own}
        first = next(iter(by_method[method].values()))[0]
        settings = {key: first.settings[key] for key in comparison.varied if key in first.settings}
        failed = comparison.failed[method]
        methods.append(MethodResult(method, settings, each, overall, _too_few(scaled), failed))
    methods.sort(key=lambda m: (m.overall is None, -sign * m.overall.iqm if m.overall else 0))
    names = [each.method for each in methods]
    pairs, improvements = combinations(names, 2), []  # Those of the best method come first.
    for one, other in pairs if len(names) <= ALL_PAIRS else islice(pairs, len(names) - 1):
        if common := [task for task in scores[one] if task in scores[other]]:
            ours, theirs = ([sign * scores[name][task] for task in common] for name in (one, other))
            found = _improvement(one, other, ours, theirs)
            if comparison.failed[one] or comparison.failed[other]:
                found = replace(found, verdict=f"{found.verdict}, leaving failed runs out")
            improvements.append(found)
    notes = _notes_on_seeds(methods) + comparison.notes
    return Ranking(methods, improvements, _describe_scoring(comparison), notes)


def _scale(comparison: Comparison, task: str) -> tuple[float, float]:
    """The score that counts as 0 on a task, and the difference that counts as 1."""
    ends = _given_range(comparison, task) or [r.score for r in comparison.runs if r.task == task]
    return (min(ends), max(ends) - min(ends) or 1) if len(comparison.tasks) > 1 else (0, 1)


def _given_range(comparison: Comparison, task: str) -> list[float] | None:
    """The `range` that a sweep gave the task, if that sweep had the comparison's metric."""
    runs = (r for r in comparison.runs if (r.sweep_metric or {}).get("name") == comparison.metric)
    return next((run.task_range for run in runs if run.task == task and run.task_range), None)


def _too_few(scores: statistics.Scores) -> bool:
    return min(map(len, scores)) < MIN_RUNS_PER_TASK or sum(map(len, scores)) < MIN_RUNS


def _estimate(scores: statistics.Scores) -> Estimate:
    ends = (None, None) if _too_few(scores) else statistics.interval(statistics.pooled_iqm, scores)
    return Estimate(sum(map(len, scores)), float(statistics.pooled_iqm(scores)), *ends)


def _improvement(
    one: str, other: str, ours: statistics.Scores, theirs: statistics.Scores
) -> Improvement:
    chance = float(statistics.improvement(ours, theirs))
    if _too_few(ours) or _too_few(theirs):
        return Improvement(one, other, chance, None, None, "too few seeds to tell")
    low, high = statistics.interval(statistics.improvement, ours, theirs)
    verdict = "better" if low > 0.5 else "worse" if high < 0.5 else "no clear difference"
    return Improvement(one, other, chance, low, high, verdict)


def _describe_scoring(comparison: Comparison) -> str:
    metric, last = comparison.metric, comparison.last
    how = f"the mean of its last {last} values of" if last else "its best"
    how += f" {metric} after step 0"
    if not comparison.has_curves:
        how = f"its {metric}"
    better = "higher" if comparison.mode == "max" else "lower"
    text = f"A run's score is {how}; {better} is better. "
    text += "Figures are interquartile means (IQM), with 95% bootstrap intervals."
    if len(comparison.tasks) > 1:
        given = all(_given_range(comparison, task) for task in comparison.tasks)
        ends = "its range" if given else "its range, or else its lowest and highest score here,"
        text += f" Over tasks, each is scaled so that {ends} runs from 0 to 1."
    return text


def _notes_on_seeds(methods: list[MethodResult]) -> list[str]:
    notes = []
    if few := sum(each.too_few_seeds for each in methods):
        notes.append(
            f"{few} of {len(methods)} method(s) have too few seeds to tell. An interval "
            f"needs {MIN_RUNS_PER_TASK} runs on each task, and {MIN_RUNS} in all."
        )
    if any(not each.too_few_seeds and each.runs < 10 for each in methods):
        notes.append("With under 10 runs of a method, its intervals are somewhat too narrow.")
    if any(len({estimate.runs for estimate in each.tasks.values()}) > 1 for each in methods):
        notes.append("A method has more runs on some tasks, so those weigh more in its IQM.")
    return notes


def as_text(comparison: Comparison, ranking: Ranking) -> str:
    tasks = comparison.tasks if 1 < len(comparison.tasks) <= 6 else []
    rows = [["METHOD", "RUNS", "IQM", *tasks]]
    for each in ranking.methods[:MAX_ROWS]:
        estimates = [each.overall or "lacks a task", *(each.tasks.get(task, "") for task in tasks)]
        rows.append([each.method, each.run_count_text, *map(str, estimates)])
    parts = [printable(ranking.scoring), _table(rows)]
    if len(ranking.methods) > MAX_ROWS:
        parts.append(f"... and {len(ranking.methods) - MAX_ROWS} more.")
    if pairs := [[i.method, i.over, str(i), i.verdict] for i in ranking.improvements[:MAX_ROWS]]:
        parts.append(_table([["METHOD", "OVER", "PROBABILITY OF IMPROVEMENT", ""], *pairs]))
    return "\n\n".join([*parts, "\n".join(map(printable, ranking.notes))]).strip()


def _table(rows: list[list[str]]) -> str:
    return table([list(map(printable, row)) for row in rows])


def runs_csv(comparison: Comparison) -> bytes:
    keys, metric = comparison.varied, comparison.metric
    rows: list[list[Any]] = [["run", "method", "task", "seed", "metric", "score", "caveats", *keys]]
    for run in comparison.runs:
        caveats, values = ", ".join(run.summary["caveats"]), map(run.settings.get, keys)
        rows.append([run.name, run.method, run.task, run.seed, metric, run.score, caveats, *values])
    return _csv(rows)


def summary_csv(ranking: Ranking) -> bytes:
    rows: list[list[Any]] = [["method", "task", "runs", "iqm", "low", "high"]]
    for each in ranking.methods:
        if each.overall and len(each.tasks) > 1:
            rows.append([each.method, "all tasks, normalised", *astuple(each.overall)])
        rows += [[each.method, task, *astuple(estimate)] for task, estimate in each.tasks.items()]
    return _csv(rows)


def _csv(rows: Sequence[Sequence[Any]]) -> bytes:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = printable(value if isinstance(value, str) else as_label(value))
        # A spreadsheet would run such text as a formula, unless an apostrophe comes first.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    # Text is quoted, or a spreadsheet that splits at semicolons could start a cell inside it.
    writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(cell, row) for row in rows)
    return file.getvalue().encode("utf-8-sig")
