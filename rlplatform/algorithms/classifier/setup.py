"""All that comes before Ray starts: labels, the split, the backbone, decoding and embedding."""

import logging
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.classifier.backbone import Backbone, fetch_backbone
from rlplatform.algorithms.classifier.config import SMALL_CNN, ClassifierConfig
from rlplatform.algorithms.classifier.embedding import Embeddings, embedding_entries
from rlplatform.algorithms.classifier.examples import Examples, open_examples
from rlplatform.algorithms.classifier.sampling import Split, boundary, split_by_episode
from rlplatform.data import cache
from rlplatform.data.spaces import Input
from rlplatform.errors import InputError
from rlplatform.experiment import Checkpoint, Occasion
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runtime.devices import torch_threads

log = logging.getLogger(__name__)
FEW = 30  # examples of a class, below which a figure is mostly luck


@dataclass(frozen=True)
class Material:
    """What every rank is given."""

    examples: Examples
    split: Split
    boundary: np.ndarray
    backbone: Backbone | None  # None for the small CNN
    embeddings: Embeddings | None
    judging: bool  # It is being evaluated, so its threshold stands.


def stored_backbone(checkpoint: Checkpoint) -> Backbone | None:
    assert isinstance(checkpoint, StoredCheckpoint)
    shard = checkpoint.read("model")["backbone"]
    return Backbone(**checkpoint.read_file(shard)) if shard else None


def gather_material(config: ClassifierConfig, occasion: Occasion) -> Material:
    stored = occasion.weights.read("model") if occasion.weights else None
    judging = occasion.purpose == "evaluate"
    with open_examples(config) as (examples, entries):
        if stored:
            _refuse_other_data(config, examples, stored, occasion)
        if stored and judging and stored["fingerprint"] != examples.fingerprint:
            log.info("The model was not trained on these examples, so all of them are scored.")
            split = Split(np.zeros(0, int), np.arange(len(examples.label)), np.zeros(0, int))
        else:
            seed = stored["seed"] if stored and judging else config.seed
            split = split_by_episode(examples, config.dataset, seed)
        backbone = embeddings = None
        if occasion.weights:
            backbone = stored_backbone(occasion.weights)
        elif config.model.backbone != SMALL_CNN:
            backbone = fetch_backbone(config.model.backbone)
        near = boundary(examples)
        if backbone and (
            config.model.frozen or not stored
        ):  # Their spread scales the head's input.
            settings = config.model_copy(update={"shift": 0}) if judging else config
            embeddings, more = embedding_entries(settings, examples, backbone, near)
            entries += more
        cache.require_space(entries)
        for entry in entries if occasion.purpose != "check" else ():
            with torch_threads(config.threads * config.workers):  # The ranks' cores are idle.
                entry.build()
    _report(examples, split)
    return Material(examples, split, near, backbone, embeddings, judging)


def _refuse_other_data(
    config: ClassifierConfig, examples: Examples, stored: dict, occasion: Occasion
) -> None:
    if occasion.resumed and stored["fingerprint"] != examples.fingerprint:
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
