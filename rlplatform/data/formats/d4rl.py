"""One HDF5 file of flat arrays, as D4RL and d3rlpy write it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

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
    rows_differ,
)
from rlplatform.data.formats import hdf5
from rlplatform.data.formats.files import MAX_EPISODES, reading

Arrays = dict[str, h5py.Dataset]
MAX_ROWS = 1_000_000_000
_BLOCK_BYTES = 2**24
_TERMINALS = ("terminals", "terminations", "terminated")  # D4RL's name, and then Gymnasium's
_TIMEOUTS = ("timeouts", "truncations", "truncated")


def open_d4rl(file: Path, stack: ExitStack, limit: int | None, former: bool) -> Dataset:
    """`limit` is the longest episode, for a file that does not mark where time ran out."""
    dataset = Dataset(file.parent, "d4rl", file)
    handle = hdf5.open_hdf5(file, stack)
    with reading(file, "HDF5"):
        arrays = _arrays(handle, file, dataset.problems, former)
        if "discrete_action" in handle:
            dataset.discrete = bool(np.all(hdf5.child(handle, "discrete_action", file)))
        encoded = [n for n, a in arrays.items() if not former and hdf5.is_encoded(a, file)]
        pictures = [
            name
            for name, array in arrays.items()
            if name in encoded
            or is_camera(name.removeprefix("next_"), array.shape[1:], array.dtype.name)
            if not former or array.dtype == np.uint8
        ]
        numbers = {name: array for name, array in arrays.items() if name not in pictures}
        raw = {name: array for name, array in arrays.items() if name not in encoded}
        ends = _ends(raw, file, limit, dataset.problems, former)
    dataset.cameras = [name for name in pictures if not name.startswith("next_")]
    for name, array in arrays.items():
        if name in dataset.cameras and name in encoded:
            with suppress(Unreadable):
                first = next(hdf5.each_picture(array, 0, 1, file))
                dataset.declared[name] = first.shape, first.dtype.name
        elif array.ndim > 2 and not name.startswith("next_"):
            dataset.declared[name] = array.shape[1:], array.dtype.name

    def read(start: int, stop: int) -> Columns:
        return {name: hdf5.read_rows(array, start, stop, file) for name, array in numbers.items()}

    def clip(start: int, stop: int, camera: str) -> Clip:
        parts = [(arrays[camera], start, stop)]
        if f"next_{camera}" in arrays:
            parts.append((arrays[f"next_{camera}"], stop - 1, stop))

        def decode() -> Iterator[np.ndarray]:
            return chain.from_iterable(hdf5.each_picture(*part, file) for part in parts)

        codec = "image" if camera in encoded else "array"
        return Clip((file,), stop - start + len(parts) - 1, decode, codec)

    for index, (start, stop) in enumerate(pairwise([0, *ends])):
        reads = partial(read, start, stop), partial(clip, start, stop)
        dataset.episodes.append(RecordedEpisode(index, stop - start, (file,), *reads, start))
    return dataset


def _arrays(handle: h5py.File, file: Path, problems: list[Problem], former: bool) -> Arrays:
    tops = {name.partition("/")[0] for name in handle}
    if not {"observations", "actions"} <= tops:
        raise Unreadable(
            file,
            f"holds {', '.join(sorted(tops)[:8]) or 'nothing'}. A D4RL file holds the arrays "
            "observations, actions, rewards and terminals. robomimic's holds data/demo_N, ALOHA's "
            "action and observations, and ManiSkill's traj_N",
        )
    found = {}
    for name, array in hdf5.arrays_in(handle, file).items():
        observed = name.startswith(("observations", "next_observations"))
        if array.dtype.kind in "biuf" or (observed and not former and hdf5.is_encoded(array, file)):
            if not name.startswith("metadata/"):
                found[name] = array
        elif observed:
            cause = f"holds neither numbers nor JPEG or PNG pictures in {name}, so it is left out"
            problems.append(Problem(file, cause))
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


def _ends(
    arrays: Arrays, file: Path, limit: int | None, problems: list[Problem], former: bool
) -> list[int]:
    """The row after each episode's last."""
    rows, names = len(arrays["actions"]), slice(1 if former else None)
    ends, timed = _flagged(arrays, _TERMINALS[names], file), True
    if "episode_terminals" in arrays:
        terminals, ends = ends, _flagged(arrays, ["episode_terminals"], file)
        if stray := terminals - ends:
            cause = f"flags {len(stray)} terminals inside episodes. Only episode_terminals ends one"
            problems.append(Problem(file, cause))
    elif timed := any(name in arrays for name in _TIMEOUTS[names]):
        ends |= _flagged(arrays, _TIMEOUTS[names], file)
    marked = timed or bool(limit)  # Where time ran out is known without next_observations.
    jumps = None if former and marked else _jumps(arrays, file)
    resets = (jumps or set()) - ends
    if marked and 2 * len(resets) > rows:
        cause = (
            "has next_observations that differ from the following row in most rows, so they are "
            "not taken for resets. If the rows are shuffled, put them back in order"
        )
        problems.append(Problem(file, cause))
    else:
        ends |= resets
        if timed and resets:
            cause = (
                f"does not flag {len(resets)} reset(s) that next_observations shows, the first "
                f"after row {min(resets) - 1}. Episodes are cut there too"
            )
            problems.append(Problem(file, cause))
    if limit and not timed:
        spans = pairwise([0, *sorted(ends | {rows})])
        ends = ends.union(*(range(start + limit, stop, limit) for start, stop in spans))
    elif not timed and jumps is None:
        cause = (
            "has no timeouts, so episodes that ran out of time are joined to the next. "
            "Give their limit as dataset.max_episode_steps"
        )
        problems.append(Problem(file, cause, blocking=True))
    if len(ends) > MAX_EPISODES:
        raise Unreadable(file, f"has more than {MAX_EPISODES:,} episodes, the limit")
    return sorted(ends | {rows})


def _flagged(arrays: Arrays, names: Iterable[str], file: Path) -> set[int]:
    ends: set[int] = set()
    for array in (arrays[name] for name in names if name in arrays):
        flags = [block.reshape(len(block), -1).any(1) for block in _blocks(array, 0, file)]
        ends.update((np.flatnonzero(np.concatenate(flags)) + 1).tolist())
    return ends


def _jumps(arrays: Arrays, file: Path) -> set[int] | None:
    """The rows that do not start from where the row before led, or None if the file cannot say."""
    pairs = [
        (array, arrays[f"next_{name}"])
        for name, array in arrays.items()
        if name.startswith("observations") and f"next_{name}" in arrays
        if array.shape == arrays[f"next_{name}"].shape
    ]
    states = [pair for pair in pairs if pair[0].ndim <= 2]  # Pictures are far slower to compare.
    found: set[int] = set()
    for observations, following in states or pairs:
        blocks = zip(_blocks(observations, 1, file), _blocks(following, 0, file), strict=False)
        if moved := [rows_differ(a, b[: len(a)]) for a, b in blocks]:
            found.update((np.flatnonzero(np.concatenate(moved)) + 1).tolist())
    return found if pairs else None


def _blocks(array: h5py.Dataset, start: int, file: Path) -> Iterator[np.ndarray]:
    size = max(1, _BLOCK_BYTES // (8 * array.size // len(array)))
    for first in range(start, len(array), size):
        yield hdf5.read_rows(array, first, min(first + size, len(array)), file)
