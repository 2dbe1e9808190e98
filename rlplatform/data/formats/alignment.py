"""Which frame of a video belongs to which row of an episode."""

from collections.abc import Mapping

import numpy as np

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.video import Video

Span = tuple[int, int]  # the first position, and the one after the last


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
    """Each row's position in the video, and any doubt about it."""
    first, stop = span
    seconds = (video.stamps[first:stop] - video.stamps[first]) * video.tick
    half = frame_period(video, fps) / 2
    if len(seconds) == rows:
        doubt = None
        if times is not None and not (np.abs(times - seconds) < half).all():
            doubt = "disagrees with the rows' timestamps. It has a frame for each row, so they "
            doubt += "are paired by position"
        return np.arange(first, stop), doubt
    counts = f"has {len(seconds)} frames for the episode's {rows} rows"
    if times is None:
        raise Unreadable(video.path, f"{counts}, and there are no timestamps to match them by")
    nearest = ((seconds[1:] + seconds[:-1]) / 2).searchsorted(times)
    if len(far := np.flatnonzero(~(np.abs(seconds[nearest] - times) <= half * 1.001))):
        raise Unreadable(video.path, f"{counts}, and none at {times[far[0]]:.3f} s (row {far[0]})")
    return first + nearest, "has more or fewer frames than rows, so they are matched by timestamp"


def frame_period(video: Video, fps: float) -> float:
    """In seconds. Gaps are left out, and a coarse clock's rounding averages away."""
    if len(video) < 2:
        return 1 / fps
    steps = np.diff(video.stamps)
    return float(steps[steps < 1.5 * np.median(steps)].mean() * video.tick)
