"""Who owns a run. Each start claims the next attempt, and the highest attempt is the owner.

This needs no lock and no create-only write, so it holds on an object store too.
"""

import logging
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rlplatform.core.errors import InputError
from rlplatform.runs.checkpoint import FORMAT_VERSION, check_version
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 60.0
_FILE = re.compile(r"\d+-[0-9a-f]+\.json")

Record = dict[str, Any]


class Busy(InputError):
    """Another process is training the run."""


class Superseded(InputError):
    """Another process has claimed the run, so this one must write no more."""


def ids(run: Store) -> list[str]:
    """The run's attempts, oldest first."""
    found = [name.removesuffix(".json") for name in run.names("attempts") if _FILE.fullmatch(name)]
    return sorted(found, key=lambda name: (_number(name), name))


def is_owner(run: Store, attempt: str) -> bool:
    return ids(run)[-1:] == [attempt]


def first_id(record: Record) -> str:
    """The id under which this attempt's process first claimed the run, before any restarts."""
    return record.get("renews") or record["id"]


def require_ownership(run: Store, attempt: str) -> None:
    if not is_owner(run, attempt):
        raise _superseded(run)


def records(run: Store) -> list[Record]:
    """The attempts' records, oldest first, without any that are damaged."""
    found = []
    for name in ids(run):
        record = run.read_json(f"attempts/{name}.json") or {}
        check_version(record, run.path(f"attempts/{name}.json"))
        if {"id", "status", "config", "process"} <= record.keys():
            found.append(record)
    return found


def save(run: Store, record: Record) -> None:
    run.write_json(f"attempts/{record['id']}.json", record)


def is_live(run: Store, record: Record) -> bool:
    if record["status"] != "running":
        return False
    if record["process"]["machine"] != _machine():
        return time.time() - _heartbeat(run, record) < STALE_SECONDS
    if _end_marker(record).exists():
        return False
    try:
        process = psutil.Process(record["process"]["pid"])
        # A process that started after the attempt did has merely been given the same pid.
        reused = process.create_time() > record["started"] + 2
        return not reused and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def refuse_if_live(run: Store, record: Record, shown: Store | None = None) -> None:
    """Return once the attempt is known to be dead, and refuse if it is seen to be alive."""
    process = record["process"]
    if process["machine"] == _machine():
        wait_seconds = 1.0  # A process that was just killed takes a moment to go.
    else:
        wait_seconds = STALE_SECONDS
        if is_live(run, record):
            log.info("This run was last on %s. Waiting to see if it still is.", process["host"])
    deadline, beat = time.monotonic() + wait_seconds, _heartbeat(run, record)
    while is_live(run, record):
        beating = _heartbeat(run, record) != beat
        if not beating and time.monotonic() < deadline:
            time.sleep(0.1)
        elif beating or process["machine"] == _machine():
            raise Busy(
                f"{(shown or run).root} is being trained by process {process['pid']} on "
                f"{process['host']}. Wait for it or stop it, or use another name."
            )
        else:
            return  # Its heartbeat only looks recent because its clock is ahead of ours.


class Attempt:
    """This process's claim on a run, kept alive by a heartbeat until `end`."""

    def __init__(self, run: Store, seen: list[str], fields: Record) -> None:
        """Claim the attempt after those in `seen`, which the caller found to be dead."""
        self._run, self._lock = run, threading.Lock()
        if ids(run) != seen:
            raise _superseded(run)
        self._claim(_number(seen[-1]) + 1 if seen else 1, fields)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def require_ownership(self) -> None:
        with self._lock:
            require_ownership(self._run, self.id)

    def renew(self, error: str) -> None:
        """Continue as the next attempt, so that a worker presumed dead can no longer write."""
        with self._lock:
            require_ownership(self._run, self.id)
            old = self.record
            self._claim(_number(self.id) + 1, old | {"changes": [], "renews": first_id(old)})
        save(self._run, old | {"status": "failed", "ended": time.time(), "error": error})
        self._run.delete(f"attempts/{old['id']}.heartbeat")

    def update(self, **fields: Any) -> None:
        self.record |= fields
        save(self._run, self.record)

    def end(self, status: str, **fields: Any) -> None:
        self._ended.set()
        self._thread.join()
        try:
            self._run.delete(f"attempts/{self.id}.heartbeat")
            self.update(status=status, ended=time.time(), **fields)
        except OSError:
            _end_marker(self.record).touch()
            raise

    def _claim(self, number: int, fields: Record) -> None:
        name = f"{number:04d}-{secrets.token_hex(3)}"
        process = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        own: Record = {"format_version": FORMAT_VERSION, "id": name, "status": "running"}
        own |= {"started": time.time(), "process": process}
        save(self._run, record := own | fields | own)
        time.sleep(0.05)  # Of two processes that claim together, each should see the other.
        if not is_owner(self._run, name):
            self._run.delete(f"attempts/{name}.json")
            raise _superseded(self._run)
        self.id, self.record = name, record

    def _beat(self) -> None:
        run = self._run.with_retries(0)
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # The next beat may get through.
                run.write_json(f"attempts/{self.id}.heartbeat", {"time": time.time()})


def _end_marker(record: Record) -> Path:
    """A local file that marks an attempt as ended, if the storage failed but the process lives."""
    return Path(tempfile.gettempdir(), f"rlplatform-ended-{record['id']}-{record['started']}")


def _superseded(run: Store) -> Superseded:
    return Superseded(
        f"Another process has claimed {run.root}, or the folder was removed, so this one stops. "
        "Use another name to train both."
    )


def _number(attempt: str) -> int:
    return int(attempt.partition("-")[0])


def _heartbeat(run: Store, record: Record) -> float:
    beat = run.read_json(f"attempts/{record['id']}.heartbeat") or {}
    return beat.get("time") or record["started"]


def _machine() -> str:
    """An id that two processes share only if one can look the other up by its pid."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()
