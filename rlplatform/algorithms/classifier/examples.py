"""Labelled frames in the cache, from a dataset or from a folder of pictures for each class."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rlplatform.algorithms.classifier.config import ClassifierConfig, LabelledConfig
from rlplatform.algorithms.classifier.labels import MOST_CLASSES, read_labels
from rlplatform.console import progress_bar
from rlplatform.data import cache, pictures
from rlplatform.data.dataset import Problem, Unreadable, describe
from rlplatform.data.fit import Source, as_input
from rlplatform.data.formats.detect import is_dataset, open_dataset
from rlplatform.data.frames import CameraFrames
from rlplatform.data.spaces import Input
from rlplatform.data.survey import Survey, named
from rlplatform.errors import InputError
from rlplatform.nn.prepare import as_tensor, prepare_image, prepared_sides

log = logging.getLogger(__name__)
PICTURE = "image"  # the camera of a folder of pictures
_SUCCESS = r"success(ful|es)?|succeeded|positives?|pos|yes|true|done|good"
_NOT = r"(not|no|non|un)[ _-]?"
Classes = tuple[tuple[str, ...], int]  # their names, and the position of the success


@dataclass(frozen=True)
class Examples:
    """N frames, with each episode's together and in order."""

    fingerprint: str
    cameras: tuple[Input, ...]  # each with its `size`
    frames: tuple[Path, ...]  # the cache's entry for each camera
    classes: tuple[str, ...]
    success: int
    label: np.ndarray  # [N], the class's position in `classes`
    episode: np.ndarray  # [N]
    frame: np.ndarray  # [N], within the episode
    files: tuple[str, ...] = ()  # of pictures, which have no order in time

    def caption(self, example: int) -> str:
        place = f"episode {self.episode[example]}, frame {self.frame[example]}"
        return self.files[example] if self.files else place


@contextmanager
def open_examples(
    config: ClassifierConfig, known: Classes | None = None, labelled: bool = True
) -> Iterator[tuple[Examples, list[cache.Entry]]]:
    """The entries have yet to be built, and can be while it is open.

    Args:
        known: A trained model's classes, not all of which have to occur.
        labelled: False takes every frame of a dataset for the first class.
    """
    root = Path(str(config.dataset.path))
    if root.is_dir() and not is_dataset(root) and (classes := _class_folders(root)):
        yield _from_folders(root, classes, config, known)
    else:
        with open_dataset(config.dataset) as dataset:
            survey = Survey(dataset, config.dataset)
            yield _from_dataset(survey, config, known, labelled)
            survey.warn([*survey.dataset.cameras])


def _from_dataset(
    survey: Survey, config: ClassifierConfig, known: Classes | None, labelled: bool
) -> tuple[Examples, list[cache.Entry]]:
    settings, inputs = config.dataset, _cameras(survey, config)
    blank = {episode.index: np.zeros(episode.frames) for episode in survey.episodes}
    values, source = read_labels(survey, settings) if labelled else (blank, "")
    survey.episodes = [episode for episode in survey.episodes if episode.index in values]
    digest_of = lru_cache(None)(cache.file_digest)
    cameras = [CameraFrames(survey, each.name, digest_of) for each in inputs]
    survey.refuse_faults([each.name for each in inputs])

    # Counted from the end, which is where a recording's one success is.
    kept = {index: np.arange(len(x))[:: -settings.stride][::-1] for index, x in values.items()}
    found, label = np.unique(
        np.concatenate([values[i][kept[i]] for i in kept]), return_inverse=True
    )
    classes = tuple(f"{value:g}" for value in found)
    if len(classes) == 1 and not known:
        raise InputError(
            f"The labels have one class: {source} is {classes[0]} in every frame. Record both "
            "successes and failures, name another column as dataset.label, or give each episode's "
            "first successful frame in a CSV file, as dataset.labels."
        )
    classes, success, label = _in_order(classes, label, known, settings, numbers=True)
    entries = [c.entry(e, e.size or (), kept) for c, e in zip(cameras, inputs, strict=True)]
    examples = Examples(
        cache.digest([[camera.fingerprint for camera in cameras], classes, label.tolist()]),
        tuple(inputs),
        tuple(entry.folder for entry in entries),
        classes,
        success,
        label,
        np.concatenate([np.full(len(frames), index) for index, frames in kept.items()]),
        np.concatenate(list(kept.values())),
    )
    return examples, entries


def _cameras(survey: Survey, config: ClassifierConfig) -> list[Input]:
    settings, declared = config.dataset, survey.dataset.cameras
    if not declared:
        raise InputError(
            f"The dataset in {survey.dataset.root} has no cameras, and the classifier learns from "
            "pictures. Use a recording that has them."
        )
    chosen = [named(word, declared, "dataset.cameras") for word in settings.cameras or []]
    names = list(dict.fromkeys(chosen or survey.cameras or declared))
    survey.refuse_faults([name for name in names if name not in survey.cameras])
    crops = {named(word, names, "dataset.crop"): box for word, box in settings.crop.items()}
    sizes = {named(word, names, "dataset.resize"): size for word, size in settings.resize.items()}
    inputs = []
    for name in names:
        each = replace(as_input(survey, name, (Source(name),)), path=(name,))
        each = replace(each, crop=crops.get(name), size=sizes.get(name))
        if each.picture_shape[0] not in (1, 3) or not each.holds_crop:
            raise InputError(
                f"{name} is {list(each.shape)}. The classifier needs RGB or grey pictures, with "
                f"any "
                "dataset.crop, as [top, left, height, width], inside them."
            )
        inputs.append(replace(each, size=prepared_sides(each, config.model.image_size)))
    return inputs


