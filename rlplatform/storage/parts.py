"""An array that is cached part by part, such as a camera's frames by episode.

The parts that one build makes go into one entry, called a pack, whose index says where each
starts. Another selection of parts is then read from the packs that exist. A few packs serve any
number of parts, so a process needs only a few open files and memory maps.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.storage import cache, compressed, eviction
from rlplatform.storage.array_file import DAMAGED, ArrayFile

MOST_PACKS = 16  # that one array is read from. Beyond that, the smaller ones are merged.
Place = tuple[Path, int]  # a pack, and the row at which a part starts in it
Make = Callable[[list[int]], Iterable[tuple[int, np.ndarray]]]


@dataclass(frozen=True)
class Parts:
    """Where an array's parts are cached. It can be sent to a worker once they are built."""

    name: str  # a hash of the whole array's inputs
    array: str
    keys: tuple[str, ...]  # a hash of each part's inputs
    counts: tuple[int, ...]  # of each part's rows
    places: dict[str, Place] = field(default_factory=dict, compare=False, repr=False)
    mapped: bool = True  # Reading is fastest from a map, but what was read stays resident.

    def load(self) -> Any:
        """The parts' rows in order, to be indexed like a read-only array along its first axis."""
        folders, starts = zip(*(self.places[key] for key in self.keys), strict=True)
        numbers = {folder: number for number, folder in enumerate(dict.fromkeys(folders))}
        packs = [self._open(folder) for folder in numbers]
        shifts = np.array(starts) - (np.cumsum(self.counts) - self.counts)
        row = np.arange(sum(self.counts)) + shifts.repeat(self.counts)
        is_one_map = len(packs) == 1 and isinstance(packs[0], np.ndarray)
        if is_one_map and not shifts.any() and len(row) == len(packs[0]):
            return packs[0]
        return Stitched(packs, np.repeat([numbers[each] for each in folders], self.counts), row)

    def _open(self, pack: Path) -> Any:
        if (pack / compressed.NOTE).exists():
            return compressed.CompressedPack(pack)
        array = cache.load(pack)[self.array]  # which also reports a pack that is gone
        return array if self.mapped else ArrayFile(pack / f"{self.array}.npy")


class Stitched:
    """Rows of several arrays, which are indexed like one array along its first axis."""

    def __init__(self, packs: list[Any], pack: np.ndarray, row: np.ndarray) -> None:
        self._packs, self._pack, self._row = packs, pack, row
        self.shape, self.dtype = (len(row), *packs[0].shape[1:]), packs[0].dtype
        self.ndim, self.nbytes = len(self.shape), math.prod(self.shape) * self.dtype.itemsize
        self._mapped = all(isinstance(each, np.ndarray) for each in packs)

    def __len__(self) -> int:
        return len(self._row)

    def __getitem__(self, rows: Any) -> np.ndarray:
        pack, row = self._pack[rows], self._row[rows]
        if len(self._packs) == 1:
            return self._packs[0].take(row, axis=0)
        values = np.empty((*row.shape, *self.shape[1:]), self.dtype)
        if self.ndim == 4 and self._mapped:  # A mask would copy each of these pictures twice.
            for at in np.ndindex(row.shape):
                values[at] = self._packs[pack[at]][row[at]]
        else:
            for number in np.unique(pack):
                values[pack == number] = self._packs[number].take(row[pack == number], axis=0)
        return values

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        assert axis == 0
        return self[rows]


