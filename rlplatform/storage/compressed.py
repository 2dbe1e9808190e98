"""Pictures in the cache as compressed packets, one for each, which are read in any order.

`h264` is lossy, and for colour. It has a keyframe every few pictures, so that reaching any of them
is cheap. It stays in RGB, so it takes pictures of any size, keeps colour at full resolution, and
decodes straight to channels. `zlib` is exact, and takes any number of channels.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple

import av
import numpy as np

from rlplatform.core import machine
from rlplatform.core.errors import InputError
from rlplatform.storage import cache
from rlplatform.storage.array_file import DAMAGED, ArrayFile

Codec = Literal["h264", "zlib"]
FORMAT_VERSION = 1  # It is part of every key. Raise it if the files or the encoding change.
NOTE = "compressed.json"
LAYOUT = {"sizes": ((0,), "int64"), "keyframes": ((0,), "bool"), "packets": ((0,), "uint8")}
SHRINKS_BY = {"h264": 15, "zlib": 2}  # cautious guesses, for the check of free space
MOST_THREADS = 8  # that decode one batch
_X264 = {
    "preset": "superfast",
    "tune": "fastdecode",
    "x264-params": "qp=28:keyint=4:scenecut=0:bframes=0:cpu-independent=1",
}


class Packet(NamedTuple):
    data: bytes
    is_keyframe: bool  # If not, it needs the packets since the last one that is.


def note(codec: Codec, shape: tuple[int, ...]) -> dict[str, Any]:
    """What a pack says of itself, in the file NOTE. `shape` is a picture's, [C, h, w]."""
    return {"format_version": FORMAT_VERSION, "codec": codec, "shape": shape}


def compress(
    pieces: Iterable[tuple[int, np.ndarray]], counts: Sequence[int], codec: Codec
) -> Iterator[tuple[int, list[Packet]]]:
    """Encode numbered pieces [n, C, h, w]. A part's packets depend on its own pictures alone."""
    part = None
    for number, pictures in pieces:
        if codec == "zlib":
            yield number, [Packet(zlib.compress(x.tobytes(), 1), True) for x in pictures]
            continue
        if number != part:
            part, encoder, done = number, _encoder(*pictures.shape[2:]), 0
        packets = []
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(np.stack(picture, -1), "rgb24")
            frame.pts, done = done, done + 1
            packets += encoder.encode(frame)
        if done == counts[number]:
            packets += encoder.encode(None)
        yield number, [Packet(bytes(each), each.is_keyframe) for each in packets]


def store(packets: Sequence[Packet], append: cache.Append) -> None:
    append("sizes", np.array([len(each.data) for each in packets]))
    append("keyframes", np.array([each.is_keyframe for each in packets]))
    append("packets", np.frombuffer(b"".join(each.data for each in packets), np.uint8))


def _encoder(height: int, width: int) -> Any:
    encoder: Any = av.CodecContext.create("libx264rgb", "w")
    encoder.height, encoder.width, encoder.pix_fmt = height, width, "rgb24"
    encoder.time_base, encoder.options = Fraction(1, 30), dict(_X264)
    # The result depends on the number of threads, so that is the same on every machine.
    encoder.thread_type, encoder.thread_count = "FRAME", 4
    return encoder


class CompressedPack:
    """A pack's pictures, uint8 [rows, C, h, w]. Only the positions of its packets are in memory."""

    def __init__(self, folder: Path) -> None:
        about, arrays = json.loads((folder / NOTE).read_bytes()), cache.load(folder)
        self._codec, self._packets = about["codec"], ArrayFile(folder / "packets.npy")
        self.shape, self.dtype = (len(arrays["sizes"]), *about["shape"]), np.dtype(np.uint8)
        self._edges = np.concatenate([[0], np.cumsum(arrays["sizes"])])
        self._is_keyframe = np.array(arrays["keyframes"])
        self._keyframes = np.flatnonzero(self._is_keyframe)
        self._idle_decoders: SimpleQueue[Any] = SimpleQueue()

    def packets(self, start: int, stop: int) -> list[Packet]:
        edges = self._edges[start : stop + 1] - self._edges[start]
        data = self._packets.read(int(self._edges[start]), np.empty(edges[-1], np.uint8))
        spans = zip(edges, edges[1:], self._is_keyframe[start:stop].tolist(), strict=False)
        return [Packet(data[first:last].tobytes(), key) for first, last, key in spans]

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        """Rows that follow the same keyframe are decoded together, and the others in parallel."""
        assert axis == 0
        flat = rows.ravel()
        values = np.empty((len(flat), *self.shape[1:]), self.dtype)
        keyframes = self._keyframes[self._keyframes.searchsorted(flat, side="right") - 1]

        def fill(keyframe: int) -> None:
            places = np.flatnonzero(keyframes == keyframe)
            try:
                frames = self._decode(self.packets(keyframe, flat[places].max() + 1))
                for at in places:
                    for channel, plane in enumerate(frames[flat[at] - keyframe]):
                        values[at, channel] = plane
            except (av.FFmpegError, zlib.error, ValueError):
                raise InputError(DAMAGED) from None

        with ThreadPoolExecutor(min(MOST_THREADS, machine.cores()), "decoder") as pool:
            list(pool.map(fill, np.unique(keyframes)))
        return values.reshape(*rows.shape, *self.shape[1:])

    def _decode(self, packets: list[Packet]) -> list[Any]:
        """Each picture's channels. Both libraries release the GIL while they decode."""
        if self._codec == "zlib":
            pixels = (np.frombuffer(zlib.decompress(each.data), np.uint8) for each in packets)
            return [each.reshape(self.shape[1:]) for each in pixels]
        try:
            decoder = self._idle_decoders.get_nowait()
        except Empty:
            decoder = av.CodecContext.create("h264", "r")
            decoder.thread_count = 1
        pictures = []
        for packet in packets:
            (frame,) = decoder.decode(av.Packet(packet.data))
            green, blue, red = map(_as_array, frame.planes)
            pictures.append((red, green, blue))
        self._idle_decoders.put(decoder)
        return pictures


def _as_array(plane: Any) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
