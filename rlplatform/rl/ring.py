"""Replay's columns. They take memory as they fill, and pictures beyond a limit go to disk."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from rlplatform.core import machine
from rlplatform.core.errors import Failure
from rlplatform.data.dataset import Columns
from rlplatform.rl.replay_config import ReplayConfig
from rlplatform.storage.eviction import cache_root

_HUGE_BYTES = 4 * 2**20  # the least for which NumPy asks for huge pages


@dataclass(frozen=True)
class PictureSpace:
    """Where pictures may go."""

    memory: int  # bytes
    folder: Path  # for when there are more

    @classmethod
    def of(cls, config: ReplayConfig) -> Self:
        """By default, most of the memory is left to the operating system, to cache the disk in."""
        gigabytes = config.memory_gb
        memory = machine.memory() // 4 if gigabytes is None else round(gigabytes * 1e9)
        return cls(memory, Path(config.folder or cache_root()).expanduser().absolute())


class Ring:
    """Columns of equal length, in which row r is at slot r % capacity."""

    def __init__(self, capacity: int, space: PictureSpace | None) -> None:
        """With no `space`, everything stays in memory."""
        self.capacity, self._space = capacity, space
        self.size = 0  # slots that it has room for
        self.columns: Columns = {}
        self._files: dict[str, _MappedFile] = {}

    def take(self, key: str, rows: np.ndarray) -> np.ndarray:
        slots = rows % self.capacity
        if key in self._files:
            self._files[key].prefetch(slots)
        return self.columns[key].take(slots, axis=0)

    def put(self, start: int, rows: Columns) -> None:
        """Store consecutive rows, over the oldest."""
        if not self.columns:
            self.columns = {key: np.zeros((0, *x.shape[1:]), x.dtype) for key, x in rows.items()}
        end = start + len(next(iter(rows.values())))
        if self.size < min(end, self.capacity):
            self._grow(min(end + end // 8, self.capacity))
        row = max(start, end - self.capacity)
        while row < end:  # twice, if they go round
            slot = row % self.capacity
            count = min(end - row, self.capacity - slot)
            for key, values in rows.items():
                if key in self._files:
                    self._files[key].write(slot, values[row - start :][:count])
                else:
                    self.columns[key][slot : slot + count] = values[row - start :][:count]
            row += count

    def close(self) -> None:
        """Give the disk's space back now, and not when this object is collected."""
        for key in self._files:
            del self.columns[key]
        self._files.clear()

    def _grow(self, size: int) -> None:
        pictures = {key: x for key, x in self.columns.items() if x.ndim == 4}
        needed = size * sum(map(row_bytes, pictures.values()))
        if self._space and needed > self._space.memory and not self._files:
            self._files = {key: _MappedFile(self._space.folder, x) for key, x in pictures.items()}
        for key, column in self.columns.items():
            if key in self._files:
                self.columns[key] = self._files[key].resized(size)
            else:
                self.columns[key] = enlarged(column, size)
        self.size = size


def enlarged(array: np.ndarray, rows: int) -> np.ndarray:
    """The array, followed by zeros. No view of the old one may be in use.

    NumPy puts a new array on huge pages, where random reads are faster. An array that would be
    costly to hold twice grows in place instead.
    """
    shape = (rows, *array.shape[1:])
    if rows * row_bytes(array) < _HUGE_BYTES or array.nbytes > machine.memory() // 16:
        array.resize(shape, refcheck=False)
        return array
    larger = np.zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger


def row_bytes(column: np.ndarray) -> int:
    return math.prod(column.shape[1:]) * column.itemsize


class _MappedFile:
    """A column in a file that has no name, and so vanishes however the process ends.

    It is read through a memory map. It is written with plain writes, because a full disk crashes
    a process that writes to a map.
    """

    def __init__(self, folder: Path, held: np.ndarray) -> None:
        self._folder, self._row_bytes = folder, row_bytes(held)
        self._shape, self._dtype = held.shape[1:], held.dtype
        with self._writing():
            if machine.is_in_memory(folder):
                raise OSError("that folder is itself in memory")
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.write(0, held)

    def resized(self, rows: int) -> np.ndarray:
        with self._writing():
            os.ftruncate(self._descriptor, rows * self._row_bytes)
            self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_RANDOM)  # Reading ahead would push out pages that are in use.
        return np.frombuffer(self._map, self._dtype).reshape(rows, *self._shape)

    def write(self, slot: int, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        with self._writing():
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], slot * self._row_bytes + done)

    def prefetch(self, slots: np.ndarray) -> None:
        """Ask the disk for all these rows at once. Reading them would ask for a page at a time."""
        for start in (np.unique(slots) * self._row_bytes).tolist():
            before = start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_WILLNEED, start - before, before + self._row_bytes)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(
                f"Cannot keep replay's pictures in {self._folder}: {error.strerror or error}. Set "
                "replay.folder to a disk with room, or raise replay.memory_gb. Then repeat the "
                "command to go on from the last checkpoint."
            ) from None
