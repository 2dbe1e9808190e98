"""Minari, as one HDF5 file or as a folder of Arrow or Parquet for each episode."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlplatform.core.errors import brief
from rlplatform.core.spaces import declared_range
from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    is_camera,
)
from rlplatform.data.formats import hdf5, tables
from rlplatform.data.formats.files import MAX_EPISODES, decode_picture, read_json, reading

_PADDED = ("actions", "rewards", "terminations", "truncations")  # Tables give these an extra row.


def open_minari(folder: Path, stack: ExitStack) -> Dataset:
    """`folder` is the dataset's `data`."""
    file = folder / "metadata.json"
    meta = read_json(file)
    kind = meta.get("data_format", "hdf5")
    if kind not in ("hdf5", "arrow", "parquet"):
        raise Unreadable(file, f"has the data_format {brief(kind)}. Use hdf5, arrow or parquet")
    dataset = Dataset(folder.parent, f"minari-{kind}", file)
    with reading(file, "Minari's description of spaces"):
        for name in ("observation", "action"):
            if space := meta.get(f"{name}_space"):
                _declare(dataset, f"{name}s", _unpacked(space))
    if kind == "hdf5":
        _find_in_hdf5(dataset, folder / "main_data.hdf5", stack)
    else:
        _find_in_tables(dataset, folder, kind)
    dataset.episodes.sort(key=lambda episode: episode.index)
    dataset.problems += _check_metadata(dataset, meta)
    return dataset


