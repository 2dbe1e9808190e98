"""A comparison as a single HTML file that needs no other file and no network."""

import base64
import hashlib
import html
from collections.abc import Sequence
from typing import Any

from rlplatform.analysis import plots
from rlplatform.analysis.comparison import Comparison
from rlplatform.analysis.ranking import MIN_RUNS, Estimate, Ranking
from rlplatform.core.console import number
from rlplatform.core.errors import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
  max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; font-size: 1.15rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.8rem; border-bottom: 1px solid #ddd; text-align: left; }
td[data-value] { white-space: nowrap; }
th button { all: unset; cursor: pointer; }
th button:focus-visible { outline: 2px solid #0072b2; }
th[aria-sort=ascending] button::after { content: " ▲"; }
th[aria-sort=descending] button::after { content: " ▼"; }
img { max-width: 100%; vertical-align: top; }
li { color: #8a4b00; }
"""
_SCRIPT = """
for (const heading of document.querySelectorAll("th")) heading.onclick = () => {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort((one, other) => {
    const [a, b] = [one, other].map(row => row.cells[heading.cellIndex]);
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    return sign * (a.dataset.value ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, "en", {numeric: true}));
  }));
};
"""
Cell = str | tuple[str, float]  # text, and perhaps the number that it sorts by


def render(comparison: Comparison, ranking: Ranking, figures: dict[str, Any]) -> bytes:
    """`figures` has the keys `step`, `seconds` and `parameters`. Each may be None."""
    title = _escaped(f"{comparison.metric}: {len(comparison.runs)} runs")
    notes = "".join(f"<li>{_escaped(note)}</li>" for note in ranking.notes)
    parts = [f"<h1>{title}</h1><p>{_escaped(ranking.scoring)}</p><ul>{notes}</ul>"]
    parts += ["<h2>Methods and tasks</h2>", _scores(comparison, ranking)]
    if ranking.improvements:
        pairs: list[list[Cell]] = [
            [i.method, i.over, (str(i), i.probability), i.verdict] for i in ranking.improvements
        ]
        parts.append("<h2>Probability of improvement</h2>")
        parts.append(_table(["Method", "Over", "Probability", "Verdict"], pairs))
    if figures["step"]:
        parts.append(
            "<h2>Learning curves</h2><p>A line is the IQM over seeds. Its band is the 95% "
            f"bootstrap interval, or with under {MIN_RUNS} seeds, their lowest and highest. "
            f"At most the best {len(plots.COLOURS)} methods are drawn.</p>"
        )
        for key in ("step", "seconds"):
            parts.append(_image(figures[key], f"Learning curves against {key}"))
    if figures["parameters"]:
        parts.append("<h2>Score against each setting</h2>")
        parts.append(_image(figures["parameters"], "Each run's score against each setting"))
    runs: list[list[Cell]] = [
        [r.name, r.method, r.task, (str(r.seed), r.seed), (number(r.score), r.score)]
        for r in comparison.runs
    ]
    parts += ["<h2>Runs</h2>", _table(["Run", "Method", "Task", "Seed", "Score"], runs)]
    script = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{script}'"
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{_STYLE}</style>"
    )
    body = "\n".join([*parts, f"<script>{_SCRIPT}</script>"])
    page = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}</body></html>'
    return page.encode()


def _scores(comparison: Comparison, ranking: Ranking) -> str:
    def cell(estimate: Estimate | None) -> Cell:
        return (str(estimate), estimate.iqm) if estimate else ""

    headings, rows = [task or "Score" for task in comparison.tasks], []
    if several := len(comparison.tasks) > 1:
        headings.insert(0, "All tasks")
    for each in ranking.methods:
        by_task = [each.tasks.get(task) for task in comparison.tasks]
        estimates = [each.overall, *by_task] if several else by_task
        rows.append([each.method, (each.run_count_text, each.runs), *map(cell, estimates)])
    return _table(["Method", "Runs", *headings], rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    def cell(content: Cell) -> str:
        if isinstance(content, str):
            return f"<td>{_escaped(content)}</td>"
        return f'<td data-value="{float(content[1])!r}">{_escaped(content[0])}</td>'

    head = "".join(f"<th><button>{_escaped(each)}</button></th>" for each in headings)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<div><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"


def _image(figure: Any, description: str) -> str:
    data = base64.b64encode(plots.as_file(figure, "svg")).decode()
    return f'<img alt="{_escaped(description)}" src="data:image/svg+xml;base64,{data}">'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
