"""The frozen features that a classifier trains on: every frame's, and those of shifted views."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.classifier.examples import Examples
from rlplatform.core.devices import choose_device
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry, Parts
from rlplatform.supervised import features
from rlplatform.supervised.pretrained import Backbone


@dataclass(frozen=True)
class Embeddings:
    """One cache entry for each camera. Both are empty when nothing is embedded."""

    plain: tuple[Parts, ...] = ()  # [N, F]
    shifted: tuple[Path, ...] = ()  # [views × boundary frames, F]


def embedding_entries(
    config: ClassifierConfig, examples: Examples, backbone: Backbone, boundary: np.ndarray | None
) -> tuple[Embeddings, list[cache.Entry | PartedEntry]]:
    """Describe the features to cache. The frames in `boundary` also get shifted views."""
    device, name, plain, shifted = choose_device(config.device), config.model.backbone, [], []
    about = f"features from {name} of {config.dataset.path}"

    def shifted_entry(frames: Parts, width: int, rows: np.ndarray) -> cache.Entry:
        def fill(append: cache.Append) -> None:
            network = backbone.build().to(device)
            for batch in features.embed(network, frames.load(), rows, config.shift):
                append("features", batch)

        key = {"frames": frames.name, "rows": cache.digest(rows.tolist()), "shift": config.shift}
        layout = {"features": ((len(rows), width), "float32")}
        recipe = {"backbone": backbone.fingerprint}
        return cache.Entry({**recipe, **key}, layout, fill, f"shifted {about}")

    for camera, frames in zip(examples.cameras, examples.frames, strict=True):
        assert camera.size
        plain.append(features.feature_entry(frames, backbone, camera.size, device, about, name))
        if boundary is not None and config.shift and config.model.frozen:
            width = features.feature_width(backbone, camera.size, device, name)
            shifted.append(shifted_entry(frames, width, np.tile(boundary, config.views)))
    embeddings = Embeddings(tuple(x.parts for x in plain), tuple(x.folder for x in shifted))
    return embeddings, [*plain, *shifted]
