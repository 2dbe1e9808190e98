"""A run's metrics: writing and reading `metrics.jsonl`, and reducing it to one score.

Each checkpoint commits the rows logged since the one before, as a segment. A continued run
rebuilds the file from its checkpoint's segments, which drops the rows of work that was lost.
"""

import json
import logging
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from rlplatform.runs import checkpoint_manager
from rlplatform.runs.checkpoint import Damaged, checksum, read_checked
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
Row = dict[str, Any]
VIEW = "metrics.jsonl"


def offline_rows(rows: Iterable[Row]) -> list[Row]:
    """The rows whose steps are updates on a dataset, before any step of an environment."""
    return [row for row in rows if row.get("phase") in ("offline", "cloning")]


def read_rows(run: Store) -> list[Row]:
    """Read a run's metrics, even if a superseded attempt has overwritten `metrics.jsonl`."""
    newest, rows = next(checkpoint_manager.readable(run), None), list[Row]()
    for row in _in_view(run):
        if not rows or row["step"] > rows[-1]["step"]:
            rows.append(row)
    if newest and (rows[-1]["step"] if rows else -1) < newest.manifest["position"]["logged"]:
        for path, expected in newest.manifest["metrics"].items():
            with suppress(Damaged):
                rows += _parse(read_checked(run, path, expected))
    return _one_per_step(rows)


def refresh_view(run: Store) -> None:
    if (rows := read_rows(run)) != _in_view(run):
        run.write(VIEW, _format(rows))


def finite_or_none(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity with None, since JSON has neither."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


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


class MetricsLog:
    def __init__(self, run: Store, segments: Mapping[str, str], step: int) -> None:
        """Continue from the `segments` (path: checksum) of the checkpoint at `step`."""
        self._run = run
        self._segments: dict[str, str] = {}
        self._uncommitted: list[Row] = []
        rows: list[Row] = []
        for path, expected in segments.items():
            try:
                rows += _parse(read_checked(run, path, expected))
                self._segments[path] = expected
            except Damaged as problem:
                log.warning("%s, so its rows are taken from %s.", problem, VIEW)
        if len(self._segments) < len(segments):
            known = {row["step"] for row in rows}
            rescued = [row for row in _in_view(run) if row["step"] <= step]
            self._uncommitted = [row for row in rescued if row["step"] not in known]
        rows = _one_per_step(rows + self._uncommitted)
        self._last_step = rows[-1]["step"] if rows else None
        run.write(VIEW, _format(rows))

    def write(self, row: Row) -> None:
        self._uncommitted.append(row)
        if row["step"] == self._last_step:  # A continued run evaluates a step that has a row.
            self._run.write(VIEW, _format(_one_per_step([*_in_view(self._run), row])))
        else:
            self._run.append(VIEW, _format([row]))
        self._last_step = row["step"]

    def commit(self, checkpoint: str) -> dict[str, str]:
        """Write the new rows as a segment, and return all segments for a manifest to list."""
        if self._uncommitted:
            path, data = f"metrics/{checkpoint}.jsonl", _format(self._uncommitted)
            self._run.write(path, data)
            self._segments[path] = checksum(data)
            self._uncommitted = []
        return dict(self._segments)


def _in_view(run: Store) -> list[Row]:
    return _parse(run.read(VIEW)) if run.exists(VIEW) else []


def _one_per_step(rows: Iterable[Row]) -> list[Row]:
    by_step: dict[int, Row] = {}
    for row in rows:
        by_step[row["step"]] = by_step.get(row["step"], {}) | row
    return [by_step[step] for step in sorted(by_step)]


def _format(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def _parse(data: bytes) -> list[Row]:
    rows = []
    for line in data.splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue  # The writer is in the middle of this line, or was killed there.
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows
