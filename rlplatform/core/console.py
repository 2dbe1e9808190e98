"""What a user sees while a run trains. It all goes to standard error, and to `log.txt`."""

import logging
import sys
import time
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("rlplatform")
FILE_ONLY = {"file_only": True}  # Pass it as `extra=` to keep a log record off the screen.


class Progress:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, step: int, steps: int, metric: str) -> None:
        from tqdm import tqdm

        self._steps, self._metric = steps, metric
        self._latest: dict[str, str] = {}
        self._printed_at = time.monotonic()
        self._interactive = _interactive()
        self._bar = tqdm(
            initial=min(step, steps),
            total=steps,
            unit="step",
            file=sys.stderr,
            dynamic_ncols=True,
            disable=not self._interactive,
        )

    def close(self) -> None:
        self._bar.close()

    def reach(self, step: int) -> None:
        self._bar.update(min(step, self._steps) - self._bar.n)

    def show(self, row: dict[str, Any]) -> None:
        wanted = ["train/return", "train/loss", self._metric]
        if "eval/classifier_success" in row:
            wanted.append("eval/success")  # The user should see when the two measures disagree.
        shown = {key: number(row[key]) for key in wanted if key in row}
        self._latest |= shown
        self._bar.set_postfix({k: text for k, text in self._latest.items() if k != "train/loss"})
        figures = "".join(f"  {key} {value}" for key, value in shown.items())
        worth_a_line = self._metric in row or time.monotonic() - self._printed_at > 5
        if worth_a_line:
            self._printed_at = time.monotonic()
        phase = row["phase"] if row["phase"] in ("offline", "cloning", "warmup", "oracle") else ""
        self._bar.set_description(phase)
        log.info(
            f"step {row['step']}/{self._steps} {phase} {row['seconds']:.0f} s{figures}",
            extra=None if worth_a_line and not self._interactive else FILE_ONLY,
        )


def progress_bar(
    items: Iterable[Any] | None, title: str, unit: str, total: int | None = None
) -> Any:
    """Return a bar that appears if the work takes over a second. A log gets it every 30 s."""
    from tqdm import tqdm

    pause = 0.1 if _interactive() else 30
    options: dict[str, Any] = {"mininterval": pause, "maxinterval": 30, "delay": max(1, pause / 6)}
    return tqdm(items, title, total, file=sys.stderr, unit=unit, dynamic_ncols=True, **options)


def _interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
