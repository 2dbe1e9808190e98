"""Reading rows of a cached array without mapping it, as a mapped page stays in the process."""

import math
import os
import weakref
from pathlib import Path

import numpy as np

from rlplatform.core.errors import InputError

DAMAGED = "The cache is damaged. Run `rlplatform data cache --clear`."


class ArrayFile:
    """An `.npy` file, which any number of threads may read at once."""

    def __init__(self, file: Path) -> None:
        header = np.load(file, mmap_mode="r")
        self.shape, self.dtype, self._offset = header.shape, header.dtype, header.offset
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the rows from `start` on, and return it."""
        position = self._offset + start * self._row_bytes
        if os.preadv(self._descriptor, [out.data], position) < out.nbytes:
            raise InputError(DAMAGED)
        return out

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        assert axis == 0
        values = np.empty((rows.size, *self.shape[1:]), self.dtype)
        for at, row in enumerate(rows.ravel().tolist()):
            self.read(row, values[at : at + 1])
        return values.reshape(*rows.shape, *self.shape[1:])
