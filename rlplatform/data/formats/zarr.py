"""The replay buffer of Diffusion Policy and UMI: a zarr group, as a folder or a zip.

`data/NAME` has the rows of all episodes end to end, and `meta/episode_ends` cuts them.
"""

import math
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Literal

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    is_camera,
)
from rlplatform.data.formats.files import MAX_EPISODE_BYTES, MAX_EPISODES, reading

MAX_CHUNK_BYTES = 2**30
MAX_CHUNKS = 10_000_000  # of one array
ENDS = "meta/episode_ends"
_BLOCK_BYTES = 2**21
_HEADERS = (".zarray", "zarr.json")  # of an array, in versions 2 and 3 of the format
_GAP = "lacks chunks, which are read as zeros. Unless they were zeros, copy or download it again"
_UMI_POSE = {"eef_pos": "xyz", "eef_rot_axis_angle": "xyz", "gripper_width": ""}


def open_zarr(path: Path, within: str, stack: ExitStack) -> Dataset:
    """`within` is the group's folder in a zip, with its last slash, or else empty."""
    store = _Store(path, within)
    dataset = Dataset(path, "zarr", store.header(ENDS))
    ends = _episode_ends(cuts := store.array(ENDS))
    stack.callback(store.close)
    arrays, faults = _open_arrays(store, ends[-1] if ends else 0, dataset)
    numbers = {name: array for name, array in arrays.items() if name not in dataset.cameras}
    pose = [] if "action" in arrays else _umi_pose(numbers)
    dataset.states = _usual_states(numbers)
    if pose:
        dataset.joints["action"] = [joint for name in pose for joint in _umi_joints(name)]

    def read(start: int, stop: int) -> Columns:
        columns = {name: array.read(start, stop) for name, array in numbers.items()}
        if pose:  # A hand-held gripper gets no commands. Its action is where it went next.
            poses = np.concatenate([columns[name] for name in pose], axis=1)
            columns["action"] = np.concatenate([poses[1:], poses[-1:]])
        return columns

    def clip(start: int, stop: int, camera: str) -> Clip:
        if camera in faults:
            raise faults[camera]
        array = arrays[camera]
        files, whole = array.files(start, stop)

        def decode() -> Iterator[np.ndarray]:
            return chain.from_iterable(array.pieces(start, stop))

        gaps = () if whole else (_GAP,)
        return Clip(files, stop - start, decode, "array", f"{start}-{stop}", gaps)

    shared = [store.header("data"), *cuts.files(0, len(ends))[0]]
    for index, (start, stop) in enumerate(pairwise([0, *ends])):
        if start == stop:
            dataset.problems.append(Problem(dataset.metadata, "gives it no rows", (index,)))
            continue
        files = list(shared)
        for name, array in numbers.items():
            chunks, whole = array.files(start, stop)
            files += chunks
            if not whole:
                dataset.problems.append(Problem(array.file, _GAP, (index,), name))
        reads = partial(read, start, stop), partial(clip, start, stop)
        episode = RecordedEpisode(index, stop - start, tuple(dict.fromkeys(files)), *reads, start)
        dataset.episodes.append(episode)
    return dataset


class _Store:
    """A folder or a zip, and the files in it."""

    def __init__(self, path: Path, within: str) -> None:
        self.path, self.zipped, self._prefix = path, path.is_file(), within
        self._store: LocalStore | ZipStore
        if not self.zipped:
            self._store = LocalStore(path, read_only=True)
            return
        with reading(path, "a zip"), zipfile.ZipFile(path) as archive:
            inner = (key for key in archive.namelist() if key.startswith(within))
            self._keys = {key.removeprefix(within) for key in inner}
        self._store = ZipStore(path, mode="r")

    def close(self) -> None:
        self._store.close()

    def has(self, key: str) -> bool:
        return key in self._keys if self.zipped else (self.path / key).is_file()

    def file(self, key: str) -> Path:
        return self.path if self.zipped else self.path / key

    def header(self, name: str) -> Path:
        """The file that describes an array or a group."""
        for header in (*_HEADERS, ".zgroup"):
            if self.has(f"{name}/{header}"):
                return self.file(f"{name}/{header}")
        raise Unreadable(
            self.path,
            f"has no header for {name}. Copy it again, with its hidden files such as .zarray",
        )

    def names(self) -> list[str]:
        """The members of `data`, whether or not they have a header."""
        if not self.zipped:
            return sorted(each.name for each in self.path.glob("data/[!.]*") if each.is_dir())
        matches = (re.match(r"data/([^./][^/]*)/", key) for key in self._keys)
        return sorted({match[1] for match in matches if match})

    def array(self, name: str) -> "_Array":
        file = self.header(name)
        version: Literal[2, 3] = 2 if self.has(f"{name}/.zarray") else 3
        opening = partial(zarr.open_array, self._store, path=self._prefix + name, mode="r")
        with reading(file, "a zarr array"), warnings.catch_warnings(action="ignore"):
            try:
                array = opening(zarr_format=version)
            except ValueError as error:
                if "imagecodecs_" not in str(error):
                    raise
                _register_imagecodecs(file)
                array = opening(zarr_format=version)
            return _Array(self, name, array)


class _NeedsImagecodecs(Unreadable):
    pass


def _register_imagecodecs(file: Path) -> None:
    if not find_spec("imagecodecs"):
        raise _NeedsImagecodecs(file, "needs imagecodecs: pip install 'rlplatform[umi]'")
    from imagecodecs.numcodecs import register_codecs

    register_codecs(verbose=False)


