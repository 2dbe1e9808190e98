"""One number for a run, as sweeps and comparisons take it."""

from collections.abc import Container, Sequence
from statistics import fmean

from rlplatform.runs.metrics import Row


def default_last(settings: Container[str]) -> int | None:
    """In RL, the best of many noisy evaluations is mostly luck, so the last ones are averaged."""
    return 3 if "env" in settings else None


def score(rows: Sequence[Row], metric: str, mode: str, last: int | None) -> float | None:
    """Average the `last` evaluations, or take the best. Return None if there is no finite one."""
    rows = [row for row in rows if metric in row]
    values = [row[metric] for row in rows if row["step"] or len(rows) == 1]  # not step 0
    if not values or None in values[-(last or 1) :]:
        return None
    if last:
        return fmean(values[-last:])
    return (max if mode == "max" else min)(value for value in values if value is not None)
