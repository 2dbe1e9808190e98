"""Serving MLflow's web interface on loopback, for the runs in a storage folder."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from rlplatform.core.errors import InputError
from rlplatform.core.stopping import Stop
from rlplatform.runs import sweep
from rlplatform.runs.tracking.trackers import MLFLOW_ENVIRONMENT
from rlplatform.storage.cache import cache_root, digest
from rlplatform.storage.store import Store

REFRESH_SECONDS = 30


def database_folder(storage: Store) -> Store:
    """Where MLflow's database is: in `storage` if it has one, and otherwise in the cache."""
    if not storage.remote and storage.exists("mlflow.db"):
        return storage
    folders = (storage / name for name in storage.names())
    if not any(each.exists("attempts") or sweep.is_sweep(each) for each in folders):
        raise InputError(f"There are no runs in {storage.root}. Give the folder that holds them.")
    return Store.open(cache_root() / "views" / digest(storage.root))


def serve(location: str, port: int) -> int:
    storage = Store.open(location)
    if sweep.is_sweep(storage) or storage.exists("attempts"):
        storage = storage.parent
    home = database_folder(storage)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Use another --port.") from None
    os.environ.update({"MLFLOW_LOGGING_LEVEL": "WARNING"} | os.environ | MLFLOW_ENVIRONMENT)
    from rlplatform.runs.tracking.mlflow_mirror import StorageMirror
    from rlplatform.runs.tracking.mlflow_store import sqlite_uri

    mirror = StorageMirror(storage, home)
    mirror.refresh()
    print(f"Serving http://127.0.0.1:{port} shortly, and until Ctrl-C.", file=sys.stderr)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--backend-store-uri", sqlite_uri(home.path("mlflow.db"))]
    command += ["--default-artifact-root", home.path("mlartifacts")]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | os.environ
    server = subprocess.Popen(command, env=environment)
    try:
        with Stop(at_once=True).listening():
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return server.wait(REFRESH_SECONDS)
                with suppress(OSError):  # The pages keep what they have.
                    mirror.refresh()
    finally:
        with suppress(psutil.Error):
            for process in psutil.Process(server.pid).children(recursive=True):
                process.terminate()
        server.terminate()
        server.wait()
