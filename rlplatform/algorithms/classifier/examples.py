"""Labelled frames in the cache, from a dataset or from a folder of pictures for each class."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rlplatform.algorithms.classifier.config import ClassifierConfig, LabelledConfig
from rlplatform.algorithms.classifier.labels import (
    MOST_CLASSES,
    Classes,
    order_classes,
    read_labels,
)
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data import pictures
from rlplatform.data.dataset import Dataset, Problem, Unreadable, describe
from rlplatform.data.formats.detect import has_metadata, is_dataset, open_as_trained
from rlplatform.data.frames import CameraFrames, Pieces
from rlplatform.data.stats import DatasetStats, named
from rlplatform.nn.prepare import as_tensor, prepare_image, prepared_sides
from rlplatform.storage import cache, eviction
from rlplatform.storage.downloads import local_copy
from rlplatform.storage.parts import PartedEntry, Parts

log = logging.getLogger(__name__)
PICTURE = "image"  # the camera's name, for a folder of pictures
_RECORDING_KEYS = (
    "episodes exclude crop picture_range cache cameras stride label label_threshold label_shift "
    "labels reward unlabelled_share"
)


@dataclass(frozen=True)
class Examples:
    """N labelled frames. The frames of one episode are adjacent and in order."""

    fingerprint: str
    cameras: tuple[Input, ...]  # each with its `size`
    frames: tuple[Parts, ...]  # where each camera's are cached
    classes: tuple[str, ...]
    success: int  # the index of the success class
    label: np.ndarray  # [N], an index into `classes`
    episode: np.ndarray  # [N]
    frame: np.ndarray  # [N], within the episode
    files: tuple[str, ...] = ()  # set only for picture files, which have no order in time
    source: str = ""  # where the dataset was found
    samples: Parts | None = None  # a few exact frames of each episode, if `frames` are not exact
    weight: np.ndarray | None = None  # [N], in drawing. It is None for picture files.

    def caption(self, example: int) -> str:
        place = f"episode {self.episode[example]}, frame {self.frame[example]}"
        return self.files[example] if self.files else place


@dataclass(frozen=True)
class Trained:
    """What a stored model says of the data that it learned from."""

    cameras: Sequence[Input] = ()
    source: str | None = None  # as `trained_on` for `open_dataset`
    fingerprint: str | None = None  # set if the data has to be the same


@contextmanager
def open_examples(
    config: ClassifierConfig,
    known: Classes | None = None,
    labelled: bool = True,
    trained: Trained = Trained(),
) -> Iterator[tuple[Examples, list[PartedEntry]]]:
    """Yield the examples and their cache entries, which must be built inside the block.

    Args:
        known: A trained model's classes. The data need not contain all of them.
        labelled: If False, no labels are read, and every frame gets the first class.
    """

    def checked(examples: Examples) -> Examples:
        if trained.fingerprint not in (None, examples.fingerprint):
            raise InputError(
                f"The frames or labels in {config.dataset.path} have the fingerprint "
                f"{examples.fingerprint}, and this run was trained on {trained.fingerprint}. Point "
                "dataset.path and dataset.labels at those files, or use another name."
            )
        return examples

    def read(dataset: Dataset) -> tuple[DatasetStats, Examples, list[PartedEntry]]:
        stats = DatasetStats(dataset, config.dataset)
        examples, entries = _from_dataset(stats, config, known, labelled, trained.cameras)
        return stats, checked(examples), entries

    with eviction.holding():
        if isinstance(location := config.dataset.path, str) and not has_metadata(location):
            root = local_copy(location)
            if root.is_dir() and not is_dataset(root) and (classes := _class_folders(root)):
                examples, entries = _from_folders(root, classes, config, known)
                yield checked(examples), entries
                return
        with open_as_trained(config.dataset, trained.source, read) as (stats, examples, entries):
            yield examples, entries
            stats.warn([*stats.dataset.cameras])


def _from_dataset(
    stats: DatasetStats,
    config: ClassifierConfig,
    known: Classes | None,
    labelled: bool,
    stored: Sequence[Input],
) -> tuple[Examples, list[PartedEntry]]:
    settings, inputs = config.dataset, _cameras(stats, config)
    blank = {episode.index: np.zeros(episode.frames) for episode in stats.episodes}
    values, source = read_labels(stats, settings) if labelled else (blank, "")
    stats.episodes = [episode for episode in stats.episodes if episode.index in values]
    digest_of = lru_cache(None)(cache.file_digest)
    cameras = [CameraFrames(stats, each.name, digest_of) for each in inputs]
    stats.refuse_faults([each.name for each in inputs])
    for number, (each, camera) in enumerate(zip(inputs, cameras, strict=True)):
        if each.dtype != "uint8":
            image = camera.as_input(next((x for x in stored if x.name == each.name), None))
            inputs[number] = replace(each, low=image.low, high=image.high)

    # The stride counts back from the last frame, which is often an episode's only success.
    kept = {index: np.arange(len(x))[:: -settings.stride][::-1] for index, x in values.items()}
    kept = {index: frames[~np.isnan(values[index][frames])] for index, frames in kept.items()}
    kept_values = np.concatenate([values[index][kept[index]] for index in kept])
    found, label = np.unique(kept_values, return_inverse=True)
    classes = tuple(f"{value:g}" for value in found)
    if len(classes) == 1 and not known:
        raise InputError(
            f"The labels have one class: {source} is {classes[0]} in every frame. Record both "
            "successes and failures, name another column as dataset.label, or give each episode's "
            "first successful frame in a CSV file, as dataset.labels. If every episode ends in "
            "success, set dataset.reward=success and dataset.success_frames=1."
        )
    classes, success, label = order_classes(classes, label, known, settings, numbers=True)
    entries = [c.entry(e, e.size or (), kept) for c, e in zip(cameras, inputs, strict=True)]
    parts, samples = tuple(entry.parts for entry in entries), None
    if entries[0].codec == "h264":
        few = {index: sample_of(frames) for index, frames in kept.items()}
        entries.append(cameras[0].entry(inputs[0], inputs[0].size or (), few, raw=True))
        samples = entries[-1].parts
    examples = Examples(
        cache.digest([[camera.fingerprint for camera in cameras], classes, label.tolist()]),
        tuple(inputs),
        parts,
        classes,
        success,
        label,
        np.concatenate([np.full(len(frames), index) for index, frames in kept.items()]),
        np.concatenate(list(kept.values())),
        source=str(stats.dataset.root),
        samples=samples,
        weight=np.concatenate([np.full(len(kept[e.index]), e.weight) for e in stats.episodes]),
    )
    return examples, entries


def sample_of(rows: np.ndarray) -> np.ndarray:
    """The few of an episode's frames by which it is recognised."""
    return rows[:: math.ceil(len(rows) / 8)]


