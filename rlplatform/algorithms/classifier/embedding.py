"""A frozen backbone's features, computed once for every rank, run and trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path

import numpy as np
import torch

from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.classifier.examples import Examples
from rlplatform.core.console import progress_bar
from rlplatform.core.devices import choose_device
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.data.frames import Pieces
from rlplatform.nn.augment import random_shift
from rlplatform.nn.backbones import Pretrained
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry, Parts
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
    device, plain, shifted = choose_device(config.device), [], []
    network = once(lambda: backbone.build().to(device))
    about = f"features from {config.model.backbone} of {config.dataset.path}"
    recipe = {"backbone": backbone.fingerprint}

    def plain_entry(frames: Parts, width: int) -> PartedEntry:
        """Like the frames, their features are cached episode by episode."""
        part = np.arange(len(frames.counts)).repeat(frames.counts)

        def make(numbers: list[int]) -> Pieces:
            rows, done = np.flatnonzero(np.isin(part, numbers)), 0
            for features in _embed(network(), frames.load(), rows, 0):
                owners, done = part[rows[done : done + len(features)]], done + len(features)
                yield from ((int(each), features[owners == each]) for each in np.unique(owners))

        layout = {"features": ((len(part), width), "float32")}
        parts = list(zip(frames.keys, frames.counts, strict=True))
        return PartedEntry(recipe | {"frames": frames.name}, layout, recipe, parts, make, about)

    def shifted_entry(frames: Parts, width: int, rows: np.ndarray) -> cache.Entry:
        def fill(append: cache.Append) -> None:
            for features in _embed(network(), frames.load(), rows, config.shift):
                append("features", features)

        key = {"frames": frames.name, "rows": cache.digest(rows.tolist()), "shift": config.shift}
        layout = {"features": ((len(rows), width), "float32")}
        return cache.Entry({**recipe, **key}, layout, fill, f"shifted {about}")

    for camera, frames in zip(examples.cameras, examples.frames, strict=True):
        assert camera.size
        width = _width(network, camera.size, backbone.fingerprint, config.model.backbone)
        plain.append(plain_entry(frames, width))
        if boundary is not None and config.shift and config.model.frozen:
            shifted.append(shifted_entry(frames, width, np.tile(boundary, config.views)))
    embeddings = Embeddings(tuple(x.parts for x in plain), tuple(x.folder for x in shifted))
    return embeddings, [*plain, *shifted]


@torch.no_grad()
def _embed(
    network: Pretrained, frames: np.ndarray, rows: np.ndarray, shift: int
) -> Iterator[np.ndarray]:
    device, generator = network.mean.device, torch.Generator().manual_seed(derive_seed("views"))
    size = 16 if device.type == "cpu" else 128
    title = "Embedding shifted views" if shift else "Embedding"
    with progress_bar(None, title, "frame", len(rows)) as bar:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            # Rounding depends on a batch's size, which must not depend on what was cached before.
            x = torch.from_numpy(frames[batch if shift else np.resize(batch, size)])
            x = random_shift(x, shift, generator) if shift else x
            yield network(x.to(device).expand(-1, 3, -1, -1))[: len(batch)].cpu().numpy()
            bar.update(len(batch))


@torch.no_grad()
def _width(
    network: Callable[[], Pretrained], size: tuple[int, int], fingerprint: str, name: str
) -> int:
    """The number of features. It is cached so that a run on cached features builds no backbone."""

    def fill(append: cache.Append) -> None:
        try:
            blank = torch.zeros(1, 3, *size, dtype=torch.uint8, device=network().mean.device)
            append("width", np.array([network()(blank).shape[1]]))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"model.backbone: {name} cannot take pictures of {list(size)} ({error}). Give a "
                "larger model.image_size or dataset.resize."
            ) from None

    entry = cache.Entry({"width of": fingerprint, "size": size}, {"width": ((1,), "int64")}, fill)
    entry.build()
    return int(cache.load(entry.folder)["width"][0])
