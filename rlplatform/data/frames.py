"""A camera's pictures, decoded once and in order into the cache."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.core.spaces import Input
from rlplatform.data.stats import DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.storage import cache

_BATCH_BYTES = 2**21


class CameraFrames:
    """One camera of a dataset. Building it runs the checks that need no decoding."""

    def __init__(self, stats: DatasetStats, camera: str, digest_of: Callable[[Path], str]) -> None:
        self._stats, self._camera = stats, camera
        self.counts, sources = {}, []
        for episode, clip in stats.clips(camera):
            self.counts[episode.index] = clip.count
            sources.append([episode.index, clip.place, *map(digest_of, clip.files)])
        self.fingerprint = cache.digest(sources)

    def entry(
        self, image: Input, sides: tuple[int, ...], kept: Mapping[int, np.ndarray]
    ) -> cache.Entry:
        """The cache entry, uint8 [rows, C, *sides], of each episode's ascending `kept` frames."""
        rows = [(index, cache.digest(frames.tolist())) for index, frames in kept.items()]
        key = {"camera": self._camera, "source": self.fingerprint, "rows": cache.digest(rows)}
        shape = (sum(map(len, kept.values())), image.picture_shape[0], *sides)

        def fill(append: cache.Append) -> None:
            size = max(1, _BATCH_BYTES // int(np.prod(image.shape)))
            pictures = self.pictures(kept)
            with progress_bar(None, f"Decoding {self._camera}", "frame", shape[0]) as bar:
                while batch := list(islice(pictures, size)):
                    x = prepare_image(as_tensor(np.stack(batch)), image, sides)
                    append("frames", x.numpy())
                    bar.update(len(batch))
            self._stats.refuse_faults([self._camera])

        return cache.Entry(key | {"crop": image.crop}, {"frames": (shape, "uint8")}, fill)

    def pictures(self, kept: Mapping[int, np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the kept pictures. Damaged episodes are skipped, so that one error names all."""
        for episode, clip in self._stats.clips(self._camera):
            if episode.index in kept:
                uses = np.bincount(kept[episode.index], minlength=clip.count)
                for frame, picture in enumerate(self._stats.pictures(episode, clip, self._camera)):
                    yield from [picture] * uses[frame]
