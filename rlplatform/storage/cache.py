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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from rlplatform.core.errors import InputError
from rlplatform.storage import eviction
from rlplatform.storage.eviction import FORMAT_VERSION, cache_root, entries_folder

if TYPE_CHECKING:
    from rlplatform.storage.parts import PartedEntry, Parts

log = logging.getLogger(__name__)
Layout = Mapping[str, tuple[tuple[int, ...], str]]  # each array's shape and dtype
Append = Callable[[str, np.ndarray], None]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Hash a file's content. The hash is cached until the file's size or times change."""
    status = path.stat()
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = entries_folder() / "digests" / digest(identity)
    eviction.hold(note.parent)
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
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(file).acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process, which is caching the same data.")
        return FileLock(file).acquire()


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise InputError(
            f"Cannot write the cache in {cache_root()}: {reason}. {eviction.ELSEWHERE}"
        ) from None


class Entry:
    def __init__(
        self,
        key: Mapping[str, Any],
        layout: Layout,
        fill: Callable[[Append], None],
        about: str = "",
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        """`fill` appends every array's rows, in order. A first axis of 0 takes any number.

        `about` is shown by `rlplatform data cache`. `notes` are JSON files to write after `fill`.
        """
        self.key, self.layout, self._fill = key, layout, fill
        self._about, self._notes = about or ", ".join(layout), notes or {}
        self.folder = entries_folder() / digest([key, layout])
        eviction.hold(self.folder)

    @property
    def bytes_needed(self) -> int:
        sizes = (math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self.layout.values())
        return 0 if self.is_complete() else sum(sizes)

    def is_complete(self) -> bool:
        return is_complete(self.folder)

    def build(self) -> None:
        """Build the entry, unless it is already complete."""
        with eviction.holding():
            eviction.hold(self.folder)
            if self.is_complete():
                return
            partial = self.folder.with_suffix(".partial")
            with writing(), locked(self.folder.with_suffix(".lock")):
                if self.is_complete():
                    return
                for leftover in (partial, self.folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                if needed := self.bytes_needed:
                    eviction.make_room(needed)
                try:
                    self._write(partial)
                    partial.rename(self.folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)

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
        record = {"format_version": FORMAT_VERSION, "about": self._about, "key": self.key}
        for name, note in {**self._notes, "entry.json": record | {"files": _files(folder)}}.items():
            (folder / name).write_text(json.dumps(note, indent=1))


def is_complete(folder: Path) -> bool:
    try:
        return json.loads((folder / "entry.json").read_bytes())["files"] == _files(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def load(source: "Path | Parts") -> dict[str, np.ndarray]:
    """An entry's arrays, mapped and read-only."""
    if not isinstance(source, Path):
        return {source.array: source.load()}
    files = sorted(source.glob("*.npy"))
    if not files:
        raise InputError(f"The cache entry {source} is gone. Repeat the command to make it again.")
    return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}


def require_space(entries: "Sequence[Entry | PartedEntry]") -> None:
    # A build that was killed, or is under way, already holds some of the space needed.
    begun = (file for e in entries for file in e.folder.with_suffix(".partial").glob("*"))
    taken = 0
    with suppress(OSError):
        taken = sum(file.stat().st_size for file in begun)
    advice = (
        " Smaller pictures (model.image_size), dataset.stride and dataset.episodes need less. So "
        "does dataset.cache=compressed, if a recording's pictures are not compressed yet."
    )
    eviction.require_free_bytes(sum(entry.bytes_needed for entry in entries), taken, advice)


def _files(folder: Path) -> dict[str, list[int]]:
    found = {file.stem: file.stat() for file in folder.glob("*.npy")}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def _write_header(file: BinaryIO, shape: tuple[int, ...], kind: str) -> None:
    header = {"descr": np.dtype(kind).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _return_freed_memory() -> None:
    """Trim glibc's heap, which frame-sized buffers fragment until it grows with the dataset."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
