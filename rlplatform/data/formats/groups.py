"""HDF5 files with a group of arrays for each episode, as in robomimic, ALOHA and ManiSkill."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    is_camera,
)
from rlplatform.data.formats import hdf5
from rlplatform.data.formats.files import reading
from rlplatform.data.stats import ACTIONS, REWARDS

Arrays = dict[str, h5py.Dataset]


class Groups:
    """Adds episodes to a dataset. Only the latest files stay open, as there may be thousands.

    Args:
        simulator: The name of the simulator's own state, which is a column only if nothing was
            observed. Its size differs from task to task.
    """

    def __init__(self, dataset: Dataset, stack: ExitStack, simulator: str = "") -> None:
        self.dataset, self._simulator, self._cameras = dataset, simulator, set[str]()
        self._open, self._arrays = lru_cache(2)(_open), lru_cache(2)(self._find_arrays)
        stack.callback(self._open.cache_clear)
        stack.callback(self._arrays.cache_clear)

    def group(self, file: Path, path: str) -> h5py.Group:
        group = self._open(file)
        with reading(file, "HDF5"):
            for name in filter(None, path.split("/")):
                if name not in group:
                    raise Unreadable(file, f"has no group {path}")
                if not isinstance(group := hdf5.child(group, name, file), h5py.Group):
                    raise Unreadable(file, f"has an array at {path}, where a group belongs")
        return group

    def numbered(self, file: Path, path: str, prefix: str) -> dict[int, str]:
        """The members of a group that have names such as `demo_7`, in the order of the numbers."""
        with reading(file, "HDF5"):
            names = [n for n in self.group(file, path) if re.fullmatch(prefix + "[0-9]{1,9}", n)]
        found = dict(sorted((int(name.removeprefix(prefix)), name) for name in names))
        if len(found) < len(names):
            raise Unreadable(file, f"gives one number to two episodes, as {prefix}1 and {prefix}01")
        return found

    def add(self, index: int, file: Path, path: str, task: str | None = None) -> None:
        """An episode that cannot be read becomes a problem. The first declares the columns."""
        try:
            frames = self._frames(file, path)
            if not self.dataset.episodes:
                self._declare(file, path)
        except Unreadable as error:
            self.dataset.problems.append(Problem(error.file, error.cause, (index,), blocking=True))
            return
        reads = partial(self.read, file, path), partial(self._clip, file, path)
        self.dataset.episodes.append(RecordedEpisode(index, frames, (file,), *reads, task=task))
        if task and task not in self.dataset.tasks:
            self.dataset.tasks.append(task)

    def columns(self, name: str) -> list[str]:
        """The declared columns that are `name` or lie under it, without the cameras."""
        names = (each for each in self.dataset.declared if each not in self._cameras)
        return [each for each in names if name in (each, each.partition("/")[0])]

    def observe_the_simulator(self, remedy: str) -> None:
        """Fall back on the simulator's state, if the file is a raw one with no observations."""
        if states := self.columns(self._simulator):
            self.dataset.states = states
            cause = f"has no observations, so {self._simulator} stands in for them. {remedy}"
            self.dataset.problems.append(Problem(self.dataset.metadata, cause))

    def read(self, file: Path, path: str) -> Columns:
        arrays = self._arrays(file, path)
        return {
            name: np.concatenate([hdf5.read_rows(*part, file) for part in _parts(arrays, name)])
            for name, array in arrays.items()
            if array.dtype.kind in "biuf" and not name.startswith("next_obs")
            if name not in self._cameras and not is_camera(name, array.shape[1:], array.dtype.name)
        }

    def pictures(
        self, array: h5py.Dataset, start: int, stop: int, file: Path
    ) -> Iterator[np.ndarray]:
        return hdf5.each_picture(array, start, stop, file)

    def holds_pictures(self, name: str, array: h5py.Dataset, file: Path) -> bool:
        return is_camera(name, array.shape[1:], array.dtype.name) or hdf5.is_encoded(array, file)

    def _clip(self, file: Path, path: str, camera: str) -> Clip:
        if camera not in (arrays := self._arrays(file, path)):
            raise Unreadable(file, "has no pictures for this camera")
        count = sum(stop - start for _, start, stop in _parts(arrays, camera))

        def decode() -> Iterator[np.ndarray]:  # It finds the arrays anew, to keep no file open.
            for part in _parts(self._arrays(file, path), camera):
                yield from self.pictures(*part, file)

        return Clip((file,), count, decode, "array" if arrays[camera].ndim > 2 else "image", path)

    def _frames(self, file: Path, path: str) -> int:
        group = self.group(file, path)
        with reading(file, "HDF5"):
            for name in (name for name in ACTIONS if name in group):
                if isinstance(actions := hdf5.child(group, name, file), h5py.Group):
                    actions = next(iter(hdf5.arrays_in(actions, file).values()), np.zeros(0))
                if actions.shape and len(actions):
                    return len(actions)
        raise Unreadable(file, "has no actions for the episode")

    def _find_arrays(self, file: Path, path: str) -> Arrays:
        """What is not known to have a row for each frame is kept only if it does."""
        frames = self._frames(file, path)
        with reading(file, "HDF5"):
            arrays = hdf5.arrays_in(self.group(file, path), file)
        observed = any(name.startswith("obs") for name in arrays)
        return {
            name: array
            for name, array in arrays.items()
            if len(array) - frames in (0, 1) or (len(array) and name.startswith(("obs", *REWARDS)))
            if not (observed and name.partition("/")[0] == self._simulator)
            if not name.startswith("compress_len")
        }

    def _declare(self, file: Path, path: str) -> None:
        declared, cameras = {}, []
        for name, array in self._arrays(file, path).items():
            if name.startswith("next_obs"):
                continue
            if self.holds_pictures(name, array, file):
                cameras.append(name)
                with suppress(Unreadable):  # A picture that is damaged is reported when it is used.
                    first = next(self.pictures(array, 0, 1, file))
                    declared[name] = first.shape, first.dtype.name
            elif array.dtype.kind in "biuf":
                declared[name] = array.shape[1:], array.dtype.name
        self.dataset.declared, self.dataset.cameras, self._cameras = declared, cameras, set(cameras)


def _open(file: Path) -> h5py.File:
    """HDF5 closes the file when it and its arrays are no longer referred to."""
    with reading(file, "HDF5"):
        return h5py.File(file, "r", locking=False)


def _parts(arrays: Arrays, name: str) -> list[tuple[h5py.Dataset, int, int]]:
    """The ranges of rows that make a column. The last of `next_obs` is the final observation."""
    array, following = arrays[name], arrays.get(f"next_{name}")
    if name.startswith("obs") and following is not None and following.shape == array.shape:
        return [(array, 0, len(array)), (following, len(array) - 1, len(array))]
    return [(array, 0, len(array))]


def json_attribute(group: h5py.Group, name: str) -> Any:
    """None if it is absent or damaged, since training needs nothing that attributes hold."""
    with suppress(KeyError, OSError, TypeError, ValueError, RecursionError):
        return json.loads(group.attrs[name])
    return None


def value_at(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def as_rate(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e9 else None
