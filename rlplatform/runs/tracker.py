"""The training process's handle on the MLflow mirror.

The mirror is a process of its own that reads the run's folder, so a slow or absent tracker can
neither stall training nor draw from its random generators.
"""

import json
import logging
import os
import subprocess
import threading
from contextlib import suppress

from rlplatform.core import helper_process
from rlplatform.runs import sweep
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
FINAL_SYNC_SECONDS = 30
MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def sqlite_uri(path: str) -> str:
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")


class Tracker:
    def __init__(self, run: Store, attempt: str, uri: str | None) -> None:
        """`run` may be a sweep. With no `uri`, MLflow's file is the one in the storage folder."""
        self.mlflow_id: str | None = None
        self._closing = False
        self._process: subprocess.Popen[str] | None = None
        if uri == "off" or (run.remote and not uri):  # SQLite needs a disk.
            return
        if not uri:  # A trial that is resumed by hand stays where its sweep is.
            storage = run.parent.parent if sweep.is_sweep(run.parent) else run.parent
            uri = f"sqlite:///{storage.path('mlflow.db')}"
        self._arguments = [run.root, attempt, uri]
        self._start()

    def _start(self) -> None:
        timeouts = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
        self._process = helper_process.start(
            "rlplatform.runs.mirroring",
            self._arguments,
            timeouts | os.environ | MLFLOW_ENVIRONMENT,
            stderr=subprocess.DEVNULL,
        )
        self._listener = threading.Thread(target=self._listen, name="mirror", daemon=True)
        self._listener.start()

    def close(self, trials: int = 0) -> bool:
        """Let the mirror send what is left, and say whether MLflow is now up to date."""
        if self._process is None:
            return False
        if self._process.poll():  # It has died, so another one sends the rest.
            helper_process.dismiss(self._process)
            self._listener.join()
            self._start()
        self._closing = True
        helper_process.dismiss(self._process)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(FINAL_SYNC_SECONDS + trials)
        finally:
            self._process.kill()
            self._process.wait()
            self._listener.join()
        if self._process.returncode:
            log.warning(
                "MLflow's copy of this run is incomplete. The folder has everything: "
                "repeat the command once MLflow answers, and the copy catches up."
            )
        return self._process.returncode == 0

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                message = json.loads(line)
                self.mlflow_id = message.get("mlflow_id", self.mlflow_id)
                if "warning" in message:
                    log.warning("%s", message["warning"])
        if not self._closing and self._process.wait():
            log.warning("The process that feeds MLflow has died. MLflow catches up at the end.")
