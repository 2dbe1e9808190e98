"""What a tracker is given, and what it has to do. The run's folder stays the authority."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from rlplatform.core.console import log
from rlplatform.core.errors import first_line
from rlplatform.runs import attempts, folder, sweep
from rlplatform.runs.checkpoint import FORMAT_VERSION, checksum
from rlplatform.runs.metrics import Row, read_rows
from rlplatform.storage.store import Store


@dataclass(frozen=True)
class Snapshot:
    """A run's folder at one moment."""

    run: Store
    summary: dict[str, Any]  # as in run.json
    config: dict[str, Any]  # the settings, and the sizes of the networks
    rows: list[Row]
    results: dict[str, float | None]  # the `test/` metrics, and a trial's `score`
    media: list[str]  # the files in media/

    @classmethod
    def of(cls, run: Store, score: float | None = None) -> "Snapshot":
        summary = folder.summarise(run)  # Read first, so that "finished" comes with every row.
        record = attempts.records(run)[-1]
        config = record["config"] | {"parameters": summary["parameters"]}
        results = record.get("test", {}) | ({} if score is None else {"score": score})
        return cls(run, summary, config, read_rows(run), results, run.names("media"))

    @property
    def created(self) -> float:
        return datetime.fromisoformat(self.summary["created"]).timestamp()

    def is_final(self, step: int) -> bool:
        """After a kill, the steps since the last checkpoint are made again, and get new rows.

        A failed run's last rows count as final all the same, since they show why it failed.
        """
        saved = self.summary["best_step"] is not None or self.summary["step"] > 0
        return (saved and step <= self.summary["step"]) or self.summary["status"] == "failed"


class TrackedRun(ABC):
    """One run's copy in one tracker."""

    id: str

    @abstractmethod
    def send(self, snapshot: Snapshot) -> None:
        """Send what the tracker lacks. After any failure, a new object has to be able to go on."""

    def close(self) -> None:  # noqa: B027
        """Wait until all that was sent has arrived."""


class Mirror(ABC):
    """Keeps one tracker in step with the folder of a run or a sweep."""

    @abstractmethod
    def sync(self) -> Iterator[None]:
        """Send what has changed, and yield after each run."""

    def close(self) -> None:  # noqa: B027
        """Wait until all that was sent has arrived."""


class PlainMirror(Mirror):
    """For a tracker in which a sweep is nothing but its trials."""

    def __init__(
        self, source: Store, tracker: str, open_run: Callable[[Store], TrackedRun]
    ) -> None:
        self._source, self._tracker, self._open_run = source, tracker, open_run
        self._open: dict[str, TrackedRun] = {}
        self._sent: dict[str, tuple[Any, ...]] = {}  # how each trial stood when it was last sent

    def sync(self) -> Iterator[None]:
        if not (record := sweep.read(self._source)):
            self._send(self._source, None)
            yield
        for trial in record["trials"] if record else ():
            name, state = trial["name"], (trial["status"], trial["step"], trial["score"])
            if self._sent.get(name) != state and attempts.records(self._source / name):
                self._send(self._source / name, trial["score"])
                if trial["status"] != "running":
                    self._open.pop(name).close()
                    self._sent[name] = state
                yield

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _send(self, run: Store, score: float | None) -> None:
        if run.name not in self._open:
            self._open[run.name] = self._open_run(run)
        self._open[run.name].send(Snapshot.of(run, score))
        record_id(run, self._tracker, self._open[run.name].id)


def record_id(run: Store, tracker: str, id: str) -> None:
    """Note in the run's folder what a tracker calls it."""
    note = {"format_version": FORMAT_VERSION, "id": id}
    if run.read_json(name := f"tracking/{tracker}.json") != note:
        run.write_json(name, note)
    if not attempts.is_live(run, attempts.records(run)[-1]):  # Otherwise its own process does it.
        with lock_on(run, "run.json", ""):  # Each tracker's mirror comes here.
            folder.refresh_summary(run)


def lock_on(source: Store, tracker: str, target: str) -> BaseFileLock:
    """A lock for syncing. A killed run's mirror may still be at work when the next one starts."""
    name = checksum(os.fsencode(f"{source.root} {tracker} {target}"))[:16]
    return FileLock(Path(tempfile.gettempdir(), f"rlplatform-{os.getuid()}-{name}"))


@contextmanager
def skipping_if_damaged(media: str) -> Iterator[None]:
    """One picture or video that cannot be decoded must not keep the rest from a tracker."""
    try:
        yield
    except (OSError, ValueError) as error:
        log.warning("media/%s cannot be read, so it is not sent: %s", media, first_line(error))


def numbers(row: Row) -> dict[str, float]:
    return {name: x for name, x in row.items() if name != "step" and isinstance(x, int | float)}


def step_and_name(media: str) -> tuple[int | None, str]:
    """A file of media/ is named as in `step000001000-eval.mp4`, unless it is of the whole run."""
    step, _, name = media.removeprefix("step").partition("-")
    return (int(step), name) if step.isdecimal() and name else (None, media)
