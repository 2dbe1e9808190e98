"""A camera's pictures, decoded once and in order into the cache, episode by episode."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.core.spaces import Input, Range
from rlplatform.data.picture_range import choose_range
from rlplatform.data.stats import DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.storage import cache
from rlplatform.storage.compressed import Codec
from rlplatform.storage.parts import PartedEntry

log = logging.getLogger(__name__)
MOST_RAW_BYTES = 10**9  # of one camera, with dataset.cache=auto
_BATCH_BYTES = 2**21
_LOSSLESS = ("array", "image")  # the codecs of pictures that are not in a video
_NOT_COLOUR = re.compile("depth|disparity|mask|label|segment|(?<![a-z])seg", re.IGNORECASE)
Kept = Mapping[int, np.ndarray]  # each episode's frames, ascending
Pieces = Iterator[tuple[int, np.ndarray]]


class CameraFrames:
    """One camera of a dataset. Building it runs the checks that need no decoding."""

    def __init__(self, stats: DatasetStats, camera: str, digest_of: Callable[[Path], str]) -> None:
        self._stats, self._camera, self._digest_of = stats, camera, digest_of
        self._episodes = {episode.index: episode for episode in stats.episodes}
        self.counts, self._places = {}, {}
        for episode, clip in stats.clips(camera):
            self.counts[episode.index] = clip.count
            self._places[episode.index] = clip.place, clip.files

    @cached_property
    def _sources(self) -> dict[int, list[Any]]:
        places = self._places.items()
        return {i: [i, place, *map(self._digest_of, files)] for i, (place, files) in places}

    @cached_property
    def fingerprint(self) -> str:
        return cache.digest(list(self._sources.values()))

    def part(self, episode: int, frames: np.ndarray | None) -> str:
        """A hash of some of an episode's pictures, whichever other episodes are chosen."""
        place = self._camera, self._episodes[episode].start, self.counts[episode]
        return cache.digest([self._sources[episode], place, frames is None or frames.tolist()])

    def as_input(self, wanted: Input | None) -> Input:
        """The camera with its black and white. `wanted` is the model's picture, if it has one."""
        image, dataset = self._stats.picture(self._camera), self._stats.dataset
        given, declared = (x.get(self._camera) for x in (dataset.given_ranges, dataset.ranges))
        ends: Range
        if image.dtype != "uint8":
            ends, doubt = choose_range(image, self._extremes(image), given, declared, wanted)
            if doubt:
                log.warning("In the dataset: %s.", doubt)
        elif wanted:
            ends = given or (0, 1 if wanted.high == 1 and self._is_a_mask() else 255)
        else:
            ends = given or declared or (0, 255)
        return replace(image, low=ends[0], high=ends[1])

    def entry(
        self, image: Input, sides: tuple[int, ...], kept: Kept, raw: bool = False
    ) -> PartedEntry:
        """The cache entry, uint8 [rows, C, *sides], of each episode's `kept` frames.

        `dataset.cache` decides whether it is compressed, unless `raw` is set.
        """
        episodes, size = list(kept), max(1, _BATCH_BYTES // int(np.prod(image.shape)))
        recipe = {"crop": image.crop} | reading_of(image)
        rows = [(index, cache.digest(frames.tolist())) for index, frames in kept.items()]
        key = {"camera": self._camera, "source": self.fingerprint, "rows": cache.digest(rows)}
        shape = (sum(map(len, kept.values())), image.picture_shape[0], *sides)

        def make(numbers: list[int]) -> Pieces:
            total = sum(len(kept[episodes[number]]) for number in numbers)
            with progress_bar(None, f"Decoding {self._camera}", "frame", total) as bar:
                for number in numbers:
                    pictures = self.pictures(episodes[number], kept[episodes[number]])
                    while batch := list(islice(pictures, size)):
                        x = prepare_image(as_tensor(np.stack(batch)), image, sides)
                        yield number, x.numpy()
                        bar.update(len(batch))
            self._stats.refuse_faults([self._camera])

        parts = [(self.part(index, frames), len(frames)) for index, frames in kept.items()]
        codec = None if raw else self._codec(image, math.prod(shape))
        about = self._about(f"{sides[0]}×{sides[1]} {'compressed frames' if codec else 'frames'}")
        layout, mapped = {"frames": (shape, "uint8")}, self._stats.cache == "raw"
        return PartedEntry(
            key | recipe, layout, recipe, parts, make, about, codec=codec, mapped=mapped
        )

    def pictures(self, index: int, frames: np.ndarray) -> Iterator[np.ndarray]:
        """Yield an episode's `frames`. If it is damaged anywhere, note that and stop short."""
        episode, uses = self._episodes[index], np.bincount(frames, minlength=self.counts[index])
        pending, decoded = list[np.ndarray](), 0
        for picture in self._stats.pictures(episode, episode.clip(self._camera), self._camera):
            if uses[decoded]:
                yield from pending
                pending = [picture] * uses[decoded]
            decoded += 1
        if decoded == len(uses):
            yield from pending

    def _all_pictures(self, episode: int) -> Iterator[np.ndarray]:
        return self.pictures(episode, np.arange(self.counts[episode]))

    def _codec(self, image: Input, raw_bytes: int) -> Codec | None:
        """It depends on the data and the settings alone, so a run resumes exactly anywhere."""
        setting = self._stats.cache
        if setting == "raw" or (setting == "auto" and raw_bytes <= MOST_RAW_BYTES):
            return None
        return "h264" if self._is_in_colour(image) else "zlib"

    def _is_in_colour(self, image: Input) -> bool:
        """Whether these are photographs, in which no pixel's exact value means anything."""
        is_rgb = image.picture_shape[0] == 3 and "k" not in image.axes and not reading_of(image)
        if not is_rgb or _NOT_COLOUR.search(self._camera):
            return False
        if self._stats.cameras[self._camera].codec not in _LOSSLESS:
            return True
        # A mask or a depth map may have been saved with its one channel three times over.
        pictures = (picture for episode in self.counts for picture in self._all_pictures(episode))
        channels = image.axes.split().index("c")
        return any(np.ptp(picture, channels).any() for picture in islice(pictures, 100))

    def _is_a_mask(self) -> bool:
        """Whether its values are all 0 or 1. For a photograph, the first picture settles that."""
        pictures = (picture for episode in self.counts for picture in self._all_pictures(episode))
        lossless = self._stats.cameras[self._camera].codec in _LOSSLESS
        return lossless and all(picture.max() <= 1 for picture in pictures)

    def _extremes(self, image: Input) -> np.ndarray:
        """[2, C]: each channel's least and greatest value. Each episode's are cached."""
        episodes, axes = list(self.counts), image.axes.split()
        others = tuple(number for number, axis in enumerate(axes) if axis != "c")

        def make(numbers: list[int]) -> Pieces:
            for number in progress_bar(numbers, f"Checking {self._camera}", "episode"):
                pictures = self._all_pictures(episodes[number])
                found = np.array([(x.min(others), x.max(others)) for x in pictures], float)
                if len(found) == self.counts[episodes[number]]:
                    ends = found[:, 0].min(0), found[:, 1].max(0)
                    yield number, np.reshape(ends, (1, 2, -1))
            self._stats.refuse_faults([self._camera])

        channels = dict(zip(axes, image.shape, strict=True)).get("c", 1)
        layout = {"extremes": ((len(episodes), 2, channels), "float64")}
        parts = [(self.part(episode, None), 1) for episode in episodes]
        key = {"camera": self._camera, "source": self.fingerprint}
        (entry := PartedEntry(key, layout, None, parts, make, self._about("the range"))).build()
        found = entry.parts.load()[:]
        return np.array([found[:, 0].min(0), found[:, 1].max(0)])

    def _about(self, what: str) -> str:
        return f"{what} of {self._camera} in {self._stats.dataset.root}"


def reading_of(image: Input) -> dict[str, Any]:
    """What a cache key needs to say of a picture's range. Of the usual one, it says nothing."""
    usual = (image.dtype, image.low, image.high) == ("uint8", 0, 255)
    return {} if usual else {"range": [float(image.low), float(image.high)]}


def for_a_classifier(picture: np.ndarray, image: Input) -> np.ndarray:
    """A camera's picture with 8 bits and an axis of channels, as every classifier takes it."""
    if picture.ndim == 3 and not reading_of(image):
        return picture
    return prepare_image(as_tensor(picture)[None], image, image.picture_shape[1:])[0].numpy()
