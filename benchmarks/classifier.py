"""The classifier beside the reference: `python -m benchmarks.classifier {accuracy,speed} PATH`.

The reference is LeRobot's HIL-SERL trainer of February 2025, on ResNet-18: pooled features of
pictures in [0, 1], a head of 256, balanced batches of 16, AdamW at 1e-4, six epochs, and the epoch
with the best accuracy. PATH is a LeRobot dataset with video and a `next.reward` of 0 and 1.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel

import rlplatform
from rlplatform.algorithms.classifier.examples import Examples, open_examples
from rlplatform.algorithms.classifier.sampling import Split, split_by_episode
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.formats.video import Decoder
from rlplatform.experiment.request import resolve
from rlplatform.nn.augment import random_shift

EPOCHS, BATCH = 6, 16
HERE = {"runtime": "local", "tracking.uri": "off", "device": "cpu"}
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def reference(
    features: Callable[[np.ndarray, bool], Tensor], label: np.ndarray, split: Split, seed: int
) -> np.ndarray:
    """Train on `features(examples, training)`, and return the best epoch's test logits."""
    torch.manual_seed(seed)
    generator, width = np.random.default_rng(seed), features(split.train[:1], False).shape[1]
    head = nn.Sequential(
        nn.Linear(width, 256), nn.Dropout(0.1), nn.LayerNorm(256), nn.ReLU(), nn.Linear(256, 1)
    )
    optimizer, best = torch.optim.AdamW(head.parameters(), 1e-4), (-1.0, np.zeros(0))
    weight = 1 / np.bincount(label[split.train])[label[split.train]]

    def batches(examples: np.ndarray) -> list[np.ndarray]:
        return [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]

    @torch.no_grad()
    def logits(examples: np.ndarray) -> np.ndarray:
        found = [head.eval()(features(batch, False))[:, 0].numpy() for batch in batches(examples)]
        return np.concatenate([np.zeros(0), *found])

    for _ in range(EPOCHS):
        for batch in batches(generator.choice(split.train, len(weight), p=weight / weight.sum())):
            optimizer.zero_grad()
            output = head.train()(features(batch, True))[:, 0]
            F.binary_cross_entropy_with_logits(
                output, torch.tensor(label[batch]).float()
            ).backward()
            optimizer.step()
        if (accuracy := np.mean((logits(split.validation) > 0) == label[split.validation])) > best[
            0
        ]:
            best = accuracy, logits(split.test)
    return best[1]


def pooled(resnet: nn.Module, pictures: Tensor, normalise: bool = False) -> Tensor:
    x = (pictures / 255 - IMAGENET[0]) / IMAGENET[1] if normalise else pictures / 255
    with torch.no_grad():
        return resnet(x.contiguous()).pooler_output.flatten(1)


def accuracy(path: str, resnet: nn.Module, examples: Examples, seeds: list[int]) -> None:
    """The reference's features are computed once, so it goes without its random shifts."""
    config = resolve("classifier", {"dataset.path": path}).config
    with open_dataset(config.dataset) as dataset:
        clips = [
            [np.stack(list(e.clip(c.name).decode())) for e in dataset.episodes]
            for c in examples.cameras
        ]
    frames = [torch.from_numpy(np.concatenate(each)).permute(0, 3, 1, 2) for each in clips]
    tables = {
        name: torch.cat(
            [
                torch.cat([pooled(resnet, x, normalise) for x in each.split(BATCH)])
                for each in frames
            ],
            1,
        )
        for name, normalise in (("reference", False), ("reference, normalised", True))
    }
    scores: dict[str, list] = {name: [] for name in ("rlplatform", *tables)}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as storage:
            settings = {"dataset.path": path, "seed": seed, "storage": storage}
            ours = rlplatform.run("classifier", **settings, **HERE).metrics
        scores["rlplatform"].append((ours["test/average_precision"], ours["test/auroc"]))
        split = split_by_episode(examples, config.dataset, seed)
        for name, table in tables.items():
            logits = reference(
                lambda rows, _, table=table: table[rows], examples.label, split, seed
            )
            truth = examples.label[split.test]
            scores[name].append(
                (average_precision_score(truth, logits), roc_auc_score(truth, logits))
            )
    for name, pairs in scores.items():
        precisions, areas = zip(*pairs, strict=True)
        print(
            f"{name}: average precision {statistics.fmean(precisions):.3f} "
            f"({min(precisions):.2f} to "
            f"{max(precisions):.2f}), AUROC {statistics.fmean(areas):.4f}"
        )


def speed(path: str, resnet: nn.Module, examples: Examples) -> None:
    """Six epochs each way, on the reference's split of 80% and 20%, and from an empty cache."""
    config = resolve("classifier", {"dataset.path": path, "dataset.test": 0}).config
    split = split_by_episode(examples, config.dataset, 0)
    epoch = -(-len(split.train) // BATCH)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RLPLATFORM_CACHE"] = f"{scratch}/cache"
        settings = {
            "dataset.path": path,
            "dataset.test": 0,
            "batch_size": BATCH,
            "storage": scratch,
        }
        began = time.perf_counter()
        rlplatform.run("classifier", steps=EPOCHS * epoch, eval_every=epoch, **settings, **HERE)
        ours = time.perf_counter() - began

    with open_dataset(config.dataset) as dataset:
        # Each clip's video and positions, for a seek to one frame.
        places = [
            {e.index: e.clip(c.name).decode.args[1:] for e in dataset.episodes}
            for c in examples.cameras
        ]
    decoders, generator = [Decoder() for _ in places], torch.Generator()

    def decode_and_encode(rows: np.ndarray, training: bool) -> Tensor:
        features = []
        for clips, decoder in zip(places, decoders, strict=True):
            spots = ((*clips[examples.episode[row]], examples.frame[row]) for row in rows)
            pictures = [decoder.picture(video, int(positions[t])) for video, positions, t in spots]
            x = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
            features.append(pooled(resnet, random_shift(x, 4, generator) if training else x))
        return torch.cat(features, 1)

    began = time.perf_counter()
    reference(decode_and_encode, examples.label, split, 0)
    theirs = time.perf_counter() - began
    print(
        f"rlplatform {ours:.0f} s, the reference's way {theirs:.0f} s: {theirs / ours:.1f} times "
        f"as long"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    resnet = AutoModel.from_pretrained("microsoft/resnet-18", use_kernels=False).eval()
    with open_examples(resolve("classifier", {"dataset.path": arguments.path}).config) as (
        examples,
        _,
    ):
        pass
    if arguments.what == "accuracy":
        accuracy(arguments.path, resnet, examples, arguments.seeds)
    else:
        speed(arguments.path, resnet, examples)


if __name__ == "__main__":
    main()