def _unpacked(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _declare(dataset: Dataset, name: str, space: dict[str, Any]) -> None:
    kind = space["type"]
    if kind in ("Dict", "Tuple"):
        parts = space["subspaces"]
        for key, part in parts.items() if kind == "Dict" else enumerate(parts):
            _declare(dataset, f"{name}/{key}", _unpacked(part))
    elif kind == "Box":
        shape, dtype = tuple(map(int, space["shape"])), str(space["dtype"])
        dataset.declared[name] = shape, dtype
        if name == "actions":
            low, high = (np.ravel(space[key]).astype(float).tolist() for key in ("low", "high"))
            dataset.action_bounds = low, high
        elif is_camera(name, shape, dtype):
            dataset.cameras.append(name)
            if ends := declared_range(
                dtype, float(np.min(space["low"])), float(np.max(space["high"]))
            ):
                dataset.ranges[name] = ends
    elif name.startswith("actions"):
        dataset.discrete = True
    elif kind == "Discrete":
        first = int(space.get("start", 0))
        dataset.categories[name] = first, first + int(space["n"]) - 1


def _find_in_hdf5(dataset: Dataset, file: Path, stack: ExitStack) -> None:
    handle, cameras = hdf5.open_hdf5(file, stack), dataset.cameras

    @lru_cache(1)
    def arrays(group: str) -> dict[str, Any]:
        with reading(file, "HDF5"):
            found = hdf5.arrays_in(hdf5.child(handle, group, file), file)
        return {name.replace("/_index_", "/"): array for name, array in found.items()}

    def read(group: str) -> Columns:
        return {
            name: hdf5.read_rows(array, 0, len(array), file)
            for name, array in arrays(group).items()
            if array.dtype.kind in "biuf" and name not in cameras
        }

    def clip(group: str, camera: str) -> Clip:
        if (array := arrays(group).get(camera)) is None:
            raise Unreadable(file, "has no pictures for this camera")
        shape, dtype = dataset.declared[camera]
        as_bytes = array.dtype.kind in "OSV" or array.dtype == np.uint8
        encoded = as_bytes and array.ndim < 1 + len(shape)

        def decode() -> Iterator[np.ndarray]:
            for row in hdf5.each_row(array, 0, len(array), file):
                yield _picture(bytes(row) if encoded else row, shape, dtype, file)

        return Clip((file,), len(array), decode, "image" if encoded else "array")

    with reading(file, "HDF5"):
        groups = [name for name in handle if re.fullmatch(r"episode_[0-9]{1,18}", name)]
    for group in groups:
        index = int(group.removeprefix("episode_"))
        try:
            frames = _frames({name: len(array) for name, array in arrays(group).items()}, file)
            reads = partial(read, group), partial(clip, group)
            dataset.episodes.append(RecordedEpisode(index, frames, (file,), *reads))
        except Unreadable as error:
            dataset.problems.append(Problem(error.file, error.cause, (index,), blocking=True))


def _find_in_tables(dataset: Dataset, folder: Path, kind: str) -> None:
    cameras = dataset.cameras

    @lru_cache(1)
    def table(files: tuple[Path, ...]) -> pa.Table:
        parts = []
        for file in files:
            with reading(file, kind):
                reader = pa.ipc.open_file(pa.memory_map(str(file))) if kind == "arrow" else None
                parts.append(reader.read_all() if reader else tables.open_parquet(file).read())
                parts[-1].validate(full=True)
        with reading(files[0], kind):
            return pa.Table.from_pydict(dict(_leaves(pa.concat_tables(parts))))

    def read(files: tuple[Path, ...]) -> Columns:
        columns = {}
        for name in table(files).column_names:
            column = table(files)[name]
            array = tables.as_array(column[:-1] if name.startswith(_PADDED) else column)
            if array is not None and name not in cameras:
                shape = dataset.declared.get(name, (None,))[0]
                flattened = shape is not None and array.size == len(array) * math.prod(shape)
                columns[name] = array.reshape(len(array), *shape or ()) if flattened else array
        return columns

    def clip(files: tuple[Path, ...], camera: str) -> Clip:
        if camera not in table(files).column_names:
            raise Unreadable(files[0], "has no pictures for this camera")
        column, (shape, dtype) = table(files)[camera], dataset.declared[camera]
        encoded = tables.holds_bytes(column.type)

        def decode() -> Iterator[np.ndarray]:
            with reading(files[0], "pictures"):
                for row in column:
                    value = row.as_py() if encoded else row.values.to_numpy(zero_copy_only=False)
                    yield _picture(value, shape, dtype, files[0])

        return Clip(files, len(column), decode, "image" if encoded else "array")

    for each in folder.iterdir():
        if not (re.fullmatch(r"[0-9]{1,18}", each.name) and each.is_dir()):
            continue
        files = tuple(sorted(each.glob(f"[!._]*.{kind}"), key=lambda f: (len(f.name), f.name)))
        files = files or (each / f"part-0.{kind}",)
        try:
            frames = _frames(dict.fromkeys(table(files).column_names, len(table(files)) - 1), each)
            reads = partial(read, files), partial(clip, files)
            dataset.episodes.append(RecordedEpisode(int(each.name), frames, files, *reads))
        except Unreadable as error:
            lost = (int(each.name),)
            dataset.problems.append(Problem(error.file, error.cause, lost, blocking=True))


def _leaves(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    waiting = [(name, table[name].combine_chunks()) for name in table.column_names]
    while waiting:
        name, column = waiting.pop(0)
        if pa.types.is_struct(column.type):
            names = [f"{name}/{field.name}" for field in column.type]
            waiting[:0] = zip(names, column.flatten(), strict=True)
        else:
            yield name, column


def _frames(lengths: dict[str, int], file: Path) -> int:
    found = [count for name, count in lengths.items() if name.startswith(("actions", "rewards"))]
    if not found or found[0] < 1:
        raise Unreadable(file, "has no actions for the episode")
    return found[0]


def _picture(value: bytes | np.ndarray, shape: Sequence[int], dtype: str, file: Path) -> np.ndarray:
    picture = decode_picture(value, file, keep_channels=True) if isinstance(value, bytes) else value
    if picture.dtype.kind not in "biuf" or (dtype == "uint8" and picture.dtype != np.uint8):
        raise Unreadable(file, f"holds arrays that are not pictures of {dtype[:20]}")
    fits = picture.ndim < len(shape) and picture.size == math.prod(shape)
    return picture.reshape(shape) if fits else picture


def _check_metadata(dataset: Dataset, meta: dict[str, Any]) -> list[Problem]:
    file, episodes, found = dataset.metadata, dataset.episodes, []
    present = {"total_episodes": len(episodes), "total_steps": sum(e.frames for e in episodes)}
    for key, count in present.items():
        if meta.get(key, count) != count:
            cause = f"gives {key} as {brief(meta[key])}, and {count} are present"
            found.append(Problem(file, cause))
    if isinstance(total := meta.get("total_episodes"), int) and total <= MAX_EPISODES:
        known = {e.index for e in episodes}.union(*(p.episodes for p in dataset.problems))
        if absent := tuple(index for index in range(total) if index not in known):
            cause = "counts episodes that are absent, as in a subset or a partial download"
            found.append(Problem(file, cause, absent))
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        limit = _unpacked(meta["env_spec"])["max_episode_steps"]
        if longer := tuple(episode.index for episode in episodes if episode.frames > limit):
            cause = f"limits episodes to {limit} steps in its env_spec, and these are longer"
            found.append(Problem(file, cause, longer))
    return found
