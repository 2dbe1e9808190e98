"""Keeping the cache within its bound, without removing what a live process uses.

A process lists the entries that it uses in a lease, and keeps that lease locked. The system frees
the lock when the process dies, so even a killed run holds nothing back.
"""

import json
import logging
import math
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rlplatform.core.errors import InputError, brief

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
DEFAULT_GB = 50
SPARE_BYTES = 256 * 2**20  # left free on the disk
ELSEWHERE = "Free some space there, or set RLPLATFORM_CACHE to another folder."
_HASH = "[0-9a-f]" * 32


def cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlplatform")
    return Path(os.environ.get("RLPLATFORM_CACHE") or shared).expanduser().absolute()


def entries_folder() -> Path:
    return cache_root() / f"v{FORMAT_VERSION}"


def limit_bytes() -> int:
    text = os.environ.get("RLPLATFORM_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return round(float(text) * 1e9)
    raise InputError(f"RLPLATFORM_CACHE_GB is {brief(text)}. Give a number, such as {DEFAULT_GB}.")


@dataclass
class _Lease:
    blocks: int = 0  # how many `holding` blocks are open in this process
    folders: set[Path] = field(default_factory=set)
    lock: BaseFileLock | None = None
    warned: bool = False


_lease, _threads = _Lease(), threading.RLock()


@contextmanager
def holding() -> Iterator[None]:
    """Keep every entry that is used in the block from being removed, until the outermost ends."""
    with _threads:
        _lease.blocks += 1
    try:
        yield
    finally:
        with _threads:
            _lease.blocks -= 1
            if not _lease.blocks:
                _release()


def hold(folder: Path) -> None:
    """Note that this process uses an entry. Call it before checking that the entry is there."""
    with _threads:
        if not _lease.blocks or folder in _lease.folders:
            return
        limit_bytes()  # A mistake in it is reported now, and not when the run ends.
        _lease.folders.add(folder)
        with suppress(OSError), _no_removals():  # The cache may be read-only.
            if not _lease.lock:
                file = entries_folder() / "leases" / f"{secrets.token_hex(8)}.lock"
                (lock := FileLock(file, thread_local=False)).acquire()
                _lease.lock = lock
            with Path(_lease.lock.lock_file).with_suffix(".txt").open("a") as names:
                names.write(f"{folder.name}\n")
            os.utime(folder)


def _release() -> None:
    try:
        for folder in _lease.folders:
            with suppress(OSError):
                os.utime(folder)
        if _lease.lock:  # Its own entries stay even so, for the run to be continued.
            make_room(0)
    finally:
        if _lease.lock:
            _lease.lock.release()
        _lease.folders, _lease.lock, _lease.warned = set(), None, False


@dataclass(frozen=True)
class Item:
    """An entry, an unfinished entry, a downloaded dataset, or the hashes of files."""

    folder: Path
    bytes: int
    used: float  # when it was last used, in seconds since the epoch
    in_use: bool

    @property
    def name(self) -> str:
        return self.folder.stem

    def about(self) -> str:
        if self.name == "digests":
            return "hashes of files"
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads((self.folder / "entry.json").read_bytes())["about"])
        held = [*self.folder.glob("*.npy"), *self.folder.glob("files/*")]
        names = ", ".join(sorted(path.stem for path in held))
        return f"unfinished {names}" if self.folder.suffix else names


def items() -> list[Item]:
    """What the cache holds, the least recently used first."""
    patterns = _HASH, f"{_HASH}.partial", f"downloads/{_HASH}", "digests"
    folders = [folder for pattern in patterns for folder in entries_folder().glob(pattern)]
    held, found = set(), []
    if folders:
        with suppress(OSError), _no_removals():
            held = _held()
    for folder in folders:
        with suppress(OSError):  # Another process may have just removed or finished it.
            found.append(Item(folder, _size(folder), folder.stat().st_mtime, folder.stem in held))
    return sorted(found, key=lambda item: (item.used, item.name))


def remove(candidates: Sequence[Item], enough: float = math.inf) -> list[Item]:
    """Remove those that nothing uses, in order, until `enough` bytes are freed. Return them."""
    trash, removed = entries_folder() / "trash", []
    with _no_removals():
        held = _held()
        trash.mkdir(exist_ok=True)
        for item in candidates:
            if enough > 0 and item.name not in held:
                with suppress(OSError):  # It is gone already, or is another user's.
                    item.folder.rename(trash / secrets.token_hex(8))
                    removed.append(item)
                    enough -= item.bytes
                    item.folder.with_suffix(".lock").unlink()
    for folder in trash.iterdir():
        shutil.rmtree(folder, ignore_errors=True)
    return removed


def make_room(needed: int) -> None:
    """Remove the least recently used entries until `needed` more bytes fit the bound and disk."""
    with suppress(OSError):
        found, limit = items(), limit_bytes()
        total = total_bytes(found) + needed
        excess = max(total - limit, needed and needed + SPARE_BYTES - _free_bytes())
        removed = remove(found, excess) if excess > 0 else []
        if removed:
            message = "Removed %.3g GB from the cache, of what was used least recently."
            log.info(message, total_bytes(removed) / 1e9)
        if (total := total - total_bytes(removed)) > limit and not _lease.warned:
            _lease.warned = True
            log.warning(
                f"The data in use takes {total / 1e9:.3g} GB of the cache, whose bound is "
                f"{limit / 1e9:.3g} GB. It stays until other data needs the room. To keep it "
                "longer, raise RLPLATFORM_CACHE_GB."
            )


def require_free_bytes(needed: int, taken: int = 0, advice: str = "") -> None:
    """Refuse what would not fit on the disk, even if every unused entry were removed."""
    if not needed or needed + SPARE_BYTES <= (free := _free_bytes() + taken):
        return
    if needed + SPARE_BYTES > free + total_bytes(item for item in items() if not item.in_use):
        raise InputError(
            f"Caching the dataset takes {(needed + SPARE_BYTES) / 1e9:.2f} GB, and {cache_root()} "
            f"has {free / 1e9:.2f} GB free. {ELSEWHERE}{advice}"
        )


def total_bytes(found: Iterable[Item]) -> int:
    return sum(item.bytes for item in found)


def _free_bytes() -> int:
    nearest = next(each for each in [cache_root(), *cache_root().parents] if each.exists())
    return shutil.disk_usage(nearest).free


def _size(folder: Path) -> int:
    """Its bytes on the disk, where even the smallest file takes a block."""
    found = (Path(parent, name).lstat() for parent, _, names in os.walk(folder) for name in names)
    return sum(max(status.st_size, 512 * status.st_blocks) for status in found)


def _no_removals() -> BaseFileLock:
    """The lock under which leases are read and written, and entries are removed."""
    (entries_folder() / "leases").mkdir(parents=True, exist_ok=True)
    return FileLock(entries_folder() / "leases.lock")


def _held() -> set[str]:
    """The names in every live lease. Those of processes that have ended are deleted."""
    names: set[str] = set()
    for lease in entries_folder().glob("leases/*.txt"):
        lock = lease.with_suffix(".lock")
        try:
            with FileLock(lock, timeout=0):
                lease.unlink()
            lock.unlink(missing_ok=True)
        except (Timeout, PermissionError):
            names.update(lease.read_text().split())
    return names
