"""The parts of a page that needs no other file and no network. All text in it is escaped."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Sequence
from typing import Any

from rlplatform.analysis import plots
from rlplatform.core.errors import printable

MARK = b"<!-- Written by rlplatform. -->"  # It shows that the file may be overwritten.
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
.finding { border-left: 4px solid #d55e00; background: #fdf3ec; padding: 0.6rem 1rem; }
figure { display: inline-block; margin: 0 1rem 1rem 0; max-width: 100%; vertical-align: top; }
figure img { max-height: 24rem; }
video { width: 16rem; }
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


def page(title: str, parts: Iterable[str]) -> bytes:
    script = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{script}'"
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escaped(title)}</title><style>{_STYLE}</style>"
    )
    body = "\n".join([*parts, f"<script>{_SCRIPT}</script>"])
    text = f'<html lang="en"><head>{head}</head><body>\n{body}</body></html>'
    return b"\n".join([b"<!doctype html>", MARK, text.encode()])


def notes(texts: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escaped(text)}</li>' for text in texts)}</ul>"


def medium(data: bytes, name: str, caption: str) -> str:
    """A video or a picture, by its file's name."""
    encoded, caption = base64.b64encode(data).decode(), escaped(caption)
    element = f'<img alt="{caption}" src="data:image/png;base64,{encoded}">'
    if name.endswith(".mp4"):
        element = f'<video controls muted loop src="data:video/mp4;base64,{encoded}"></video>'
    return f"<figure>{element}<figcaption>{caption}</figcaption></figure>"


def value(setting: Any) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)


def table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    def cell(content: Cell) -> str:
        if isinstance(content, str):
            return f"<td>{escaped(content)}</td>"
        return f'<td data-value="{float(content[1])!r}">{escaped(content[0])}</td>'

    head = "".join(f"<th><button>{escaped(each)}</button></th>" for each in headings)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<div><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"


def figure(plot: Any, description: str) -> str:
    data = base64.b64encode(plots.as_file(plot, "svg")).decode()
    return f'<img alt="{escaped(description)}" src="data:image/svg+xml;base64,{data}">'


def escaped(text: str) -> str:
    return html.escape(printable(text))
