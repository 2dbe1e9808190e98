"""A frozen backbone's features, computed once for every rank, run and trial."""

from collections.abc import Iterator

import numpy as np
import torch

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.data.frames import Pieces
from rlplatform.nn.augment import random_shift
from rlplatform.nn.backbones import Pretrained
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry, Parts
from rlplatform.supervised.pretrained import Backbone


def feature_entry(
    frames: Parts,
    backbone: Backbone,
    size: tuple[int, int],
    device: torch.device,
    about: str,
    name: str,
) -> PartedEntry:
    """The cache entry, float32 [rows, F], of the features of `frames`, episode by episode.

    Args:
        frames: They have to be built before this entry is.
        size: The frames' height and width.
        about: What `rlplatform data cache` shows.
        name: The backbone's, for errors.
    """
    part = np.arange(len(frames.counts)).repeat(frames.counts)

    def make(numbers: list[int]) -> Pieces:
        rows, done = np.flatnonzero(np.isin(part, numbers)), 0
        for features in embed(backbone.build().to(device), frames.load(), rows, 0):
            owners, done = part[rows[done : done + len(features)]], done + len(features)
            yield from ((int(each), features[owners == each]) for each in np.unique(owners))

    recipe = {"backbone": backbone.fingerprint}
    layout = {"features": ((len(part), feature_width(backbone, size, device, name)), "float32")}
    parts = list(zip(frames.keys, frames.counts, strict=True))
    key = recipe | {"frames": frames.name}
    return PartedEntry(key, layout, recipe, parts, make, about, mapped=frames.mapped)


@torch.no_grad()
def embed(
    network: Pretrained, frames: np.ndarray, rows: np.ndarray, shift: int
) -> Iterator[np.ndarray]:
    """Yield the features of `frames[rows]` in batches, after random shifts of up to `shift`."""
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
def feature_width(
    backbone: Backbone, size: tuple[int, int], device: torch.device, name: str
) -> int:
    """The number of features. It is cached so that a run on cached features builds no backbone."""

    def fill(append: cache.Append) -> None:
        try:
            blank = torch.zeros(1, 3, *size, dtype=torch.uint8, device=device)
            append("width", np.array([backbone.build().to(device)(blank).shape[1]]))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"model.backbone: {name} cannot take pictures of {list(size)} ({error}). Give a "
                "larger model.image_size or dataset.resize."
            ) from None

    key = {"width of": backbone.fingerprint, "size": size}
    entry = cache.Entry(key, {"width": ((1,), "int64")}, fill)
    entry.build()
    return int(cache.load(entry.folder)["width"][0])
