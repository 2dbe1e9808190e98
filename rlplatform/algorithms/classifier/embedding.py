"""A frozen backbone's features, computed once for every rank, run and trial."""

from collections.abc import Callable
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
from rlplatform.nn.augment import random_shift
from rlplatform.nn.backbones import Pretrained
from rlplatform.storage import cache
from rlplatform.supervised.pretrained import Backbone


@dataclass(frozen=True)
class Embeddings:
    """One cache entry for each camera. Both are empty when nothing is embedded."""

    plain: tuple[Path, ...] = ()  # [N, F]
    shifted: tuple[Path, ...] = ()  # [views × boundary frames, F]


def embedding_entries(
    config: ClassifierConfig, examples: Examples, backbone: Backbone, boundary: np.ndarray | None
) -> tuple[Embeddings, list[cache.Entry]]:
    """Describe the features to cache. The frames in `boundary` also get shifted views."""
    device, plain, shifted = choose_device(config.device), [], []
    network = once(lambda: backbone.build().to(device))

    def entry(frames: Path, width: int, rows: np.ndarray, shift: int) -> cache.Entry:
        def fill(append: cache.Append) -> None:
            _embed(network(), cache.load(frames)["frames"], rows, shift, append)

        key: dict[str, object] = {"frames": frames.name, "backbone": backbone.fingerprint}
        if shift:
            key |= {"rows": cache.digest(rows.tolist()), "shift": shift}
        return cache.Entry(key, {"features": ((len(rows), width), "float32")}, fill)

    for camera, frames in zip(examples.cameras, examples.frames, strict=True):
        assert camera.size
        width = _width(network, camera.size, backbone.fingerprint, config.model.backbone)
        plain.append(entry(frames, width, np.arange(len(examples.label)), 0))
        if boundary is not None and config.shift and config.model.frozen:
            shifted.append(entry(frames, width, np.tile(boundary, config.views), config.shift))
    folders = (tuple(each.folder for each in entries) for entries in (plain, shifted))
    return Embeddings(*folders), plain + shifted


@torch.no_grad()
def _embed(
    network: Pretrained, frames: np.ndarray, rows: np.ndarray, shift: int, append: cache.Append
) -> None:
    device, generator = network.mean.device, torch.Generator().manual_seed(derive_seed("views"))
    size = 16 if device.type == "cpu" else 128
    title = "Embedding shifted views" if shift else "Embedding"
    with progress_bar(None, title, "frame", len(rows)) as bar:
        for start in range(0, len(rows), size):
            x = torch.from_numpy(frames[rows[start : start + size]])
            x = random_shift(x, shift, generator) if shift else x
            append("features", network(x.to(device).expand(-1, 3, -1, -1)).cpu().numpy())
            bar.update(len(x))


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
