"""Features from a user's videos: a frame a second, through a pretrained backbone."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cache as once
from pathlib import Path

import numpy as np
import torch

from rlplatform.algorithms.diffusion.data.features import Table, build_table, digests, table_entry
from rlplatform.algorithms.diffusion.planner import PictureEncoder
from rlplatform.core.console import progress_bar
from rlplatform.data.formats.video import Decoder, Video, index_video
from rlplatform.supervised.pretrained import Backbone


def middle_frames(video: Video) -> np.ndarray:
    """For each second that the video reaches into, the frame that is showing halfway through."""
    seconds = np.arange(math.floor(video.seconds[-1]) + 1) + 0.5
    return video.seconds.searchsorted(seconds, side="right") - 1


def table_of_videos(
    files: Sequence[Path], backbone: Backbone, size: int, device: torch.device, outline: bool
) -> Table:
    """Each video is cached by itself too, so adding one embeds only that one.

    With `outline`, nothing is decoded, and the table cannot be opened.
    """
    encoder = once(lambda: PictureEncoder(backbone.build(), size).to(device))
    keys = [[digest, backbone.fingerprint, size] for digest in digests(files)]

    def embed(file: Path) -> Iterable[np.ndarray]:
        video, rows = index_video(file), []
        frames = middle_frames(video).tolist()
        with closing(Decoder()) as decoder:
            for start in range(0, len(frames), 16):
                pictures = [decoder.upright(video, frame) for frame in frames[start : start + 16]]
                rows.append(encoder()(pictures).cpu().numpy())
                bar.update(len(pictures))
        yield np.concatenate(rows)

    def videos() -> Iterable[np.ndarray]:
        for file, key in zip(files, keys, strict=True):
            yield build_table(key, lambda: embed(file)).open()  # noqa: B023

    if outline:
        lengths = np.array([len(middle_frames(index_video(file))) for file in files])
        width = encoder()([np.zeros((size, size, 3), np.uint8)]).shape[1]
        return Table(table_entry(keys, videos).folder, lengths, width)
    with progress_bar(None, "Embedding", "frame") as bar:
        return build_table(keys, videos)
