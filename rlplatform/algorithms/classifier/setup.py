"""All that comes before Ray starts: labels, the split, the backbone, decoding and embedding."""

import logging
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.classifier.classes import Examples
from rlplatform.algorithms.classifier.config import SMALL_CNN, ClassifierConfig
from rlplatform.algorithms.classifier.embedding import Embeddings, embedding_entries
from rlplatform.algorithms.classifier.examples import open_examples
from rlplatform.algorithms.classifier.labels import Unlabelled
from rlplatform.algorithms.classifier.sampling import (
    Split,
    as_split,
    boundary,
    episode_marks,
    parts_of,
    split_by_episode,
)
from rlplatform.core.devices import torch_threads
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.experiment.interface import StartInfo
from rlplatform.storage import cache
from rlplatform.supervised.pretrained import Backbone, fetch_backbone, stored_backbone

log = logging.getLogger(__name__)
FEW = 30  # examples of a class, below which a figure is mostly luck


@dataclass(frozen=True)
class ClassifierData:
    """What every rank is given."""

    examples: Examples
    split: Split
    marks: dict[int, str]
    boundary: np.ndarray
    backbone: Backbone | None  # None for the small CNN
    embeddings: Embeddings | None
    judging: bool  # It is being evaluated, so its threshold stands.


def open_training_data(config: ClassifierConfig, start: StartInfo) -> ClassifierData:
    stored = start.checkpoint.read("model") if start.checkpoint else None
    judging = start.purpose == "evaluate"
    known = (stored["classes"], stored["success"]) if stored and judging else None
    with open_examples(config, known) as (examples, entries):
        if stored:
            _refuse_other_data(config, examples, stored, start)
        same = stored and stored["fingerprint"] == examples.fingerprint
        if stored and (same or judging):
            split = as_split(examples, stored["parts"])
        else:
            split = split_by_episode(examples, config.dataset, config.seed)
        backbone = embeddings = None
        if start.checkpoint and stored:
            backbone = stored_backbone(start.checkpoint, stored["backbone"])
        elif config.model.backbone != SMALL_CNN:
            backbone = fetch_backbone(config.model.backbone)
        near = boundary(examples)
        # To be fine-tuned, it is still embedded once: the spread of its features scales the head.
        if backbone and (config.model.frozen or not stored):
            embeddings, more = embedding_entries(
                config, examples, backbone, None if judging else near
            )
            entries += more
        cache.require_space(entries)
        if start.purpose == "check":
            return ClassifierData(examples, split, {}, near, backbone, embeddings, judging)
        _build(entries, config)
    marks = episode_marks(examples)
    if stored and not same:
        seen = {stored["marks"][episode]: part for episode, part in stored["parts"].items()}
        before = {episode: seen[mark] for episode, mark in marks.items() if mark in seen}
        if judging:
            split = _unseen(config, examples, before, stored)
        else:
            split = _inherited(examples, split, before)
    _report(examples, split)
    return ClassifierData(examples, split, marks, near, backbone, embeddings, judging)


def embed(config: ClassifierConfig) -> Examples:
    """What a run would cache. With no labels yet, that leaves out the shifted views."""
    try:
        return open_training_data(config, StartInfo("train", None)).examples
    except Unlabelled:
        with open_examples(config, (("0", "1"), 1), labelled=False) as (examples, entries):
            backbone = fetch_backbone(config.model.backbone)
            entries += embedding_entries(config, examples, backbone, None)[1]
            cache.require_space(entries)
            _build(entries, config)
        return examples


def _build(entries: list[cache.Entry], config: ClassifierConfig) -> None:
    with torch_threads(config.threads * config.workers):  # The ranks' cores are idle.
        for entry in entries:
            entry.build()


def _unseen(
    config: ClassifierConfig, examples: Examples, before: dict[int, str], stored: dict
) -> Split:
    """Other data is scored whole, but for the episodes that the model was trained on."""
    if not before:
        for key, value in stored["selection"].items():
            if value is not None and getattr(config.dataset, key) == value:
                message = (
                    f"dataset.{key} is still the training data's, and these are other episodes."
                )
                if key == "labels":
                    raise InputError(f"{message} Give their own file, or dataset.labels=null.")
                log.warning("%s dataset.%s=null clears it.", message, key)
    episodes = np.unique(examples.episode).tolist()
    parts = {episode: "validation" for episode in episodes if before.get(episode) != "train"}
    if not parts:
        raise InputError("The model was trained on all of these episodes. Score it on others.")
    log.info(
        "Scoring the %d of %d episodes that the model was not trained on.",
        len(parts),
        len(episodes),
    )
    return as_split(examples, parts)


def _inherited(examples: Examples, split: Split, before: dict[int, str]) -> Split:
    """After `init_from`, the episodes that the first run had stay in the part that they were in."""
    split = as_split(examples, parts_of(examples, split) | before)
    for name, rows in vars(split).items():
        if (len(rows) or name != "test") and len(set(examples.label[rows])) < len(examples.classes):
            raise InputError(
                f"With the split that init_from brings, {name} lacks a class. Add that run's other "
                "episodes, or train without init_from."
            )
    return split


def _refuse_other_data(
    config: ClassifierConfig, examples: Examples, stored: dict, start: StartInfo
) -> None:
    if start.resumed and stored["fingerprint"] != examples.fingerprint:
        raise InputError(
            f"The frames or labels in {config.dataset.path} have the fingerprint "
            f"{examples.fingerprint}, and this run was trained on {stored['fingerprint']}. Point "
            "dataset.path and dataset.labels at those files, or use another name."
        )

    def outline(
        cameras: tuple[Input, ...], classes: tuple[str, ...], backbone: str, frozen: bool
    ) -> str:
        views = ", ".join(
            f"{each.name} at {each.size} from the crop {each.crop}" for each in cameras
        )
        return f"{views}; the classes {', '.join(classes)}; {'frozen ' * frozen}{backbone}"

    cameras = tuple(Input(**each) for each in stored["cameras"])
    # A frozen model may go on to be fine-tuned, but the reverse would lose what was learned.
    theirs = outline(
        cameras, stored["classes"], stored["name"], stored["frozen"] and config.model.frozen
    )
    ours = outline(examples.cameras, examples.classes, config.model.backbone, config.model.frozen)
    if theirs != ours:
        raise InputError(f"The stored model has {theirs}. This run has {ours}. Make them agree.")


def _report(examples: Examples, split: Split) -> None:
    unit = "groups" if examples.files else "episodes"
    cameras = ", ".join(each.name for each in examples.cameras)
    log.info("Cameras: %s. A success is the class %s.", cameras, examples.classes[examples.success])
    few = []
    for name, part in vars(split).items():
        if len(part):
            counts = np.bincount(examples.label[part], minlength=len(examples.classes))
            listed = ", ".join(f"{n} of {k}" for k, n in zip(examples.classes, counts, strict=True))
            log.info(
                "%s: %d %s, with %s.",
                name.capitalize(),
                len(set(examples.episode[part])),
                unit,
                listed,
            )
            if counts.min() < FEW and name != "train":
                few.append(
                    f"{counts.min()} of the class {examples.classes[counts.argmin()]} in {name}"
                )
    if few:
        log.warning(
            f"There are only {' and '.join(few)}: too few for the figures or the threshold to mean "
            "much. Compare several seeds, or record more successes, and go on recording after each."
        )