def _class_folders(root: Path) -> dict[str, list[Path]]:
    """Empty unless some folder in it holds pictures."""
    folders = [
        each for each in root.iterdir() if each.is_dir() and not pictures.is_litter(each.name)
    ]
    if any(map(is_dataset, folders)):
        return {}
    names = sorted((folder.name for folder in folders), key=pictures.natural_order)
    found = {name: pictures.files_under(root / name) for name in names}
    return found if any(_is_picture(file) for files in found.values() for file in files) else {}


def _is_picture(file: Path) -> bool:
    return file.suffix.lower() in pictures.SUFFIXES


def _from_folders(
    root: Path, found: dict[str, list[Path]], config: ClassifierConfig, known: Classes | None
) -> tuple[Examples, list[cache.Entry]]:
    usual, settings = LabelledConfig(), config.dataset
    for key in (
        "episodes",
        "exclude",
        "crop",
        "cameras",
        "stride",
        "label",
        "label_threshold",
        "label_shift",
        "labels",
    ):
        if getattr(settings, key) != getattr(usual, key):
            raise InputError(
                f"dataset.{key} does not apply to folders of pictures. "
                "Leave it out, or set it to its default."
            )
    if others := [file for files in found.values() for file in files if not _is_picture(file)]:
        kinds = ", ".join(sorted({file.suffix or file.name for file in others})[:5])
        log.warning(
            "%d file(s) in %s are no JPEG or PNG (%s), and are left out.", len(others), root, kinds
        )
    found = {name: list(filter(_is_picture, files)) for name, files in found.items()}
    classes = tuple(name for name in found if found[name])
    if not 2 - bool(known) <= len(classes) <= MOST_CLASSES or {"train", "test"} <= set(
        map(str.lower, classes)
    ):
        raise InputError(
            f"{root} has pictures in {', '.join(classes[:5])}. Give a folder with one folder for "
            f"each of 2 to {MOST_CLASSES} classes, such as success/ and failure/. The split is "
            f"made here."
        )
    files = [file for name in classes for file in found[name]]
    label = np.array([position for position, name in enumerate(classes) for _ in found[name]])
    classes, success, label = _in_order(classes, label, known, settings, numbers=False)
    try:
        digests = [cache.file_digest(file) for file in progress_bar(files, "Checking", "picture")]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Remove it.") from None
    sizes = {
        named(word, [PICTURE], "dataset.resize"): size for word, size in settings.resize.items()
    }
    size = sizes.get(PICTURE) or (config.model.image_size,) * 2
    camera = Input((PICTURE,), "image", (*size, 3), "uint8", "h w c", 0, 255, size=size)

    def fill(append: cache.Append) -> None:
        faults = []
        for file in progress_bar(files, "Decoding", "picture"):
            try:
                picture = pictures.read_picture(file)
                given = replace(camera, shape=picture.shape)
                append("frames", prepare_image(as_tensor(picture)[None], given, size).numpy())
            except Unreadable as error:
                faults.append(Problem(error.file, error.cause))
        if faults:
            listed = "".join(f"\n  {line}" for line in describe(faults, root)[:10])
            raise InputError(
                f"{len(faults)} picture(s) in {root} cannot be read:{listed}\nRemove them."
            )

    layout = {"frames": ((len(files), 3, *size), "uint8")}
    entry = cache.Entry({"pictures": cache.digest(digests)}, layout, fill)
    names = tuple(file.relative_to(root).as_posix() for file in files)
    examples = Examples(
        cache.digest([digests, classes, label.tolist()]),
        (camera,),
        (entry.folder,),
        classes,
        success,
        label,
        _groups(names, digests),
        np.zeros(len(files), int),
        names,
    )
    return examples, [entry]


def _groups(names: Sequence[str], digests: Sequence[str]) -> np.ndarray:
    """A subfolder is an episode, in whichever classes it occurs, and copies stay together."""
    folders = [name.split("/")[1] + "/" if name.count("/") > 1 else name for name in names]
    found, ties = np.unique([*folders, *digests], return_inverse=True)
    links = coo_array((np.ones(len(names)), tuple(ties.reshape(2, -1))), (len(found),) * 2)
    return connected_components(links, directed=False)[1][ties[: len(names)]].astype(int)


def _in_order(
    found: tuple[str, ...],
    label: np.ndarray,
    known: Classes | None,
    settings: LabelledConfig,
    numbers: bool,
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """The classes, the success among them, and the labels by their positions."""
    if not known:
        return found, _success(found, settings.success, numbers), label
    if unknown := [name for name in found if name not in known[0]]:
        raise InputError(
            f"The data has the class {unknown[0]}, and the model knows {', '.join(known[0])}. "
            "Label it with those."
        )
    return *known, np.array([known[0].index(name) for name in found])[label]


def _success(classes: Sequence[str], given: str | None, numbers: bool) -> int:
    """A wrong guess would have an agent paid for failure, so names have to be plain."""
    if given is not None:
        flag = {"true": "1", "false": "0"}.get(given.lower()) if numbers else None
        return classes.index(named(flag or given, classes, "dataset.success"))
    if numbers or all(name.isdecimal() for name in classes):
        return len(classes) - 1
    names = [re.sub(r"^[\d\W_]+", "", name.lower()) for name in classes]
    plain = [
        position
        for position, name in enumerate(names)
        if re.fullmatch(_SUCCESS, name)
        or any(re.fullmatch(_NOT + re.escape(name), x) for x in names)
    ]
    if len(plain) != 1:
        raise InputError(
            f"Which of {', '.join(classes)} is the success? Say so, as in "
            f"dataset.success={classes[0]}."
        )
    return plain[0]
