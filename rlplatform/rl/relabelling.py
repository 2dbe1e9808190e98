"""A classifier's verdicts on a dataset's frames, computed once for each episode and then cached."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.data.frames import CameraFrames, Pieces, for_a_classifier, reading_of
from rlplatform.data.outline import Outline
from rlplatform.data.stats import DatasetStats
from rlplatform.rl.reward_model import RewardModel
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry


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
        model, cameras = self._reward_model, self.cameras
        kept = [(index, outline.frames) for index, outline in outlines.items()]
        counts = [len(frames) for _, frames in kept]
        images = list(map(CameraFrames.as_input, cameras, model.model._inputs))

        def make(numbers: list[int]) -> Pieces:
            with progress_bar(None, "Relabelling", "frame", sum(counts[n] for n in numbers)) as bar:
                for number in numbers:
                    views = zip(*(each.pictures(*kept[number]) for each in cameras), strict=False)
                    frames = (list(map(for_a_classifier, each, images)) for each in views)
                    while batch := list(islice(frames, 16)):
                        yield number, model.sees_success_in(batch)
                        bar.update(len(batch))
            self._stats.refuse_faults(self.names)

        recipe: dict[str, object] = {"classifier": model.fingerprint}
        if any(readings := list(map(reading_of, images))):
            recipe["readings"] = readings
        rows = cache.digest([(index, frames.tolist()) for index, frames in kept])
        key = recipe | {"rows": rows, "sources": [camera.fingerprint for camera in cameras]}
        parts = [([camera.part(*each) for camera in cameras], len(each[1])) for each in kept]
        layout = {"success": ((sum(counts),), "bool")}
        about = f"a classifier's verdicts on {self._stats.dataset.root}"
        (entry := PartedEntry(key, layout, recipe, parts, make, about)).build()
        verdicts = np.split(entry.parts.load()[:], np.cumsum(counts)[:-1])
        reward, ends = model.settings.reward, model.settings.terminate
        pairs = zip(outlines, verdicts, strict=True)
        return {index: outlines[index].relabelled(x, reward, ends) for index, x in pairs}
