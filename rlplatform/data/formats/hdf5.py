"""Reading HDF5 files safely, whatever their layout."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import numpy as np

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import MAX_EPISODE_BYTES, decode_picture, reading

MAX_NESTING = 16
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n")


def open_hdf5(path: Path, stack: ExitStack) -> h5py.File:
    with reading(path, "HDF5"):
        return stack.enter_context(h5py.File(path, "r", locking=False))


def layout_of(path: Path) -> str | None:
    """Whose layout a file has, by the names at its top. None if it is damaged or unknown."""
    with suppress(Unreadable), reading(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        names = set(file)
        if {"observations", "actions"} <= names:
            return "d4rl"
        if {"observations", "action"} <= names:
            return "aloha"
        if any(name.startswith("traj_") for name in names):
            return "maniskill"
        data = child(file, "data", path) if "data" in names else None
        if isinstance(data, h5py.Group) and any(name.startswith("demo_") for name in data):
            return "libero" if "problem_info" in data.attrs else "robomimic"
    return None


def child(group: h5py.Group, name: str, file: Path) -> h5py.Group | h5py.Dataset:
    """Return a member of a group, refusing each of HDF5's ways to point into another file."""
    if isinstance(group.get(name, getlink=True), h5py.HardLink):
        item = group[name]
        if not (isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)):
            return item
    raise Unreadable(
        file, f"has {name} as a link, which could lead outside it. Copy the data into the file"
    )


def arrays_in(group: h5py.Group, file: Path, prefix: str = "") -> dict[str, h5py.Dataset]:
    """Every array with rows, by a name such as `infos/success`."""
    if prefix.count("/") > MAX_NESTING:
        raise Unreadable(file, f"nests groups more than {MAX_NESTING} deep, the limit")
    found: dict[str, h5py.Dataset] = {}
    for name in group:
        item = child(group, name, file)
        if isinstance(item, h5py.Group):
            found |= arrays_in(item, file, f"{prefix}{name}/")
        elif isinstance(item, h5py.Dataset) and item.shape and 0 not in item.shape[1:]:
            found[prefix + name] = item
    return found


def read_rows(array: h5py.Dataset, start: int, stop: int, file: Path) -> np.ndarray:
    if (stop - start) * math.prod(array.shape[1:]) * array.dtype.itemsize > MAX_EPISODE_BYTES:
        raise Unreadable(file, f"has over 2 GB of {array.name} in one episode, the limit")
    with reading(file, "HDF5"):
        return array[start:stop]


def each_row(array: h5py.Dataset, start: int, stop: int, file: Path) -> Iterator[np.ndarray]:
    for first in range(start, stop, 64):
        yield from read_rows(array, first, min(first + 64, stop), file)


def is_encoded(array: h5py.Dataset, file: Path) -> bool:
    """Whether its rows are JPEG or PNG files, as bytes of any length or padded to one length."""
    as_bytes = array.dtype.kind in "OSV" and array.ndim == 1
    if not (len(array) and (as_bytes or (array.dtype == np.uint8 and array.ndim == 2))):
        return False
    first = read_rows(array, 0, 1, file)[0]
    data = first.tobytes() if isinstance(first, np.ndarray | np.void) else first
    return isinstance(data, bytes) and len(data) > 64 and data.startswith(_SIGNATURES)


def each_picture(array: h5py.Dataset, start: int, stop: int, file: Path) -> Iterator[np.ndarray]:
    """The rows of a camera, which are decoded unless they are arrays of pixels already."""
    for row in each_row(array, start, stop, file):
        yield row if array.ndim > 2 else decode_picture(bytes(row), file, keep_channels=True)
