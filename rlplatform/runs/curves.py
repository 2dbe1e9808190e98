"""A run's learning curve."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from rlplatform.runs.metrics import offline_rows

CORRECTED = "train/corrected"


def learning_curve(rows: Sequence[dict[str, Any]], metric: str, title: str) -> bytes:
    """Plot `metric`, and any matching `train/` metric, as a PNG. An offline phase is shaded."""
    from matplotlib.figure import Figure  # Not pyplot, which would pick a display.

    figure = Figure(figsize=(7, 4), dpi=120)
    corrected = [(row["step"], row[CORRECTED]) for row in rows if row.get(CORRECTED) is not None]
    # An automatic layout would draw it all twice.
    axes = figure.add_axes((0.12, 0.12, 0.78 if corrected else 0.85, 0.8))
    styles: dict[str, dict[str, Any]] = {
        metric.replace("eval/", "train/", 1): {"color": "0.7", "linewidth": 1},
        metric: {"color": "tab:blue", "marker": "o", "markersize": 4},
    }
    for name, style in styles.items():
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), label=literal(name), **style)
    if offline := offline_rows(rows):
        end, phase = offline[-1]["step"], offline[-1]["phase"]
        axes.axvspan(0, end, color="tab:orange", alpha=0.12, linewidth=0, label=phase)
    axes.set(title=literal(title), xlabel="step", ylabel=literal(metric.rpartition("/")[2]))
    if corrected:
        shares = axes.twinx()
        shares.plot(*zip(*corrected, strict=True), color="tab:red", linewidth=1)
        shares.set_ylim(-0.02, 1.02)
        shares.set_ylabel("share of steps that a person corrected", color="tab:red")
        shares.spines["top"].set_visible(False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False)
    return as_png(figure)


def as_png(figure: Any) -> bytes:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # It warns of each glyph that the font lacks.
        figure.savefig(picture, format="png")
    return picture.getvalue()


def literal(text: str) -> str:
    return text.replace("$", r"\$")
