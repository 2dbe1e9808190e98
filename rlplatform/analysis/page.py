"""A comparison as one HTML file, which loads nothing."""

import base64
import hashlib
import html
from collections.abc import Sequence
from typing import Any

from rlplatform.analysis import plots
from rlplatform.analysis.comparison import Comparison
from rlplatform.analysis.standings import FEWEST_IN_ALL, Figure, Standings, notes_of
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


def render(comparison: Comparison, standings: Standings, figures: dict[str, Any]) -> bytes:
    """`figures` has those against `step`, `seconds` and `parameters`, each of which may be None."""
    title = _escaped(f"{comparison.metric}: {len(comparison.entries)} runs")
    notes = "".join(f"<li>{_escaped(note)}</li>" for note in notes_of(comparison, standings))
    parts = [f"<h1>{title}</h1><p>{_escaped(standings.how)}</p><ul>{notes}</ul>"]
    parts += ["<h2>Methods and tasks</h2>", _scores(comparison, standings)]
    if duels := [
        [d.method, d.over, (str(d), d.probability), d.verdict] for d in standings.improvements
    ]:
        parts.append("<h2>Probability of improvement</h2>")
        parts.append(_table(["Method", "Over", "Probability", "Verdict"], duels))  # type: ignore[arg-type]
    if figures["step"]:
        parts.append(
            "<h2>Learning curves</h2><p>A line is the IQM over seeds. Its band is the 95% "
            f"bootstrap interval, or with under {FEWEST_IN_ALL} seeds, their lowest and highest. "
            f"At most the best {len(plots.COLOURS)} methods are drawn.</p>"
        )
        parts += [
            _image(figures[key], f"Learning curves against {key}") for key in ("step", "seconds")
        ]
    if figures["parameters"]:
        parts.append("<h2>Score against each setting</h2>")
        parts.append(_image(figures["parameters"], "Each run's score against each setting"))
    runs: list[list[Cell]] = [
        [e.name, e.method, e.task, (str(e.seed), e.seed), (number(e.score), e.score)]
        for e in comparison.entries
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
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}</body></html>'.encode()
    )


def _scores(comparison: Comparison, standings: Standings) -> str:
    def cell(figure: Figure | None) -> Cell:
        return (str(figure), figure.iqm) if figure else ""

    several, rows = len(comparison.tasks) > 1, []
    for each in standings.methods:
        figures = [*[each.overall] * several, *map(each.tasks.get, comparison.tasks)]
        rows.append([each.method, (each.counted, each.runs), *map(cell, figures)])
    tasks = [task or "Score" for task in comparison.tasks]
    return _table(["Method", "Runs", *["All tasks"] * several, *tasks], rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    def cell(content: Cell) -> str:
        if isinstance(content, str):
            return f"<td>{_escaped(content)}</td>"
        return f'<td data-value="{float(content[1])!r}">{_escaped(content[0])}</td>'

    head = "".join(f"<th><button>{_escaped(each)}</button></th>" for each in headings)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<div><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"


def _image(figure: Any, description: str) -> str:
    data = base64.b64encode(plots.saved(figure, "svg")).decode()
    return f'<img alt="{_escaped(description)}" src="data:image/svg+xml;base64,{data}">'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
