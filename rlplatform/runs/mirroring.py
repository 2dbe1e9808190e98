"""The process that keeps MLflow in step with a run or a sweep: `... FOLDER ATTEMPT URI`.

It syncs every few seconds, and once more when it is dismissed or its owner is killed.
"""

import json
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from rlplatform.runs import attempts, sweep
from rlplatform.runs.checkpoint import checksum
from rlplatform.runs.mirror import ID_TAG, STATUS, Remote, Server
from rlplatform.runs.tracker import FINAL_SYNC_SECONDS
from rlplatform.storage.store import Store

PERIOD_SECONDS = 3.0
BUCKET_SECONDS = 15.0  # where every look is paid for
_PARENT, _TRIAL, _SYNCED = "mlflow.parentRunId", "rlplatform.trial", "rlplatform.synced"
_FOLDER, _ATTEMPT = "rlplatform.folder", "rlplatform.attempt"


def identity_of(folder: Store) -> tuple[str | None, list[str]]:
    """A run's or a sweep's id, which its copies share, and the ids of its attempts."""
    swept = sweep.read(folder)
    records = attempts.records(sweep.owner(folder) if swept else folder)
    identity = swept["id"] if swept else records[-1]["run_id"] if records else None
    return identity, [record["id"] for record in records]


def find_own(folder: Store, server: Server, deleted_too: bool = False) -> Remote | None:
    """By tag, because a process may be killed between making a run and noting its id.

    A folder that has moved keeps its MLflow run. A copy does not, if the original is beside it or
    has gone another way since.
    """
    identity, made = identity_of(folder)
    assert identity
    for remote in server.find(ID_TAG, identity, deleted_too):
        home, _, name = remote.tags.get(_FOLDER, folder.root).rpartition("/")
        beside = name != folder.name and home == folder.root.rpartition("/")[0]
        taken = beside and identity_of(folder.parent / name)[0] == identity
        if not taken and remote.tags.get(_ATTEMPT) in (None, *made):
            return remote
    return None


def _claim(folder: Store, server: Server, experiment: str) -> Remote:
    identity, made = identity_of(folder)
    tags = {ID_TAG: str(identity), _FOLDER: folder.root} | ({_ATTEMPT: made[-1]} if made else {})
    remote = find_own(folder, server) or server.create(experiment, folder.name, tags)
    remote.send_settings({}, tags)
    return remote


class RunMirror:
    def __init__(self, run: Store, server: Server) -> None:
        experiment = attempts.records(run)[-1]["config"]["tracking"]["experiment"]
        self.run, self.remote = run, _claim(run, server, experiment)

    def sync(self) -> Iterator[None]:
        self.remote.sync(self.run)
        yield


class SweepMirror:
    """One parent, and one child for each trial, which is found again by the trial's name."""

    def __init__(self, folder: Store, server: Server) -> None:
        self.folder, self.server, record = folder, server, sweep.read(folder)
        assert record
        self.remote = _claim(folder, server, record["tracking"])
        self.children = {
            each.tags.get(_TRIAL): each for each in server.find(_PARENT, self.remote.id)
        }

    def sync(self) -> Iterator[None]:
        """It yields after each trial that it has sent."""
        record = sweep.read(self.folder)
        assert record
        going, definition = record["status"] == "running", record["definition"]
        for trial in record["trials"]:
            if trial["status"] == "pending":
                status = "KILLED" if not going else "RUNNING" if trial["step"] else "SCHEDULED"
            else:
                status = STATUS[trial["status"]]
            mark = f"{status} {trial['step']} {trial['score']}"
            child = self.children.get(trial["name"])
            if trial["status"] == "running" or not child or child.tags.get(_SYNCED) != mark:
                self._send(record, trial, status).send_settings({}, {_SYNCED: mark})
                yield
        tags = {f"rlplatform.{word}": text for word, text in record["caveats"].items()}
        if best := record["best"]:
            shown = {key: best[key] for key in ("params", "score", "unbiased_score")}
            tags |= {f"best.{key}": json.dumps(value)[:5000] for key, value in shown.items()}
        space = {key: {each["kind"]: each["values"]} for key, each in definition["space"].items()}
        self.remote.send_settings(definition["config"] | {"space": space}, tags)
        self.remote.send_status(STATUS[record["status"]])

    def _send(self, record: dict[str, Any], trial: dict[str, Any], status: str) -> Remote:
        name, run = trial["name"], self.folder / trial["name"]
        if name not in self.children:
            tags = {_PARENT: self.remote.id, _TRIAL: name}
            self.children[name] = self.server.create(record["tracking"], name, tags)
        child = self.children[name]
        if trial["status"] in ("finished", "stopped"):
            child.send_rows([{"step": trial["step"], "seconds": None, "score": trial["score"]}], 0)
        tags = {"rlplatform.stage": trial["stage"], "rlplatform.error": trial["error"]}
        child.send_settings({}, {key: value for key, value in tags.items() if value})
        if attempts.records(run):
            child.sync(run, status)
        child.send_status(status)
        return child


def lock_on(folder: Store) -> BaseFileLock:
    """A killed owner's mirror may be at work as the next starts, and both would make a run."""
    name = f"rlplatform-{os.getuid()}-{checksum(os.fsencode(folder.root))[:16]}"
    return FileLock(Path(tempfile.gettempdir(), name))


def main(location: str, attempt: str, uri: str) -> int:
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # MLflow prints links there.

    def tell(**message: str) -> None:
        with suppress(BrokenPipeError):
            messages.write(json.dumps(message) + "\n")

    def wait_for_close() -> None:
        select.select([sys.stdin], [], [])
        closed.set()
        signal.alarm(FINAL_SYNC_SECONDS)  # The parent may be dead, and the server may hang.

    closed = threading.Event()
    threading.Thread(target=wait_for_close, daemon=True).start()
    folder, mirror, healthy = Store.open(location), None, True
    swept = sweep.is_sweep(folder)
    owner, kind = (sweep.owner(folder), SweepMirror) if swept else (folder, RunMirror)
    period = BUCKET_SECONDS if folder.remote else PERIOD_SECONDS
    while True:
        final, began = closed.is_set(), time.monotonic()
        try:
            with lock_on(folder):
                if not (records := attempts.records(owner)):
                    return 0
                if attempts.first_id(records[-1]) != attempt:
                    return 0
                if final and attempts.is_live(owner, records[-1]):
                    time.sleep(0.5)  # It was killed, and takes a moment to go.
                if mirror is None:
                    mirror = kind(folder, Server(uri))
                    tell(mlflow_id=mirror.remote.id)
                for _ in mirror.sync():
                    if closed.is_set():
                        signal.alarm(FINAL_SYNC_SECONDS)  # Progress earns more time.
            healthy = True
        except Exception as error:
            if healthy:
                reason = " ".join(str(error).split())[:200]
                tell(warning=f"MLflow at {uri} is not taking updates. The run goes on. {reason}")
            mirror, healthy = None, False  # Ask again what it has: a batch may have half landed.
        if final:
            return 0 if healthy else 1
        rest = min(10 * (time.monotonic() - began), 60)
        closed.wait(max(period, rest) if healthy else 10)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Tearing MLflow down takes a second, and saves nothing.
