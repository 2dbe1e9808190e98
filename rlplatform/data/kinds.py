"""Reading a column as a camera, or a camera as a column, where a model or a setting asks for it.

The readers tell pictures from states by `image_axes`, as environments do. But an environment can
say more than an array can: its `MultiBinary` is a state in any shape, for example.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, image_axes
from rlplatform.data.config import BehaviourConfig, SourceConfig
from rlplatform.data.dataset import Clip, Columns, Dataset, RecordedEpisode, Unreadable
from rlplatform.data.matching import counterpart
from rlplatform.data.stats import named


def apply_picture_ranges(dataset: Dataset, config: SourceConfig) -> None:
    """A column that is given a range is a picture, even if it has no axis of channels."""
    names = [*dataset.cameras]
    for episode in dataset.episodes if config.picture_range else ():
        with suppress(Unreadable):
            names += episode.read()
            break
    for word, ends in config.picture_range.items():
        name = named(word, names, "dataset.picture_range")
        dataset.given_ranges[name] = ends
        if name not in dataset.cameras:
            as_camera(dataset, name)


def read_as(dataset: Dataset, config: BehaviourConfig, wanted: Sequence[Input] | None) -> None:
    """Make each array the kind of input that it stands for. None means that any inputs will do."""
    given = _given_columns(dataset, config)
    for name, (shape, dtype) in dataset.declared.items():
        camera, key = name in dataset.cameras, given.get(name, name)
        if dtype == "video" or not (axes := image_axes(shape, "uint8")):
            continue
        dtype = "uint8" if dtype == "image" else dtype
        offered = Input((key or name,), "image" if camera else "state", shape, dtype, axes)
        others = [each for each in wanted or () if name not in given or each.name == key]
        other = counterpart(offered, others)
        if camera and offered.picture_shape[0] != 3 and (other or wanted is None):
            dataset.own_channels.add(name)
        if name in dataset.given_ranges:
            continue
        if camera and ((other and other.kind != "image") or (not key and dtype != "uint8")):
            as_column(dataset, name)
        elif not camera and other and other.kind == "image":
            as_camera(dataset, name)


def _given_columns(dataset: Dataset, config: BehaviourConfig) -> Mapping[str, str | None]:
    """The key that each named column is given to, or None if it is sliced or joined."""
    given = {}
    for key, texts in config.observations.items():
        for text in texts or ():
            word, sliced, _ = text.strip().partition("[")
            with suppress(InputError):  # It is reported when the columns are mapped.
                name = named(word, dataset.declared, "")
                given[name] = None if sliced or len(texts or ()) > 1 else key
    return given


def as_column(dataset: Dataset, name: str) -> None:
    def read(episode: RecordedEpisode) -> Columns:
        return episode.read() | {name: np.stack(list(episode.clip(name).decode()))}

    # A reader keeps the list of cameras that it was made with.
    dataset.cameras = [camera for camera in dataset.cameras if camera != name]
    dataset.episodes = [replace(each, read=partial(read, each)) for each in dataset.episodes]


def as_camera(dataset: Dataset, name: str) -> None:
    following, shape = f"next_{name}", dataset.declared.get(name, ((),))[0]

    def read(episode: RecordedEpisode) -> Columns:
        return {key: x for key, x in episode.read().items() if key not in (name, following)}

    def clip(episode: RecordedEpisode, camera: str) -> Clip:
        if camera != name:
            return episode.clip(camera)
        if (rows := (columns := episode.read()).get(name)) is None:
            raise Unreadable(episode.files[0], "has no pictures for this camera")
        if following in columns and columns[following].shape == rows.shape:
            rows = np.concatenate([rows, columns[following][-1:]])
        if rows.shape[1:] == (math.prod(shape),):
            rows = rows.reshape(-1, *shape)

        def decode() -> Iterator[np.ndarray]:
            return iter(rows)

        return Clip(episode.files, len(rows), decode, "array")

    dataset.cameras = [*dataset.cameras, name]
    dataset.episodes = [
        replace(each, read=partial(read, each), clip=partial(clip, each))
        for each in dataset.episodes
    ]
