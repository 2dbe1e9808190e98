"""MLflow's own pages for the runs in a storage folder, served on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from rlplatform.errors import InputError
from rlplatform.runs.store import Store
from rlplatform.runs.tracker import MLFLOW_ENVIRONMENT, sqlite_uri


def serve(location: str, port: int) -> int:
    storage = Store.open(location)
    if not storage.exists("mlflow.db"):
        raise InputError(
            f"There is no mlflow.db in {storage.root}. Give the folder that holds your runs, "
            "after training one with the default tracking."
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Use another --port.") from None
    print(f"Serving http://127.0.0.1:{port} until Ctrl-C.", file=sys.stderr)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--backend-store-uri", sqlite_uri(storage.path("mlflow.db"))]
    command += ["--default-artifact-root", storage.path("mlartifacts")]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_LOGGING_LEVEL": "WARNING"}
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    server = subprocess.Popen(command, env=quiet | os.environ | MLFLOW_ENVIRONMENT)
    try:
        return server.wait()
    finally:
        with suppress(psutil.Error):
            for process in psutil.Process(server.pid).children(recursive=True):
                process.terminate()
        server.terminate()
        server.wait()
