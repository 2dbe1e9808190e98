"""Keeping MLflow in step with the folders of runs and sweeps."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from filelock import Timeout

from rlplatform.core.console import log, progress_bar
from rlplatform.core.errors import first_line
from rlplatform.runs import attempts, sweep
from rlplatform.runs.folder import read_attempts
from rlplatform.runs.tracking.interface import Mirror, Snapshot, lock_on, numbers, record_id
from rlplatform.runs.tracking.mlflow_store import ID_TAG, STATUS, MlflowRun, MlflowStore
from rlplatform.storage.store import Store

_PARENT, _TRIAL, _SYNCED = "mlflow.parentRunId", "rlplatform.trial", "rlplatform.synced"
_FOLDER, _ATTEMPT = "rlplatform.folder", "rlplatform.attempt"
_REBUILT = "rlplatform.rebuilt"  # the ended attempt that `StorageMirror` last copied, or "live"


def _identity_of(folder: Store) -> tuple[str | None, list[str]]:
    """A run's or a sweep's id, which its copies share, and the ids of its attempts."""
    record = sweep.read(folder)
    records = attempts.records(sweep.owner(folder) if record else folder)
    identity = record["id"] if record else records[-1]["run_id"] if records else None
    return identity, [each["id"] for each in records]


def _find_own(folder: Store, mlflow: MlflowStore, deleted_too: bool = False) -> MlflowRun | None:
    """Find a folder's MLflow run by tag, since a process may be killed before it records the id.

    A folder that has moved keeps its MLflow run. A copy gets a new one if the original is in the
    same storage folder, or has been trained further since.
    """
    identity, made = _identity_of(folder)
    assert identity
    for remote in mlflow.find(ID_TAG, identity, deleted_too):
        home, _, name = remote.tags.get(_FOLDER, folder.root).rpartition("/")
        beside = name != folder.name and home == folder.root.rpartition("/")[0]
        taken = beside and _identity_of(folder.parent / name)[0] == identity
        if not taken and remote.tags.get(_ATTEMPT) in (None, *made):
            return remote
    return None


def _claim(folder: Store, mlflow: MlflowStore, experiment: str) -> MlflowRun:
    identity, made = _identity_of(folder)
    tags = {ID_TAG: str(identity), _FOLDER: folder.root} | ({_ATTEMPT: made[-1]} if made else {})
    if not (remote := _find_own(folder, mlflow)):
        if _find_own(folder, mlflow, deleted_too=True):
            log.warning("MLflow's copy of %s was deleted, so a new one is made.", folder.name)
        remote = mlflow.create(mlflow.experiment_id(experiment), folder.name, tags)
    remote.send_settings({}, tags)
    return remote


class RunMirror(Mirror):
    def __init__(self, run: Store, mlflow: MlflowStore, read_only: bool = False) -> None:
        self._read_only = read_only
        experiment = attempts.records(run)[-1]["config"]["tracking"]["experiment"]
        self.run, self.remote = run, _claim(run, mlflow, experiment)

    def sync(self) -> Iterator[None]:
        self.remote.send(Snapshot.of(self.run))
        if not self._read_only:
            record_id(self.run, "mlflow", self.remote.id)
        yield


class SweepMirror(Mirror):
    """A sweep is a parent run in MLflow, with a child run for each trial, tagged with its name."""

    def __init__(self, folder: Store, mlflow: MlflowStore, read_only: bool = False) -> None:
        self._read_only = read_only
        self.folder, self.mlflow, record = folder, mlflow, sweep.read(folder)
        assert record
        self.remote = _claim(folder, mlflow, record["tracking"])
        self.children = {
            each.tags.get(_TRIAL): each for each in mlflow.find(_PARENT, self.remote.id)
        }

    def sync(self) -> Iterator[None]:
        """Send the trials that have changed, yielding after each, and then the sweep itself."""
        record = sweep.read(self.folder)
        assert record
        running, definition = record["status"] == "running", record["definition"]
        for trial in record["trials"]:
            if trial["status"] == "pending":
                status = "KILLED" if not running else "RUNNING" if trial["step"] else "SCHEDULED"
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

    def _send(self, record: dict[str, Any], trial: dict[str, Any], status: str) -> MlflowRun:
        name, run = trial["name"], self.folder / trial["name"]
        if name not in self.children:
            tags = {_PARENT: self.remote.id, _TRIAL: name}
            self.children[name] = self.mlflow.create(self.remote.experiment_id, name, tags)
        child = self.children[name]
        if trial["status"] in ("finished", "stopped"):
            child.send_points([(trial["step"], time.time(), numbers({"score": trial["score"]}))])
        tags = {"rlplatform.stage": trial["stage"], "rlplatform.error": trial["error"]}
        child.send_settings({}, {key: value for key, value in tags.items() if value})
        if attempts.records(run):
            child.send(Snapshot.of(run), status)
            if not self._read_only:
                record_id(run, "mlflow", child.id)
        child.send_status(status)
        return child


class StorageMirror:
    """For `rlplatform ui`: copies the runs and sweeps that no mirror process has copied."""

    def __init__(self, storage: Store, home: Store) -> None:
        """`home` holds the database. If that is `storage`, runs write to it themselves too."""
        self._storage, self._shared = storage, home.root == storage.root
        self._mlflow = MlflowStore(f"sqlite:///{home.path('mlflow.db')}")
        self._done: dict[str, str] = {}
        self._broken: set[str] = set()

    def refresh(self) -> None:
        names = self._storage.names()
        for name in names if self._done else progress_bar(names, "Reading", "folder"):
            try:
                self._refresh(self._storage / name)
            except Exception as error:  # One folder must not keep the rest from being shown.
                if name not in self._broken:
                    log.warning("%s is left out: %s", name, first_line(error))
                self._broken.add(name)

    def _refresh(self, folder: Store) -> None:
        is_sweep = bool(sweep.read(folder))
        owner = sweep.owner(folder) if is_sweep else folder
        if not (records := read_attempts(owner)):
            return
        live = attempts.is_live(owner, records[-1])
        mark = "live" if live else f"{records[-1]['id']} {records[-1]['status']}"
        if self._done.get(folder.name) == mark != "live":
            return
        # A run that has a mirror process holds the lock, and is tried again at the next refresh.
        with suppress(Timeout), lock_on(folder, "mlflow", self._mlflow.uri).acquire(timeout=0):
            found = _find_own(folder, self._mlflow, deleted_too=True)
            tracks_itself = self._shared and found and _REBUILT not in found.tags
            settled = found and (found.deleted or found.tags.get(_REBUILT) == mark != "live")
            if not (tracks_itself or settled):
                mirror = (SweepMirror if is_sweep else RunMirror)(folder, self._mlflow, True)
                mirror.remote.send_settings({}, {_REBUILT: "live"})
                for _ in mirror.sync():
                    pass
                mirror.remote.send_settings({}, {_REBUILT: mark})
            self._done[folder.name] = mark
