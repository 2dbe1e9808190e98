"""The training process's handle on its mirrors.

A mirror is a process of its own that reads the run's folder and feeds one tracker. So a slow or
absent tracker can stall neither training nor another tracker, nor draw from a random generator.
"""

import json
import logging
import subprocess
import threading
from contextlib import ExitStack, suppress

from rlplatform.config.base import Tracking
from rlplatform.core import helper_process
from rlplatform.runs.tracking import trackers
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
FINAL_SYNC_SECONDS = 30


class Trackers:
    def __init__(self, source: Store, attempt: str, settings: Tracking | None) -> None:
        """`source` is a run or a sweep. With no `settings`, nothing is tracked."""
        targets = trackers.targets(source, settings) if settings else {}
        self._mirrors = [_MirrorProcess(source, attempt, *each) for each in targets.items()]

    def close(self, trials: int = 0) -> bool:
        """Let the mirrors send what is left, and say whether every tracker is now up to date."""
        with ExitStack() as stack:
            for mirror in self._mirrors:
                stack.callback(mirror.kill)
                mirror.dismiss()
            done = [mirror.wait(FINAL_SYNC_SECONDS + trials) for mirror in self._mirrors]
        return bool(done) and all(done)


class _MirrorProcess:
    def __init__(self, source: Store, attempt: str, tracker: str, target: str) -> None:
        self._arguments = [source.root, attempt, tracker, target]
        self._name, self._closing = trackers.NAMES[tracker], False
        self._start()

    def dismiss(self) -> None:
        if self._process.poll():  # It has died, so another one sends the rest.
            helper_process.dismiss(self._process)
            self._listener.join()
            self._start()
        self._closing = True
        helper_process.dismiss(self._process)

    def wait(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        if self._process.returncode != 0:
            log.warning(
                f"The copy of this run in {self._name} is incomplete. The folder has everything: "
                "`rlplatform sync` sends the rest once the tracker answers."
            )
        return self._process.returncode == 0

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._listener.join()

    def _start(self) -> None:
        module, quiet = "rlplatform.runs.tracking.process", subprocess.DEVNULL
        self._process = helper_process.start(module, self._arguments, trackers.environment(), quiet)
        self._listener = threading.Thread(target=self._listen, name="mirror", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                log.warning("%s", json.loads(line))
        if not self._closing and self._process.wait():
            log.warning(f"The process that feeds {self._name} has died. It catches up at the end.")