class _Array:
    """It keeps its latest rows, so that episodes that share a large chunk decode it once."""

    def __init__(self, store: _Store, name: str, array: zarr.Array) -> None:
        self._store, self._name, self._array = store, name, array
        self.file, self.shape, self.dtype = store.header(name), array.shape, array.dtype
        self._block = lru_cache(1)(self._decode)
        codecs = (*array.filters, *array.compressors)
        if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
            raise Unreadable(self.file, f"has {name} pickled, which could run any code when read")
        if not array.shape or 0 in array.chunks:
            raise Unreadable(self.file, f"has no rows in {name}")
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        sides = array.chunks[0], *map(max, self.shape[1:], array.chunks[1:])
        if math.prod(sides) * self.dtype.itemsize > MAX_CHUNK_BYTES:
            raise Unreadable(self.file, f"has {name} in chunks of over 1 GB, the limit")
        if array.nchunks > MAX_CHUNKS:
            raise Unreadable(self.file, f"has {name} in over {MAX_CHUNKS:,} chunks, the limit")

    def pieces(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Small chunks are read several at a time, and none that lies outside the range."""
        rows = self._array.chunks[0]
        size = rows * max(1, _BLOCK_BYTES // (rows * self._row_bytes))
        end = math.ceil(stop / rows) * rows
        for first in range(start - start % rows, stop, size):
            yield self._block(first, min(first + size, end))[max(start - first, 0) : stop - first]

    def read(self, start: int, stop: int) -> np.ndarray:
        if (stop - start) * self._row_bytes > MAX_EPISODE_BYTES:
            raise Unreadable(self.file, f"has over 2 GB of {self._name} in one episode, the limit")
        return np.concatenate(list(self.pieces(start, stop)))

    def files(self, start: int, stop: int) -> tuple[tuple[Path, ...], bool]:
        """The files that hold some rows, and whether every chunk is there."""
        rows, *sides = self._array.shards or self._array.chunks
        counts = np.ceil(np.divide(self.shape[1:], sides)).astype(int)
        places = product(range(start // rows, math.ceil(stop / rows)), *map(range, counts))
        keys = [f"{self._name}/{self._array.metadata.encode_chunk_key(each)}" for each in places]
        present = [self._store.file(key) for key in keys if self._store.has(key)]
        return tuple(dict.fromkeys([self.file, *present])), len(present) == len(keys)

    def _decode(self, start: int, stop: int) -> np.ndarray:
        with reading(self.file, f"zarr, in the chunks of {self._name}"):
            rows = self._array[start:stop]
        return np.asarray(rows, self.dtype.newbyteorder("="))


def _episode_ends(array: _Array) -> list[int]:
    if len(array.shape) != 1 or array.dtype.kind not in "iu" or array.shape[0] > MAX_EPISODES:
        raise Unreadable(array.file, f"needs up to {MAX_EPISODES:,} whole numbers in {ENDS}")
    if not array.files(0, array.shape[0])[1]:
        raise Unreadable(array.file, f"lacks chunks of {ENDS}. Copy or download it again")
    ends = array.read(0, array.shape[0]).tolist() if array.shape[0] else []
    if any(stop < start for start, stop in pairwise([0, *ends])):
        cause = f"has {ENDS} that fall. Give the row after each episode's last, not its length"
        raise Unreadable(array.file, cause)
    return ends


def _open_arrays(
    store: _Store, rows: int, dataset: Dataset
) -> tuple[dict[str, _Array], dict[str, Unreadable]]:
    """Declare the arrays in `dataset`. Return them, and why each other camera cannot be read."""
    arrays, faults = {}, dict[str, Unreadable]()
    for name in store.names():
        try:
            array = store.array(f"data/{name}")
            if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
                raise Unreadable(array.file, f"holds no numbers in {name}")
            if array.shape[0] < rows:
                cause = f"has {array.shape[0]} rows of {name}, and its episodes end at {rows}"
                raise Unreadable(array.file, cause)
        except _NeedsImagecodecs as error:
            dataset.cameras.append(name)
            faults[name] = error
            continue
        except Unreadable as error:
            dataset.problems.append(Problem(error.file, f"{error.cause}, so it is left out"))
            continue
        if array.shape[0] > rows:
            cause = f"has {array.shape[0] - rows} rows after the last episode, which go unused"
            dataset.problems.append(Problem(array.file, cause, column=name))
        arrays[name], dataset.declared[name] = array, (array.shape[1:], array.dtype.name)
        if is_camera(name, *dataset.declared[name]):
            dataset.cameras.append(name)
    if not arrays:  # Nothing then bounds the rows that `meta/episode_ends` may claim.
        causes = "".join(f". It {problem.cause}" for problem in dataset.problems[:3])
        raise Unreadable(store.path, f"has no arrays that can be read in data{causes}")
    return arrays, faults


def _usual_states(names: Collection[str]) -> list[str] | None:
    """What those projects' policies see. Their buffers also hold what only a simulator knows."""
    robot = [name for name in names if name.startswith("robot") and "_demo_" not in name]
    whole = [name for name in ("state", "obs") if name in names]
    return whole[:1] or robot or None


def _umi_pose(arrays: dict[str, _Array]) -> list[str]:
    """The columns that UMI joins into its action, robot by robot."""
    robots = [name[: -len("eef_pos")] for name in arrays if re.fullmatch(r"robot\d_eef_pos", name)]
    pose = [robot + part for robot in robots for part in _UMI_POSE]
    fits = (name in arrays and arrays[name].shape[1:] == (len(_umi_joints(name)),) for name in pose)
    return pose if all(fits) else []


def _umi_joints(name: str) -> list[str]:
    return [f"{name}.{axis}" for axis in _UMI_POSE[name.partition("_")[2]]] or [name]
