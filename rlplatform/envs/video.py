"""Recording an episode as an MP4 that browsers can play."""

import io
from fractions import Fraction

import av
import numpy as np

_LONGEST_SIDE = 480


class VideoRecorder:
    """Encodes frames as they come, so that a long episode takes little memory."""

    def __init__(self, fps: float) -> None:
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        rate = Fraction(max(1.0, min(fps, 120.0))).limit_denominator(100)
        self._stream = self._container.add_stream("libx264", rate, {"preset": "veryfast"})
        self._stream.thread_count = 1
        self._empty = True

    def add(self, picture: np.ndarray) -> None:
        """Add an RGB picture, [h, w, 3] of uint8."""
        if self._empty:
            shrink = max(1.0, max(picture.shape[:2]) / _LONGEST_SIDE)
            even = [max(2, round(side / shrink / 2) * 2) for side in picture.shape[:2]]
            self._stream.height, self._stream.width = even
            self._stream.pix_fmt = "yuv420p"
            self._empty = False
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()
