"""Videos as numbered frames. A time is turned into a position once, and never used again."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import DEPTH, MOST_PIXELS, reading

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
# Some formats are playlists, which would have FFmpeg open other files, or the network.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}


@dataclass(frozen=True)
class Video:
    path: Path
    codec: str
    stamps: np.ndarray  # each frame's presentation time, in order and in ticks
    tick: float  # in seconds
    keyframes: np.ndarray  # positions

    def __len__(self) -> int:
        return len(self.stamps)

    @property
    def seconds(self) -> np.ndarray:
        return (self.stamps - self.stamps[0]) * self.tick


def index_video(path: Path) -> Video:
    """List a video's frames from its packets, without decoding them."""
    with reading(path, "video"), _open(path) as container:
        stream = container.streams.video[0]
        if stream.width * stream.height > MOST_PIXELS:
            raise Unreadable(path, "is larger than 8192×8192, the limit")
        pixels = stream.codec_context.format
        if pixels and len(pixels.components) == 1 and pixels.components[0].bits > 8:
            raise Unreadable(path, DEPTH)
        stamps, keys = [], []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                stamps.append(packet.dts if packet.pts is None else packet.pts)
                if packet.is_keyframe:
                    keys.append(stamps[-1])
        if not stamps:
            raise Unreadable(path, "has no frames")
        ordered = np.sort(np.array(stamps, np.int64))
        if not np.diff(ordered).all():
            raise Unreadable(path, "has several frames with the same time")
        codec, tick = stream.codec_context.codec.canonical_name, float(stream.time_base)
        return Video(path, codec, ordered, tick, ordered.searchsorted(sorted(keys)))


class Decoder:
    """Gives any frame of any video, and seeks only when reading on would be slower."""

    def __init__(self) -> None:
        self._video: Video | None = None
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._position = -1  # of `_frame`
        self._converter = VideoReformatter()  # A frame would set one up for itself, each time.

    def picture(self, video: Video, position: int) -> np.ndarray:
        """RGB, as [h, w, 3] of uint8."""
        earlier = int(video.keyframes.searchsorted(position, side="right"))
        keyframe = int(video.keyframes[earlier - 1]) if earlier else 0
        try:
            with reading(video.path, "video"):
                if video is not self._video or not keyframe - 1 <= self._position <= position:
                    self._start(video, keyframe)
                if not self._reach(video, position):
                    self._start(video, 0)  # Some containers' seeks land late.
                    if not self._reach(video, position):
                        raise Unreadable(video.path, f"is damaged: frame {position} is lost")
                return self._converter.reformat(self._frame, format="rgb24").to_ndarray()
        except Unreadable:
            self.close()
            raise

    def upright(self, video: Video, position: int) -> np.ndarray:
        """Turned as a player shows it, which a phone's video needs."""
        return np.rot90(self.picture(video, position), round(self._frame.rotation / 90))

    def close(self) -> None:
        if self._container:
            self._container.close()
        self._video = self._container = None

    def _start(self, video: Video, keyframe: int) -> None:
        if video is not self._video or not keyframe:
            self.close()
            self._video, self._container = video, _open(video.path)
            # Otherwise a decoder paints over damage, and says nothing.
            self._container.streams.video[0].options = {"err_detect": "crccheck+buffer+explode"}
        stream = self._container.streams.video[0]
        if keyframe:
            self._container.seek(int(video.stamps[keyframe]), stream=stream)
        self._frames, self._position = self._container.decode(stream), -1

    def _reach(self, video: Video, position: int) -> bool:
        while self._position < position and (frame := next(self._frames, None)):
            self._frame, self._position = frame, int(video.stamps.searchsorted(frame.pts))
            if frame.is_corrupt:
                raise Unreadable(video.path, f"is damaged at frame {self._position}")
        return self._position == position and self._frame.pts == video.stamps[position]


def _open(path: Path) -> Any:
    if not path.is_file():  # A pipe would block.
        raise FileNotFoundError
    return av.open(f"file:{path}", container_options=_CONTAINERS, metadata_errors="ignore")
