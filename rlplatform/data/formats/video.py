"""Reading a video's frames by position, and finding the positions of an episode's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import DEPTH, MAX_PIXELS, reading

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
# Some formats are playlists, which would have FFmpeg open other files, or the network.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
_PYAV = int(av.__version__.partition(".")[0])
# A tag may not be UTF-8. PyAV has to be told to accept that until 19, which drops the argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _PYAV < 19 else {}
Span = tuple[int, int]  # the first position, and the one after the last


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
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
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
        """Return a frame rotated as a player would show it, which a phone's video needs."""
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
            codec = self._container.streams.video[0].codec_context
            codec.options = {"err_detect": "crccheck+buffer+explode"}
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
    return av.open(f"file:{path}", container_options=_CONTAINERS, **_ANY_TAGS)


def place_spans(
    video: Video, claims: Mapping[int, tuple[float, float]], fps: float
) -> dict[int, Span]:
    """The frames of each episode in a shared video, from the seconds that it claims.

    Writers add up rounded durations, so a late episode's offset can be frames off. Rounding each
    duration and gap to whole frames before adding them up gives the true positions.
    """
    seconds = video.seconds
    period = frame_period(video, fps)
    counted, position, time = {}, 0, 0.0
    for episode, (start, stop) in sorted(claims.items(), key=lambda claim: claim[1]):
        first = position + round((start - time) / period)
        position, time = first + round((stop - start) / period), stop
        counted[episode] = first, position
    evenly_spaced = np.abs(seconds - period * np.arange(len(video))).max() < period / 2
    if evenly_spaced or position == len(video):
        return counted

    def nearest(time: float) -> int:  # The video has gaps, so only its own clock can say.
        beyond = round(max(0, time - seconds[-1] - period) / period) + min(0, round(time / period))
        return int(seconds.searchsorted(time - period / 2)) + beyond

    return {episode: (nearest(start), nearest(stop)) for episode, (start, stop) in claims.items()}


def check_span(video: Video, spans: Mapping[int, Span], episode: int) -> Span:
    first, stop = spans[episode]
    if not 0 <= first < stop <= len(video):
        raise Unreadable(
            video.path,
            f"has {len(video)} frames, and the metadata puts the episode at {first} to {stop}, "
            "as after a faulty merge or a download that was cut short",
        )
    for other, (start, end) in spans.items():
        # A span that is itself out of range says nothing against this one.
        if other != episode and 0 <= start < stop and first < end <= len(video):
            raise Unreadable(video.path, "has frames that the metadata gives to two episodes")
    return first, stop


def pair_rows(
    video: Video, span: Span, rows: int, times: np.ndarray | None, fps: float
) -> tuple[np.ndarray, str | None]:
    """Return each row's position in the video, and a warning if the pairing is uncertain."""
    first, stop = span
    seconds = (video.stamps[first:stop] - video.stamps[first]) * video.tick
    half = frame_period(video, fps) / 2
    if len(seconds) == rows:
        warning = None
        if times is not None and not (np.abs(times - seconds) < half).all():
            warning = "disagrees with the rows' timestamps. It has a frame for each row, so they "
            warning += "are paired by position"
        return np.arange(first, stop), warning
    counts = f"has {len(seconds)} frames for the episode's {rows} rows"
    if times is None:
        raise Unreadable(video.path, f"{counts}, and there are no timestamps to match them by")
    nearest = ((seconds[1:] + seconds[:-1]) / 2).searchsorted(times)
    if len(far := np.flatnonzero(~(np.abs(seconds[nearest] - times) <= half * 1.001))):
        raise Unreadable(video.path, f"{counts}, and none at {times[far[0]]:.3f} s (row {far[0]})")
    return first + nearest, "has more or fewer frames than rows, so they are matched by timestamp"


def frame_period(video: Video, fps: float) -> float:
    """Return the mean seconds between frames, leaving out any gaps in the video."""
    if len(video) < 2:
        return 1 / fps
    steps = np.diff(video.stamps)
    return float(steps[steps < 1.5 * np.median(steps)].mean() * video.tick)