def _cameras(stats: DatasetStats, config: ClassifierConfig) -> list[Input]:
    settings, declared = config.dataset, stats.dataset.cameras
    if not declared:
        raise InputError(
            f"The dataset in {stats.dataset.root} has no cameras, and the classifier learns from "
            "pictures. Use a recording that has them."
        )
    chosen = [named(word, declared, "dataset.cameras") for word in settings.cameras or []]
    colours = [name for name, camera in stats.cameras.items() if camera.dtype == "uint8"]
    names = list(dict.fromkeys(chosen or colours or stats.cameras or declared))
    stats.refuse_faults([name for name in names if name not in stats.cameras])
    crops = {named(word, names, "dataset.crop"): box for word, box in settings.crop.items()}
    sizes = {named(word, names, "dataset.resize"): size for word, size in settings.resize.items()}
    inputs = []
    for name in names:
        each = replace(stats.picture(name), crop=crops.get(name), size=sizes.get(name))
        if each.dtype == "uint8" and name in stats.dataset.given_ranges:
            raise InputError(
                f"dataset.picture_range names {name}, and a classifier always reads uint8 from 0 "
                "to 255. Leave it out."
            )
        if each.picture_shape[0] not in (1, 3) or not each.holds_crop:
            raise InputError(
                f"{name} is {list(each.shape)}. The classifier needs RGB or grey pictures, and "
                "dataset.crop, as [top, left, height, width], must lie inside them."
            )
        inputs.append(replace(each, size=prepared_sides(each, config.model.image_size)))
    return inputs


