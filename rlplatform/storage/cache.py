"""Arrays that are slow to make, kept on disk and mapped into memory.

An entry is a folder named by a hash of its inputs. It is built under a lock with a temporary name
and then renamed, so an entry that exists is complete.
"""

import ctypes
import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from rlplatform.core.errors import InputError

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
SPARE_BYTES = 256 * 2**20  # left free on the disk
Layout = Mapping[str, tuple[tuple[int, ...], str]]  # each array's shape and dtype
Append = Callable[[str, np.ndarray], None]


def cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlplatform")
    return Path(os.environ.get("RLPLATFORM_CACHE") or shared).expanduser().absolute()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Hash a file's content. The hash is cached until the file's size or times change."""
    status = path.stat()
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_root() / f"v{FORMAT_VERSION}" / "digests" / digest(identity)
    with suppress(OSError, ValueError):
        if len(known := note.read_text("ascii")) == 64:
            return known
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def locked(file: Path) -> AbstractContextManager[object]:
    """Acquire a file lock for a `with` block, and say so if that means waiting."""
    try:
        return FileLock(file).acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process, which is caching the same data.")
        return FileLock(file).acquire()


class Entry:
    def __init__(
        self, key: Mapping[str, Any], layout: Layout, fill: Callable[[Append], None]
    ) -> None:
        """`fill` appends every array's rows, in order. A first axis of 0 takes any number."""
        self.key, self.layout, self._fill = key, layout, fill
        self.folder = cache_root() / f"v{FORMAT_VERSION}" / digest([key, layout])

    @property
    def bytes_needed(self) -> int:
        sizes = (math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self.layout.values())
        return 0 if self.is_complete() else sum(sizes)

    def is_complete(self) -> bool:
        try:
            return json.loads((self.folder / "entry.json").read_bytes())["files"] == self._files()
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def build(self) -> None:
        """Build the entry, unless it is already complete."""
        if self.is_complete():
            return
        partial = self.folder.with_suffix(".partial")
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.folder.with_suffix(".lock")):
                if self.is_complete():
                    return
                for leftover in (partial, self.folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                try:
                    self._write(partial)
                    partial.rename(self.folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise InputError(
                f"Cannot write the cache in {cache_root()}: {error.strerror or error}. {_ELSEWHERE}"
            ) from None

    def _write(self, folder: Path) -> None:
        """Use plain writes, because a full disk crashes a process that writes to a memory map."""
        folder.mkdir()
        written, appends = dict.fromkeys(self.layout, 0), count(1)
        with ExitStack() as stack:
            files: dict[str, BinaryIO] = {}
            for name, (shape, kind) in self.layout.items():
                files[name] = stack.enter_context((folder / f"{name}.npy").open("wb"))
                _write_header(files[name], shape, kind)

            def append(name: str, rows: np.ndarray) -> None:
                assert rows.shape[1:] == self.layout[name][0][1:]
                files[name].write(np.ascontiguousarray(rows, self.layout[name][1]).data)
                written[name] += len(rows)
                if next(appends) % 64 == 0:
                    _return_freed_memory()

            self._fill(append)
            for name, file in files.items():
                shape, kind = self.layout[name]
                assert shape[0] in (0, written[name])
                file.seek(0)  # NumPy pads a header so that the first axis can grow in place.
                _write_header(file, (written[name], *shape[1:]), kind)
                file.flush()
                os.fsync(file.fileno())
        record = {"format_version": FORMAT_VERSION, "key": self.key, "files": self._files(folder)}
        (folder / "entry.json").write_text(json.dumps(record, indent=1))

    def _files(self, folder: Path | None = None) -> dict[str, list[int]]:
        found = {name: ((folder or self.folder) / f"{name}.npy").stat() for name in self.layout}
        return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def load(folder: Path) -> dict[str, np.ndarray]:
    """An entry's arrays, mapped and read-only."""
    files = sorted(folder.glob("*.npy"))
    if not files:
        raise InputError(f"The cache entry {folder} is gone. Repeat the command to make it again.")
    return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}


def require_space(entries: list[Entry]) -> None:
    # A build that was killed, or is under way, already holds some of the space needed.
    begun = (file for e in entries for file in e.folder.with_suffix(".partial").glob("*"))
    taken = 0
    with suppress(OSError):
        taken = sum(file.stat().st_size for file in begun)
    advice = " Smaller pictures (model.image_size), dataset.stride and dataset.episodes need less."
    require_free_bytes(sum(entry.bytes_needed for entry in entries), taken, advice)


def require_free_bytes(needed: int, taken: int = 0, advice: str = "") -> None:
    nearest = next(each for each in [cache_root(), *cache_root().parents] if each.exists())
    free = shutil.disk_usage(nearest).free + taken
    if needed and needed + SPARE_BYTES > free:
        raise InputError(
            f"Caching the dataset takes {(needed + SPARE_BYTES) / 1e9:.2f} GB, and {cache_root()} "
            f"has {free / 1e9:.2f} GB free. {_ELSEWHERE}{advice}"
        )


def _write_header(file: BinaryIO, shape: tuple[int, ...], kind: str) -> None:
    header = {"descr": np.dtype(kind).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _return_freed_memory() -> None:
    """Trim glibc's heap, which frame-sized buffers fragment until it grows with the dataset."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


_ELSEWHERE = "Free some space there, or set RLPLATFORM_CACHE to another folder."
