"""Reading and writing `sweep.json`, which lies beside the run folders of a sweep's trials."""

import json
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.runs import attempts
from rlplatform.runs.checkpoint import FORMAT_VERSION, check_version
from rlplatform.storage.store import Store

FILE = "sweep.json"
# Each attempt also keeps its own copy, because a superseded attempt may overwrite the file itself,
# and the sweep's decisions cannot be rebuilt from its trials. Earlier releases kept a single copy.
_COPIES, _ONE_COPY = ".owner/copies", ".owner/sweep.json"
_KEYS = {"id", "status", "definition", "configurations", "trials"}


def owner(sweep: Store) -> Store:
    """The folder of the sweep's own attempts, kept apart so that it is not taken for a run."""
    return sweep / ".owner"


def is_sweep(folder: Store) -> bool:
    if folder.exists(FILE) or folder.exists(_ONE_COPY):
        return True
    return folder.exists(_COPIES) and bool(folder.names(_COPIES))  # A kill may leave it empty.


def read(sweep: Store) -> dict[str, Any] | None:
    """Return the sweep's record, or None. If its process has died, it is reported as stopped."""
    if not is_sweep(sweep):
        return None
    copies = sorted(sweep.names(_COPIES), key=lambda name: (len(name), name), reverse=True)
    latest = copies[0].removesuffix(".json") if copies else None
    for name in (FILE, *(f"{_COPIES}/{copy}" for copy in copies), _ONE_COPY):
        check_version(record := sweep.read_json(name) or {}, sweep.path(name))
        superseded = name == FILE and latest and record.get("attempt", latest) != latest
        if record.keys() >= _KEYS and not superseded:
            break
    else:
        raise InputError(f"{sweep.path(FILE)} is damaged. Restore it from a copy.")
    if record["status"] == "running":
        records = attempts.records(owner(sweep))
        if not (records and attempts.is_live(owner(sweep), records[-1])):
            record["status"] = "stopped"
            for trial in record["trials"]:
                trial["status"] = "pending" if trial["status"] == "running" else trial["status"]
    return record


def write(sweep: Store, attempt: str, record: dict[str, Any]) -> None:
    attempts.require_ownership(owner(sweep), attempt)
    data = json.dumps({"format_version": FORMAT_VERSION, "attempt": attempt} | record)
    for name in (f"{_COPIES}/{attempt}.json", FILE):
        sweep.write(name, data.encode() + b"\n")


def ask_to_stop(sweep: Store, attempt: str) -> None:
    owner(sweep).write(f"stop-{attempt}", b"")


def is_stopping(sweep: Store, attempt: str) -> bool:
    try:
        asked = owner(sweep).exists(f"stop-{attempt}")
        return asked or not attempts.is_owner(owner(sweep), attempt)
    except OSError:
        return False  # A storage outage is not a request to stop.
