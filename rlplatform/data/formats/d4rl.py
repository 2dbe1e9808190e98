"""One HDF5 file of flat arrays, as D4RL and d3rlpy write it."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import h5py
import numpy as np

from rlplatform.core.spaces import image_axes
from rlplatform.data.dataset import Clip, Columns, Dataset, Problem, RecordedEpisode, Unreadable
from rlplatform.data.formats import hdf5
from rlplatform.data.formats.files import MAX_EPISODES, reading

Arrays = dict[str, h5py.Dataset]
MAX_ROWS = 1_000_000_000
_BLOCK_BYTES = 2**24


def open_d4rl(file: Path, stack: ExitStack, limit: int | None) -> Dataset:
    """`limit` is the longest episode, for a file that does not mark where time ran out."""
    dataset = Dataset(file.parent, "d4rl", file)
    handle = hdf5.open_hdf5(file, stack)
    with reading(file, "HDF5"):
        arrays = _arrays(handle, file, dataset.problems)
        if "discrete_action" in handle:
            dataset.discrete = bool(np.all(hdf5.child(handle, "discrete_action", file)))
        ends = _ends(arrays, file, limit, dataset.problems)
    pictures = [
        n for n, a in arrays.items() if a.dtype == "u1" and image_axes(a.shape[1:], "uint8")
    ]
    dataset.cameras = [name for name in pictures if not name.startswith("next_")]
    numbers = {name: array for name, array in arrays.items() if name not in pictures}

    def read(start: int, stop: int) -> Columns:
        return {name: hdf5.read_rows(array, start, stop, file) for name, array in numbers.items()}

    def clip(start: int, stop: int, camera: str) -> Clip:
        parts = [(arrays[camera], start, stop)]
        if f"next_{camera}" in arrays:
            parts.append((arrays[f"next_{camera}"], stop - 1, stop))

        def decode() -> Iterator[np.ndarray]:
            return chain.from_iterable(hdf5.each_row(*part, file) for part in parts)

        return Clip((file,), stop - start + len(parts) - 1, decode, "array")

    for index, span in enumerate(pairwise([0, *ends])):
        reads = partial(read, *span), partial(clip, *span)
        dataset.episodes.append(RecordedEpisode(index, span[1] - span[0], (file,), *reads))
    return dataset


def _arrays(handle: h5py.File, file: Path, problems: list[Problem]) -> Arrays:
    tops = {name.partition("/")[0] for name in handle}
    if not {"observations", "actions"} <= tops:
        raise Unreadable(
            file,
            f"holds {', '.join(sorted(tops)[:8]) or 'nothing'}. A D4RL file holds the arrays "
            "observations, actions, rewards and terminals",
        )
    found = {
        name: array
        for name, array in hdf5.arrays_in(handle, file).items()
        if array.dtype.kind in "biuf" and not name.startswith("metadata/")
    }
    rows = len(found["actions"]) if "actions" in found else 0
    if not 0 < rows <= MAX_ROWS:
        raise Unreadable(file, f"has {rows} rows of actions. It needs 1 to {MAX_ROWS:,}")
    for name, array in found.items():
        if len(array) != rows:
            cause = f"has {len(array)} rows of {name} for {rows} actions"
            if not name.startswith("infos/"):
                raise Unreadable(file, f"{cause}. Write them with equal lengths")
            problems.append(Problem(file, f"{cause}, so it is left out"))
    return {name: array for name, array in found.items() if len(array) == rows}


def _ends(arrays: Arrays, file: Path, limit: int | None, problems: list[Problem]) -> list[int]:
    """The row after each episode's last."""
    rows = len(arrays["actions"])
    terminals = _flagged(arrays, "terminals", file)
    if "episode_terminals" in arrays:
        ends = _flagged(arrays, "episode_terminals", file)
        if stray := terminals - ends:
            cause = f"flags {len(stray)} terminals inside episodes. Only episode_terminals ends one"
            problems.append(Problem(file, cause))
    elif "timeouts" in arrays:
        ends = terminals | _flagged(arrays, "timeouts", file)
    elif "next_observations" in arrays and "observations" in arrays and not limit:
        ends = terminals | _jumps(arrays["observations"], arrays["next_observations"], file)
    elif limit:
        spans = pairwise([0, *sorted(terminals | {rows})])
        ends = terminals.union(*(range(start + limit, stop, limit) for start, stop in spans))
    else:
        ends = terminals
        cause = (
            "has no timeouts, so episodes that ran out of time are joined to the next. "
            "Give their limit as dataset.max_episode_steps"
        )
        problems.append(Problem(file, cause, blocking=True))
    if len(ends) > MAX_EPISODES:
        raise Unreadable(file, f"has more than {MAX_EPISODES:,} episodes, the limit")
    return sorted(ends | {rows})


def _flagged(arrays: Arrays, name: str, file: Path) -> set[int]:
    if name not in arrays:
        return set()
    flags = (block.reshape(len(block), -1).any(1) for block in _blocks(arrays[name], 0, file))
    return set((np.flatnonzero(np.concatenate(list(flags))) + 1).tolist())


def _jumps(observations: h5py.Dataset, following: h5py.Dataset, file: Path) -> set[int]:
    """The rows that do not start from where the row before led."""
    pairs = zip(_blocks(observations, 1, file), _blocks(following, 0, file), strict=False)
    same = [np.isclose(a, b[: len(a)], equal_nan=True).reshape(len(a), -1).all(1) for a, b in pairs]
    return set((np.flatnonzero(~np.concatenate(same)) + 1).tolist()) if same else set()


def _blocks(array: h5py.Dataset, start: int, file: Path) -> Iterator[np.ndarray]:
    size = max(1, _BLOCK_BYTES // (8 * array.size // len(array)))
    for first in range(start, len(array), size):
        yield hdf5.read_rows(array, first, min(first + size, len(array)), file)
