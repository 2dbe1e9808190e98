"""A sweep's folder: `sweep.json`, beside a run's folder for each trial."""

import json
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.runs import attempts
from rlplatform.runs.checkpoint import FORMAT_VERSION, check_version
from rlplatform.storage.store import Store

FILE = "sweep.json"
# Each attempt keeps a copy: the trials alone do not say what was decided, and the last write of an
# overtaken attempt may land on the file itself. Earlier releases kept one copy for all.
_COPIES, _ONE_COPY = ".owner/copies", ".owner/sweep.json"
_KEYS = {"id", "status", "definition", "configurations", "trials"}


def owner(sweep: Store) -> Store:
    """Where its attempts are, apart from those that make a folder a run."""
    return sweep / ".owner"


def is_sweep(folder: Store) -> bool:
    # The folder of copies is there before its first file, and stays if a kill comes in between.
    return any(map(folder.exists, (FILE, _ONE_COPY))) or (
        folder.exists(_COPIES) and bool(folder.names(_COPIES))
    )


def read(sweep: Store) -> dict[str, Any] | None:
    """None if it is not a sweep. One whose process has died is shown as it will be continued."""
    if not is_sweep(sweep):
        return None
    copies = sorted(sweep.names(_COPIES), key=lambda name: (len(name), name), reverse=True)
    latest = copies[0].removesuffix(".json") if copies else None
    for name in (FILE, *(f"{_COPIES}/{copy}" for copy in copies), _ONE_COPY):
        check_version(record := sweep.read_json(name) or {}, sweep.path(name))
        overtaken = name == FILE and latest and record.get("attempt", latest) != latest
        if record.keys() >= _KEYS and not overtaken:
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
        return False  # An outage of the storage is no word from the sweep.
