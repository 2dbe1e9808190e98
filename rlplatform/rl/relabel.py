"""A classifier's verdicts on a dataset's frames, computed once."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.data.frames import CameraFrames
from rlplatform.data.outline import Outline
from rlplatform.data.stats import DatasetStats
from rlplatform.rl.reward_model import RewardModel
from rlplatform.storage import cache


class Relabeller:
    def __init__(
        self, stats: DatasetStats, reward_model: RewardModel, digest_of: Callable[[Path], str]
    ) -> None:
        self._stats, self._reward_model = stats, reward_model
        wanted, given = reward_model.model._inputs, reward_model.settings.cameras
        paired = stats.cameras_for(wanted, given, "classifier.cameras.CAMERA=NAME")
        self.names = list(paired.values())
        self.cameras = [CameraFrames(stats, name, digest_of) for name in self.names]

    def relabel(self, outlines: Mapping[int, Outline]) -> dict[int, Outline]:
        """The episodes' outlines, with the classifier's rewards and terminations."""
        kept = {index: outline.frames for index, outline in outlines.items()}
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
        reward, ends = self._reward_model.settings.reward, self._reward_model.settings.terminate
        pairs = zip(kept, parts, strict=True)
        return {index: outlines[index].relabelled(x, reward, ends) for index, x in pairs}
