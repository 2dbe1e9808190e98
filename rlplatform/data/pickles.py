"""Pickles of NumPy arrays, read without running anything that they name.

The few names that NumPy's pickles use are answered by stand-ins that only keep their arguments.
Even NumPy's own constructors would let a crafted file forge pointers.
"""

import io
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.errors import brief
from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import read_bytes, reading

MAX_BYTES = 2 * 2**30


def read_numpy(path: Path) -> Any:
    """A `.npy` file or a bare pickle. Arrays inside a container are opened by `as_array`."""
    with reading(path, "NumPy data"):
        file = io.BytesIO(data := read_bytes(path, MAX_BYTES))
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            return _Restricted(file, path).load()
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        if not dtype.hasobject:
            return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")
        objects = _Restricted(file, path).load().content
        return objects[0] if shape == () else objects


def as_array(value: Any) -> np.ndarray:
    """The numbers of an array or a list that `read_numpy` gave. Raises `ValueError` for others."""
    if isinstance(value, _Array):
        value = value.open()
    if isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value):
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise ValueError(f"{type(value).__name__.lstrip('_')} is not an array of numbers")
    return value


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def open(self) -> np.dtype:
        if not re.fullmatch(r"[<>|=][biufU][0-9]{1,6}", self.order + self.code):
            raise ValueError(f"it has the type {brief(self.code)}")
        return np.dtype(self.order + self.code)


class _Array:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.kind, self.fortran, self.content = state[-4:]

    def open(self) -> Any:
        if isinstance(self.content, list):
            return self.content
        raw = _bytes(self.content) if isinstance(self.content, str) else self.content
        flat = np.frombuffer(raw, self.kind.open())
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def _scalar(kind: _Type, raw: bytes | str) -> Any:
    return np.frombuffer(_bytes(raw) if isinstance(raw, str) else raw, kind.open())[0].item()


def _from_buffer(raw: bytes, kind: _Type, shape: tuple[int, ...], order: str) -> _Array:
    (array := _Array()).__setstate__((shape, kind, order == "F", raw))
    return array


def _bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Type,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,  # protocol 5
    "_codecs.encode": _bytes,  # protocol 2
    "__builtin__.bytes": _bytes,
}


# Python's implementation, as the one in C allocates whatever size a damaged file names.
class _Restricted(pickle._Unpickler):
    def __init__(self, file: io.BytesIO, path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if not (stand_in := _STAND_INS.get(full.replace("numpy._core.", "numpy.core."))):
            raise Unreadable(
                self._path, f"is a pickle that calls {brief(full)}, and only NumPy arrays are read"
            )
        return lambda *arguments: stand_in(*arguments)  # The file can alter only this lambda.