def _class_folders(root: Path) -> dict[str, list[Path]]:
    """Each subfolder's files, by its name. It is empty if no subfolder holds a picture."""
    folders = [x for x in root.iterdir() if x.is_dir() and not pictures.is_system_file(x.name)]
    if any(map(is_dataset, folders)):
        return {}
    names = sorted((folder.name for folder in folders), key=pictures.natural_order)
    found = {name: pictures.files_under(root / name) for name in names}
    return found if any(_is_picture(file) for files in found.values() for file in files) else {}


def _is_picture(file: Path) -> bool:
    return file.suffix.lower() in pictures.SUFFIXES


def _from_folders(
    root: Path, found: dict[str, list[Path]], config: ClassifierConfig, known: Classes | None
) -> tuple[Examples, list[PartedEntry]]:
    defaults, settings = LabelledConfig(), config.dataset
    for key in _RECORDING_KEYS.split():
        if getattr(settings, key) != getattr(defaults, key):
            raise InputError(
                f"dataset.{key} does not apply to folders of pictures. "
                "Leave it out, or set it to its default."
            )
    if others := [file for files in found.values() for file in files if not _is_picture(file)]:
        kinds = ", ".join(sorted({file.suffix or file.name for file in others})[:5])
        log.warning(f"{len(others)} file(s) in {root} are not pictures ({kinds}) and are left out.")
    found = {name: list(filter(_is_picture, files)) for name, files in found.items()}
    classes = tuple(name for name in found if found[name])
    already_split = {"train", "test"} <= set(map(str.lower, classes))
    if already_split or not (1 if known else 2) <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"{root} has pictures in {', '.join(classes[:5])}. Give a folder with one folder for "
            f"each of 2 to {MOST_CLASSES} classes, such as success/ and failure/. The run makes "
            "its own split into training and test."
        )
    files = [file for name in classes for file in found[name]]
    label = np.array([position for position, name in enumerate(classes) for _ in found[name]])
    classes, success, label = order_classes(classes, label, known, settings, numbers=False)
    try:
        digests = [cache.file_digest(file) for file in progress_bar(files, "Checking", "picture")]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Remove it.") from None
    sizes = {named(x, [PICTURE], "dataset.resize"): size for x, size in settings.resize.items()}
    size = sizes.get(PICTURE) or (config.model.image_size,) * 2
    camera = Input((PICTURE,), "image", (*size, 3), "uint8", "h w c", 0, 255, size=size)

    def make(numbers: list[int]) -> Pieces:
        faults = []
        for number in progress_bar(numbers, "Decoding", "picture"):
            try:
                picture = pictures.read_picture(files[number])
                given = replace(camera, shape=picture.shape)
                yield number, prepare_image(as_tensor(picture)[None], given, size).numpy()
            except Unreadable as error:
                faults.append(Problem(error.file, error.cause))
        if faults:
            listed = "".join(f"\n  {line}" for line in describe(faults, root)[:10])
            raise InputError(
                f"{len(faults)} picture(s) in {root} cannot be read:{listed}\nRemove them."
            )

    layout = {"frames": ((len(files), 3, *size), "uint8")}
    whole, parts = {"pictures": cache.digest(digests)}, [(each, 1) for each in digests]
    entry = PartedEntry(whole, layout, "pictures", parts, make, f"pictures in {root.absolute()}")
    names = tuple(file.relative_to(root).as_posix() for file in files)
    examples = Examples(
        cache.digest([digests, classes, label.tolist()]),
        (camera,),
        (entry.parts,),
        classes,
        success,
        label,
        _groups(names, digests),
        np.zeros(len(files), int),
        names,
    )
    return examples, [entry]


def _groups(names: Sequence[str], digests: Sequence[str]) -> np.ndarray:
    """Number the groups that a split keeps whole: subfolders of one name, and identical files."""
    folders = [name.split("/")[1] + "/" if name.count("/") > 1 else name for name in names]
    found, ties = np.unique([*folders, *digests], return_inverse=True)
    links = coo_array((np.ones(len(names)), tuple(ties.reshape(2, -1))), (len(found),) * 2)
    return connected_components(links, directed=False)[1][ties[: len(names)]].astype(int)
