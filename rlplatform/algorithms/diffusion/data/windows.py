"""Windows of consecutive steps, and the split of videos into training, validation and test."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.diffusion.config import ProceduresConfig
from rlplatform.algorithms.diffusion.data.procedures import AnnotatedVideo, Procedures, Step
from rlplatform.algorithms.diffusion.planner import SECONDS
from rlplatform.core.errors import fold
from rlplatform.core.seeding import derive_seed

PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Windows:
    video: np.ndarray  # [N], an index into the list of videos
    task: np.ndarray  # [N]
    actions: np.ndarray  # [N, T]
    spans: np.ndarray  # [N, T, 2], each step's first and last second

    def rows(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows [N, 3] of each window's start and goal, in the table of features."""
        length = lengths[self.video, None]
        offset = (np.cumsum(lengths) - lengths)[self.video, None]
        start = np.minimum(self.spans[:, :1, 0], length - SECONDS).clip(0)
        goal = (self.spans[:, -1:, 1] + 1 - SECONDS).clip(0)
        first, last = (np.minimum(x + np.arange(SECONDS), length - 1) for x in (start, goal))
        return offset + first, offset + last


def slide(steps: list[Step], horizon: int) -> list[list[Step]]:
    """Cut every window of `horizon` steps. A short video is padded with its first step."""
    padded = steps[:1] * (horizon - len(steps)) + steps
    return [padded[first : first + horizon] for first in range(len(padded) - horizon + 1)]


def build_windows(
    videos: Sequence[AnnotatedVideo], horizon: int, lengths: np.ndarray | None
) -> Windows:
    """`lengths` holds each video's number of feature rows, or None if there are no features."""
    place, task, steps = [], [], []
    for index, video in enumerate(videos):
        last = math.inf if lengths is None else lengths[index] - 1
        for window in video.windows or slide(video.steps, horizon):
            place.append(index)
            task.append(video.task)
            steps.append([(a, math.floor(s), min(math.ceil(e), last)) for s, e, a in window])
    table = np.array(steps, np.int64).reshape(-1, horizon, 3)
    actions = np.ascontiguousarray(table[..., 0])
    return Windows(np.array(place, np.int64), np.array(task, np.int64), actions, table[..., 1:])


def assign_parts(procedures: Procedures, config: ProceduresConfig) -> dict[str, str]:
    videos, own = procedures.videos, procedures.kind in ("own", "synthetic")
    test = _hold_out(videos, config.test, config) if own else {v.name for v in videos if v.test}
    validation = _hold_out([v for v in videos if v.name not in test], config.validation, config)
    parts = dict.fromkeys((video.name for video in videos), "train")
    return parts | dict.fromkeys(validation, "validation") | dict.fromkeys(test, "test")


def _hold_out(videos: Sequence[AnnotatedVideo], share: float, config: ProceduresConfig) -> set[str]:
    """Hold out a similar share of each task. A task's last video is taken only as a last resort."""
    by_task = defaultdict(list)
    for video in videos:
        draw = derive_seed(config.split_seed, "split", fold(video.name))
        by_task[video.task].append((draw, video.name))
    turns = sorted(
        ((place + 1) / len(members), draw, name)
        for members in by_task.values()
        for place, (draw, name) in enumerate(sorted(members))
    )
    return {name for *_, name in turns[: max(1, round(share * len(videos))) if share else 0]}
