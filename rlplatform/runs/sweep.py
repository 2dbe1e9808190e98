"""A sweep's folder: `sweep.json`, beside a run's folder for each trial."""

import json
from typing import Any

from rlplatform.errors import InputError
from rlplatform.runs import attempts
from rlplatform.runs.checkpoint import FORMAT_VERSION, check_version
from rlplatform.runs.store import Store

FILE = "sweep.json"
_SPARE = ".owner/sweep.json"  # A copy, as the trials alone do not say what was decided.
_KEYS = {"id", "status", "definition", "configurations", "trials"}


def owner(sweep: Store) -> Store:
    """Where its attempts are, apart from those that make a folder a run."""
    return sweep / ".owner"


def is_sweep(folder: Store) -> bool:
    return folder.exists(FILE) or folder.exists(_SPARE)


def read(sweep: Store) -> dict[str, Any] | None:
    """None if it is not a sweep. One whose process has died is shown as it will be continued."""
    if not is_sweep(sweep):
        return None
    for name in (FILE, _SPARE):
        check_version(record := sweep.read_json(name) or {}, sweep.path(name))
        if record.keys() >= _KEYS:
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


def write(sweep: Store, record: dict[str, Any]) -> None:
    data = json.dumps({"format_version": FORMAT_VERSION} | record).encode() + b"\n"
    for name in (_SPARE, FILE):
        sweep.write(name, data)


def ask_to_stop(sweep: Store, attempt: str) -> None:
    owner(sweep).write(f"stop-{attempt}", b"")


def is_stopping(sweep: Store, attempt: str) -> bool:
    return owner(sweep).exists(f"stop-{attempt}") or not attempts.is_owner(owner(sweep), attempt)
