"""Examples from a folder of pictures for each class."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rlplatform.algorithms.classifier.classes import (
    Classes,
    Examples,
    in_order,
)
from rlplatform.algorithms.classifier.config import ClassifierConfig, LabelledConfig
from rlplatform.algorithms.classifier.labels import MOST_CLASSES
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data import pictures
from rlplatform.data.dataset import Problem, Unreadable, describe
from rlplatform.data.formats.detect import is_dataset
from rlplatform.data.stats import named
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.storage import cache

log = logging.getLogger(__name__)
PICTURE = "image"  # the camera of a folder of pictures


def class_folders(root: Path) -> dict[str, list[Path]]:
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


def from_folders(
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
    classes, success, label = in_order(classes, label, known, settings, numbers=False)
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
