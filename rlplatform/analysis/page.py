"""A comparison as a single HTML file that needs no other file and no network."""

from typing import Any

from rlplatform.analysis import html, plots
from rlplatform.analysis.comparison import Comparison
from rlplatform.analysis.ranking import MIN_RUNS, Estimate, Ranking
from rlplatform.core.console import number


def render(comparison: Comparison, ranking: Ranking, figures: dict[str, Any]) -> bytes:
    """`figures` has the keys `step`, `seconds` and `parameters`. Each may be None."""
    title = f"{comparison.metric}: {len(comparison.runs)} runs"
    parts = [f"<h1>{html.escaped(title)}</h1><p>{html.escaped(ranking.scoring)}</p>"]
    parts.append(html.notes(ranking.notes))
    parts += ["<h2>Methods and tasks</h2>", _scores(comparison, ranking)]
    if ranking.improvements:
        pairs: list[list[html.Cell]] = [
            [i.method, i.over, (str(i), i.probability), i.verdict] for i in ranking.improvements
        ]
        parts.append("<h2>Probability of improvement</h2>")
        parts.append(html.table(["Method", "Over", "Probability", "Verdict"], pairs))
    if figures["step"]:
        parts.append(
            "<h2>Learning curves</h2><p>A line is the IQM over seeds. Its band is the 95% "
            f"bootstrap interval, or with under {MIN_RUNS} seeds, their lowest and highest. "
            f"At most the best {len(plots.COLOURS)} methods are drawn.</p>"
        )
        for key in ("step", "seconds"):
            parts.append(html.figure(figures[key], f"Learning curves against {key}"))
    if figures["parameters"]:
        parts.append("<h2>Score against each setting</h2>")
        parts.append(html.figure(figures["parameters"], "Each run's score against each setting"))
    runs: list[list[html.Cell]] = [
        [r.name, r.method, r.task, (str(r.seed), r.seed), (number(r.score), r.score)]
        for r in comparison.runs
    ]
    parts += ["<h2>Runs</h2>", html.table(["Run", "Method", "Task", "Seed", "Score"], runs)]
    return html.page(title, parts)


def _scores(comparison: Comparison, ranking: Ranking) -> str:
    def cell(estimate: Estimate | None) -> html.Cell:
        return (str(estimate), estimate.iqm) if estimate else ""

    headings, rows = [task or "Score" for task in comparison.tasks], []
    if several := len(comparison.tasks) > 1:
        headings.insert(0, "All tasks")
    for each in ranking.methods:
        by_task = [each.tasks.get(task) for task in comparison.tasks]
        estimates = [each.overall, *by_task] if several else by_task
        rows.append([each.method, (each.run_count_text, each.runs), *map(cell, estimates)])
    return html.table(["Method", "Runs", *headings], rows)
