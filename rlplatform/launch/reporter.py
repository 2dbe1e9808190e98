"""What the process that owns a run does about the loop's news, wherever the loop runs."""

import logging
from typing import Any

from rlplatform.core.console import FILE_ONLY, Progress
from rlplatform.runs import folder
from rlplatform.runs.attempts import Attempt
from rlplatform.runs.tracker import Tracker
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, run: Store, attempt: Attempt, tracker: Tracker) -> None:
        self._run, self._attempt, self._tracker = run, attempt, tracker
        self._progress: Progress | None = None

    def __call__(self, method: str, *arguments: Any) -> None:
        getattr(self, method)(*arguments)

    def started(self, step: int, parameters: dict[str, int], device: str) -> None:
        self._attempt.update(parameters=parameters, device=device)
        record = self._attempt.record
        self._progress = Progress(step, record["budget"], record["metric"]["name"])

    def reach(self, step: int) -> None:
        assert self._progress
        self._progress.reach(step)

    def show(self, row: dict[str, Any]) -> None:
        assert self._progress
        self._progress.show(row)

    def saved(self, checkpoint: str) -> None:
        log.info("Saved checkpoint %s.", checkpoint, extra=FILE_ONLY)
        if self._tracker.mlflow_id not in (None, self._attempt.record["mlflow_id"]):
            self._attempt.update(mlflow_id=self._tracker.mlflow_id)
        folder.refresh_summary(self._run)

    def log(self, level: int, message: str) -> None:
        log.log(level, "%s", message)

    def close(self) -> None:
        if self._progress:
            self._progress.close()
