"""A classifier's verdicts on a dataset's frames, computed once."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.data.frames import CameraFrames
from rlplatform.data.stats import DatasetStats
from rlplatform.storage import cache

if TYPE_CHECKING:
    from rlplatform.rl.reward_model import RewardModel


class Relabeller:
    def __init__(
        self, stats: DatasetStats, reward_model: "RewardModel", digest_of: Callable[[Path], str]
    ) -> None:
        self._stats, self._reward_model = stats, reward_model
        self.names = list(
            stats.cameras_for(
                reward_model.model._inputs,
                reward_model.camera_names,
                "classifier.cameras.CAMERA=NAME",
            ).values()
        )
        self.cameras = [CameraFrames(stats, name, digest_of) for name in self.names]

    def verdicts(self, kept: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """For each episode, whether each of its `kept` frames shows a success."""
        counts = [len(frames) for frames in kept.values()]

        def fill(append: cache.Append) -> None:
            streams = [camera.pictures(kept) for camera in self.cameras]
            frames = zip(*streams, strict=False)
            with progress_bar(None, "Relabelling", "frame", sum(counts)) as bar:
                while batch := list(islice(frames, 16)):
                    append("success", self._reward_model.sees_success_in(batch))
                    bar.update(len(batch))
            self._stats.refuse_faults(self.names)

        rows = cache.digest([(index, frames.tolist()) for index, frames in kept.items()])
        key = {"classifier": self._reward_model.fingerprint, "rows": rows}
        sources = {"sources": [camera.fingerprint for camera in self.cameras]}
        entry = cache.Entry(key | sources, {"success": ((sum(counts),), "bool")}, fill)
        entry.build()
        parts = np.split(cache.load(entry.folder)["success"], np.cumsum(counts)[:-1])
        return dict(zip(kept, parts, strict=True))