class PartedEntry:
    def __init__(
        self,
        key: Mapping[str, Any],
        layout: cache.Layout,
        recipe: Any,
        parts: Sequence[tuple[Any, int]],
        make: Make,
        about: str,
        *,
        codec: compressed.Codec | None = None,
        mapped: bool = True,
    ) -> None:
        """Describe one array, whose `key` and `layout` are those of a `cache.Entry` of all of it.

        Args:
            recipe: The inputs that all parts share, whichever of them are selected.
            parts: Each part's own inputs, and its number of rows.
            make: Yields the rows of the parts with the given numbers, in order and in pieces of
                any size, each with its part's number. If it raises `InputError`, the parts that
                it has completed are kept.
            codec: How to compress the rows, which have to be pictures, uint8 [C, h, w].
            mapped: Whether rows that are not compressed are read from a memory map.
        """
        ((array, (shape, self._dtype)),) = layout.items()
        self._row_shape, self._make, self._about = shape[1:], make, about
        self.codec = codec
        if codec:
            encoding = compressed.note(codec, shape[1:])
            key, recipe = {**key, "compressed": encoding}, [recipe, encoding]
        self._index = f"parts-{cache.digest([recipe, array, shape[1:], self._dtype])}.json"
        keys = tuple(cache.digest([self._index, inputs]) for inputs, _ in parts)
        counts = tuple(count for _, count in parts)
        self.parts = Parts(cache.digest([key, layout]), array, keys, counts, mapped=mapped)
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._index_the_whole()
        self._plan()

    @property
    def bytes_needed(self) -> int:
        rows = sum(self.parts.counts[self._numbers[key]] for key in self._wanted)
        size = rows * math.prod(self._row_shape) * np.dtype(self._dtype).itemsize
        return size // compressed.SHRINKS_BY[self.codec] if self.codec else size

    def build(self) -> None:
        """Make the parts that no pack holds yet."""
        with eviction.holding():
            self._plan()
            if not self._wanted:
                return
            lock = eviction.entries_folder() / "locks" / cache.digest([self._index, self._about])
            with cache.writing(), cache.locked(lock):
                self._plan()
                if self._wanted:
                    eviction.make_room(self.bytes_needed)
                    self._write_pack()

    def _index_the_whole(self) -> None:
        """Release 0.1.0 cached each selection whole, and such an entry lacks only an index."""
        folder = eviction.entries_folder() / self.parts.name
        self._whole = {}
        if cache.is_complete(folder):
            starts = accumulate(self.parts.counts, initial=0)
            self._whole[folder] = dict(zip(self.parts.keys, starts, strict=False))
            with suppress(OSError), (folder / self._index).open("x") as file:
                json.dump(self._whole[folder], file)

    def _plan(self) -> None:
        """Find the parts, in as few packs as may be, and decide what a new pack has to hold."""
        indices = dict(self._whole)
        for file in sorted(eviction.entries_folder().glob(f"*/{self._index}")):
            with suppress(OSError, ValueError):
                if not file.parent.suffix:
                    indices[file.parent] = json.loads(file.read_bytes())
        places, packs = self.parts.places, []
        places.clear()
        for pack in sorted(indices, key=lambda p: -len(indices[p].keys() & self._numbers.keys())):
            if found := (indices[pack].keys() & self._numbers.keys()) - places.keys():
                eviction.hold(pack)
                if cache.is_complete(pack):
                    places |= {key: (pack, indices[pack][key]) for key in found}
                    packs.append(pack)
        if len(packs) + (len(places) < len(self._numbers)) > MOST_PACKS:
            del packs[MOST_PACKS // 2 :]
        self._wanted = [k for k in self._numbers if k not in places or places[k][0] not in packs]
        self._key = {"parts": cache.digest(self._wanted), "beside": [pack.name for pack in packs]}
        raw = {self.parts.array: ((0, *self._row_shape), self._dtype)}
        self._layout: cache.Layout = compressed.LAYOUT if self.codec else raw
        self.folder = eviction.entries_folder() / cache.digest([self._key, self._layout])

    def _pieces(self) -> Iterable[tuple[int, Any]]:
        """Rows, or else their packets. Packets are copied, as encoding them again would differ."""
        parts, missing, open_pack = self.parts, [], lru_cache(None)(compressed.CompressedPack)
        for key in self._wanted:
            number = self._numbers[key]
            if key in parts.places:
                pack, start = parts.places[key]
                stop = start + parts.counts[number]
                if self.codec:
                    yield number, open_pack(pack).packets(start, stop)
                else:
                    yield number, cache.load(pack)[parts.array][start:stop]
            else:
                missing.append(number)
        if missing and self.codec:
            yield from compressed.compress(self._make(missing), parts.counts, self.codec)
        elif missing:
            yield from self._make(missing)

    def _write_pack(self) -> None:
        parts, index, faults = self.parts, dict[str, int](), []

        def fill(append: cache.Append) -> None:
            starts, end = dict[int, int](), 0
            try:
                for number, rows in self._pieces():
                    if self.codec:
                        compressed.store(rows, append)
                    else:
                        append(parts.array, rows)
                    start, end = starts.setdefault(number, end), end + len(rows)
                    if end - start == parts.counts[number]:
                        index[parts.keys[number]] = start
            except InputError as error:
                if not index:
                    raise
                faults.append(error)

        notes: dict[str, Any] = {self._index: index}
        if self.codec:
            notes[compressed.NOTE] = compressed.note(self.codec, self._row_shape)
        cache.Entry(self._key, self._layout, fill, self._about, notes).build()
        if faults:
            raise faults[0]
        self._plan()
        if len(parts.places) < len(self._numbers):
            raise InputError(DAMAGED)
