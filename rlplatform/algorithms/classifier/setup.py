"""The work done before Ray starts: reading labels, splitting, decoding and embedding frames."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.classifier.config import SMALL_CNN, ClassifierConfig
from rlplatform.algorithms.classifier.embedding import Embeddings, embedding_entries
from rlplatform.algorithms.classifier.examples import Examples, Trained, open_examples
from rlplatform.algorithms.classifier.labels import Unlabelled
from rlplatform.algorithms.classifier.sampling import (
    Split,
    as_split,
    boundary_frames,
    hash_episodes,
    parts_of,
    split_by_episode,
)
from rlplatform.core.devices import torch_threads
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.experiment.interface import StartInfo
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry
from rlplatform.supervised.pretrained import Backbone, fetch_backbone, stored_backbone

log = logging.getLogger(__name__)
FEW = 30  # With fewer examples of a class than this, a metric is mostly noise.


@dataclass(frozen=True)
class ClassifierData:
    """The prepared data, which every rank receives."""

    examples: Examples
    split: Split
    episode_hashes: dict[int, str]
    boundary: np.ndarray  # the indices of the frames near a change of label
    backbone: Backbone | None  # None for the small CNN
    embeddings: Embeddings
    evaluating: bool  # True in `rlplatform eval`, which keeps the stored threshold


def open_training_data(config: ClassifierConfig, start: StartInfo) -> ClassifierData:
    stored = start.checkpoint.read("model") if start.checkpoint else None
    evaluating = start.purpose == "evaluate"
    known = (stored["classes"], stored["success"]) if stored and evaluating else None
    trained = _trained(config, stored, start) if stored else Trained()
    with open_examples(config, known, trained=trained) as (examples, frames):
        entries: list[cache.Entry | PartedEntry] = [*frames]
        if stored:
            _refuse_other_model(config, examples, stored)
        same = stored and stored["fingerprint"] == examples.fingerprint
        if stored and (same or evaluating):
            split = as_split(examples, stored["parts"])
        else:
            split = split_by_episode(examples, config.dataset, config.seed)
        backbone, embeddings = None, Embeddings()
        if start.checkpoint and stored:
            backbone = stored_backbone(start.checkpoint, stored["backbone"])
        elif config.model.backbone != SMALL_CNN:
            backbone = fetch_backbone(config.model.backbone)
        boundary = boundary_frames(examples)
        # A backbone that will be fine-tuned is also run once, to standardise the head's inputs.
        if backbone and (config.model.frozen or not stored):
            shifted = None if evaluating else boundary
            embeddings, more = embedding_entries(config, examples, backbone, shifted)
            entries += more
        cache.require_space(entries)
        if start.purpose == "check":
            return ClassifierData(examples, split, {}, boundary, backbone, embeddings, evaluating)
        _build(entries, config)
    hashes = hash_episodes(examples)
    if stored and not same:
        seen = {stored["marks"][episode]: part for episode, part in stored["parts"].items()}
        before = {episode: seen[each] for episode, each in hashes.items() if each in seen}
        if evaluating:
            split = _unseen(config, examples, before, stored)
        else:
            split = _inherited(examples, split, before)
    _report(examples, split)
    return ClassifierData(examples, split, hashes, boundary, backbone, embeddings, evaluating)


def embed(config: ClassifierConfig) -> Examples:
    """Cache what a run would. Shifted views need labels, so unlabelled data gets none."""
    try:
        return open_training_data(config, StartInfo("train", None)).examples
    except Unlabelled:
        with open_examples(config, (("0", "1"), 1), labelled=False) as (examples, frames):
            backbone = fetch_backbone(config.model.backbone)
            entries = [*frames, *embedding_entries(config, examples, backbone, None)[1]]
            cache.require_space(entries)
            _build(entries, config)
        return examples


def _build(entries: Sequence[cache.Entry | PartedEntry], config: ClassifierConfig) -> None:
    with torch_threads(config.threads * config.workers):  # The ranks have not started yet.
        for entry in entries:
            entry.build()


def _unseen(
    config: ClassifierConfig, examples: Examples, before: dict[int, str], stored: dict
) -> Split:
    """A split that scores every episode of other data, except those the model was trained on."""
    if not before:
        for key, value in stored["selection"].items():
            if value is not None and getattr(config.dataset, key) == value:
                message = f"dataset.{key} is still the training data's, but the episodes differ."
                if key == "labels":
                    raise InputError(f"{message} Give their own file, or dataset.labels=null.")
                log.warning("%s dataset.%s=null clears it.", message, key)
    episodes = np.unique(examples.episode).tolist()
    parts = {episode: "validation" for episode in episodes if before.get(episode) != "train"}
    if not parts:
        raise InputError("The model was trained on all of these episodes. Score it on others.")
    log.info(f"Scoring the {len(parts)} of {len(episodes)} episodes that were not trained on.")
    return as_split(examples, parts)


def _inherited(examples: Examples, split: Split, before: dict[int, str]) -> Split:
    """With `init_from`, each episode of the earlier run stays in the part that it was in."""
    split = as_split(examples, parts_of(examples, split) | before)
    for name, rows in vars(split).items():
        if (len(rows) or name != "test") and len(set(examples.label[rows])) < len(examples.classes):
            raise InputError(
                f"With the split that init_from brings, {name} lacks a class. Add that run's other "
                "episodes, or train without init_from."
            )
    return split


def _trained(config: ClassifierConfig, stored: dict, start: StartInfo) -> Trained:
    """An evaluation may be of other data, such as another revision on the Hub."""
    evaluating = start.purpose == "evaluate" and "@" not in str(config.dataset.path)
    return Trained(
        [Input(**each) for each in stored["cameras"]],
        stored.get("source", "") if start.resumed or evaluating else None,
        stored["fingerprint"] if start.resumed else None,
    )


def _refuse_other_model(config: ClassifierConfig, examples: Examples, stored: dict) -> None:
    def describe(
        cameras: Sequence[Input], classes: Sequence[str], name: str, frozen: bool
    ) -> dict[str, str]:
        views = (f"{x.name} at {x.size} from {x.crop or 'the whole picture'}" for x in cameras)
        backbone = f"frozen {name}" if frozen else name
        return {"cameras": ", ".join(views), "classes": ", ".join(classes), "backbone": backbone}

    model, cameras = config.model, [Input(**each) for each in stored["cameras"]]
    # A frozen model may go on to be fine-tuned, but the reverse would lose what was learned.
    theirs = describe(cameras, stored["classes"], stored["name"], stored["frozen"] and model.frozen)
    ours = describe(examples.cameras, examples.classes, model.backbone, model.frozen)
    for part in theirs:
        if theirs[part] != ours[part]:
            raise InputError(
                f"The stored model has the {part} {theirs[part]}, and this run has {ours[part]}. "
                f"Give this run the stored model's {part}, or train from the start."
            )


def _report(examples: Examples, split: Split) -> None:
    unit = "groups" if examples.files else "episodes"
    cameras = ", ".join(each.name for each in examples.cameras)
    log.info("Cameras: %s. A success is the class %s.", cameras, examples.classes[examples.success])
    few = []
    for name, part in vars(split).items():
        if len(part):
            counts = np.bincount(examples.label[part], minlength=len(examples.classes))
            listed = ", ".join(f"{n} of {k}" for k, n in zip(examples.classes, counts, strict=True))
            episodes = len(set(examples.episode[part]))
            log.info("%s: %d %s, with %s.", name.capitalize(), episodes, unit, listed)
            if counts.min() < FEW and name != "train":
                rarest = examples.classes[counts.argmin()]
                few.append(f"{counts.min()} of the class {rarest} in {name}")
    if few:
        log.warning(
            f"There are only {' and '.join(few)}: too few for the metrics or the threshold to mean "
            "much. Compare several seeds, or record more successes and keep recording after each."
        )
