"""A dataset of any format, under the names and in the shapes that LeRobot's policies look for."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data.column_mapping import usual_states
from rlplatform.data.dataset import Clip, Columns, Dataset, RecordedEpisode, Unreadable
from rlplatform.data.frames import CameraFrames, reading_of
from rlplatform.data.stats import ACTIONS, BOOKKEEPING, REWARDS, SUCCESSES, TERMINALS, DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.storage import cache

STATE = "observation.state"
_FLAGS = {
    "next.success": SUCCESSES,
    "next.terminated": TERMINALS,
    "next.truncated": ("truncations", "timeouts", "truncated"),
}
_OBSERVED = r"^(observations?|obs)([./]|$)(images[./])?"


def with_lerobot_names(stats: DatasetStats) -> Dataset:
    """Each column has one row for each frame, so an episode's final observation is left out."""
    dataset, own = stats.dataset, stats.dataset.format.startswith("lerobot")
    if own:
        names = {name: name for name in [*stats.columns, *dataset.cameras]}
    else:
        names = _new_names(stats)
    parts: dict[str, list[str]] = {}  # the columns that each new one is made of
    for name, new in names.items():
        if name not in (*BOOKKEEPING, *dataset.cameras):
            parts.setdefault(new, []).append(name)
    cameras = {names[camera]: camera for camera in dataset.cameras}
    images = {
        camera: CameraFrames(stats, camera, cache.file_digest).as_input(None)
        for camera in stats.cameras
        if stats.picture(camera).picture_shape[0] == 3
    }

    def read(episode: RecordedEpisode) -> Columns:
        found = episode.read()
        columns = {
            new: _joined([_rows(name, found[name], episode.frames) for name in old])
            for new, old in parts.items()
            if found.keys() >= set(old)
        }
        return columns if own else _as_usual(columns, episode.frames)

    def clip(episode: RecordedEpisode, camera: str) -> Clip:
        stored = episode.clip(cameras[camera])
        image = images.get(cameras[camera])
        return replace(stored, decode=partial(_as_rgb, stored, image)) if image else stored

    return replace(
        dataset,
        episodes=[
            replace(e, read=partial(read, e), clip=partial(clip, e)) for e in dataset.episodes
        ],
        cameras=list(cameras),
        problems=[replace(x, column=names.get(x.column or "", x.column)) for x in dataset.problems],
        joints={new: x for new, old in parts.items() if (x := _joints(stats, old))},
        categories={names[name]: x for name, x in dataset.categories.items() if name in names},
        states=None,
        declared={},
        ranges={},
    )


def _new_names(stats: DatasetStats) -> dict[str, str]:
    """Only the usual states become observations, since policies see every column so named."""
    dataset, names = stats.dataset, {}
    for new, usual in {"action": ACTIONS, "next.reward": REWARDS, **_FLAGS}.items():
        name = stats.first(usual)
        if name and (new == "action" or math.prod(stats.columns[name].shape) == 1):
            names[name] = new
    for name in usual_states(stats):
        names[name] = (
            f"observation.{_key(name) or 'state'}" if name in dataset.categories else STATE
        )
    for name in stats.columns:
        if name not in names and not name.startswith("next_obs"):  # Those repeat the next row.
            names[name] = f"complementary_info.{_key(name) or name}"
    names |= {name: f"observation.images.{_key(name) or 'camera'}" for name in dataset.cameras}
    for new, count in Counter(names.values()).items():
        if count > 1 and new != STATE:
            old = " and ".join(name for name in names if names[name] == new)
            raise InputError(f"In {dataset.root}, {old} would both become {new}. Rename one.")
    return names


def _key(name: str) -> str:
    """LeRobot makes folders of its names, and allows no slash in them."""
    return re.sub(r"[^\w-]+", ".", re.sub(_OBSERVED, "", name)).strip(".")


def _joints(stats: DatasetStats, columns: list[str]) -> list[str] | None:
    """Where columns are joined, values that have no names are called after their column."""
    joints = stats.dataset.joints
    if len(columns) == 1:
        return joints.get(columns[0])
    names = []
    for column in columns:
        own = joints.get(column) or range(math.prod(stats.columns[column].shape))
        names += [f"{_key(column)}.{each}" for each in own]
    return names


def _rows(name: str, values: np.ndarray, frames: int) -> np.ndarray:
    """A row beyond the frames is the final observation, or in Minari's infos the reset's."""
    if len(values) != frames + 1:
        return values
    return values[1:] if name.startswith("infos/") else values[:-1]


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    if len(columns) == 1:
        return columns[0]
    rows = min(map(len, columns))  # Too few are reported as a fault of the new column.
    return np.concatenate([each[:rows].reshape(rows, -1) for each in columns], axis=1)


def _as_usual(columns: Columns, frames: int) -> Columns:
    """Some formats play on after a termination. As in training, only the last row's counts."""
    last = np.arange(frames) == frames - 1
    for name, values in columns.items():
        if name in _FLAGS:
            columns[name] = values.ravel() != 0
            columns[name][:-1] &= name == "next.success"
        elif name in (STATE, "action", "next.reward"):
            whole = values.dtype.kind in "iu" and name != "next.reward"
            columns[name] = values.reshape(len(values), -1).astype(
                np.int64 if whole else np.float32
            )
    return columns | {"next.done": last}


def _as_rgb(clip: Clip, image: Input) -> Iterator[np.ndarray]:
    """[h, w, 3] of uint8, with the black and white that training would find."""
    for picture in clip.decode():
        if picture.shape != image.shape:
            cause = f"has pictures of {list(picture.shape)}, after some of {list(image.shape)}"
            raise Unreadable(clip.files[0], cause)
        if image.axes != "h w c" or reading_of(image):
            prepared = prepare_image(as_tensor(picture)[None], image, image.picture_shape[1:])
            picture = prepared[0].permute(1, 2, 0).numpy()
        yield picture
