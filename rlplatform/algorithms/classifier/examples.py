"""Labelled frames in the cache, from a dataset or from a folder of pictures for each class."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np

from rlplatform.algorithms.classifier.classes import Classes, Examples, in_order
from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.classifier.folders import class_folders, from_folders
from rlplatform.algorithms.classifier.labels import read_labels
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data.formats.detect import is_dataset, open_dataset
from rlplatform.data.frames import CameraFrames
from rlplatform.data.sources import Source, as_input
from rlplatform.data.stats import DatasetStats, named
from rlplatform.nn.prepare import prepared_sides
from rlplatform.storage import cache
from rlplatform.storage.downloads import local_copy


@contextmanager
def open_examples(
    config: ClassifierConfig, known: Classes | None = None, labelled: bool = True
) -> Iterator[tuple[Examples, list[cache.Entry]]]:
    """The entries have yet to be built, and can be while it is open.

    Args:
        known: A trained model's classes, not all of which have to occur.
        labelled: False takes every frame of a dataset for the first class.
    """
    root = local_copy(str(config.dataset.path))
    if root.is_dir() and not is_dataset(root) and (classes := class_folders(root)):
        yield from_folders(root, classes, config, known)
    else:
        with open_dataset(config.dataset) as dataset:
            survey = DatasetStats(dataset, config.dataset)
            yield _from_dataset(survey, config, known, labelled)
            survey.warn([*survey.dataset.cameras])


def _from_dataset(
    survey: DatasetStats, config: ClassifierConfig, known: Classes | None, labelled: bool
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
    classes, success, label = in_order(classes, label, known, settings, numbers=True)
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


def _cameras(survey: DatasetStats, config: ClassifierConfig) -> list[Input]:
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
