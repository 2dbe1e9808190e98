"""The classifier as an experiment. Every rank runs it whole."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.classifier.latency import measure_latency
from rlplatform.algorithms.classifier.model import Classifier, Head, Network, success_log_odds
from rlplatform.algorithms.classifier.sampling import Sampler, parts_of
from rlplatform.algorithms.classifier.setup import ClassifierData, open_training_data
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.core.spaces import Input
from rlplatform.experiment.interface import (
    Checkpoint,
    Context,
    Experiment,
    Metric,
    Resources,
    Setup,
    StartInfo,
)
from rlplatform.nn.augment import random_shift
from rlplatform.nn.backbones import SmallCNN
from rlplatform.nn.layers import feature_scales
from rlplatform.storage import cache
from rlplatform.supervised.pretrained import Backbone, store_backbone, stored_backbone
from rlplatform.supervised.trainer import ExampleBatch, Trainer, map_sharded

EVALUATION_BATCH = 64


class RewardClassifier(Experiment):
    Config = ClassifierConfig
    metric = Metric("eval/average_precision", "max")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: ClassifierConfig, start: StartInfo) -> Iterator[Setup]:
        data = open_training_data(config, start)
        build = partial(cls, config, data=data)
        yield Setup(build, cls.metric, data.examples.fingerprint)

    @classmethod
    def predict_files(cls, model: Any, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
        from rlplatform.algorithms.classifier.prediction import predict

        return predict(model, paths)

    @classmethod
    def resources(cls, config: ClassifierConfig) -> Resources:
        return Resources(ranks=config.workers)

    @classmethod
    def predictor(
        cls, config: ClassifierConfig, checkpoint: Checkpoint
    ) -> tuple[Classifier, tuple[Any, ...]]:
        saved = checkpoint.read("model")
        head = Head(len(saved["weights"]["head.mean"]), config.model.hidden, len(saved["classes"]))
        network = Network(_encoder(stored_backbone(checkpoint, saved["backbone"])), head)
        network.load_state_dict(saved["weights"], strict=not saved["frozen"])
        cameras = [Input(**each) for each in saved["cameras"]]
        model = Classifier(network, cameras, saved["classes"], saved["success"], saved["threshold"])
        return model.requires_grad_(False), (model._example_inputs(),)

    def __init__(self, config: ClassifierConfig, context: Context, data: ClassifierData) -> None:
        self.config, self.context, self.data = config, context, data
        self.examples, embeddings = data.examples, data.embeddings
        self.frames = [cache.load(entry)["frames"] for entry in self.examples.frames]
        self.plain, self.shifted = (
            [cache.load(entry)["features"] for entry in entries]
            for entries in ((embeddings.plain, embeddings.shifted) if embeddings else ((), ()))
        )
        self.network = self._build_network()
        rates: list[tuple[nn.Module, float]] = [(self.network.head, config.lr)]
        if self.network.backbone:
            rates.append(
                (self.network.backbone, config.backbone_lr if data.backbone else config.lr)
            )
        views = config.views if self.shifted else 0
        self.sampler = Sampler(
            self.examples.label, data.split.train, data.boundary, views, config.seed
        )
        self.trainer = Trainer(config, context, self.network, rates, self._load, _loss)
        self.threshold = 0.0  # in log-odds, from the latest evaluation
        self.backbone_file: str | None = None

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        metrics = self.trainer.update()
        return self.trainer.step, metrics

    def evaluate(self, seed: int) -> Mapping[str, float]:
        from rlplatform.algorithms.classifier.scores import choose_threshold

        chosen, success = self.data.split.validation, self.examples.success
        logits = self._logits(chosen)
        if self.data.judging:
            return self._scores("eval", chosen, logits) | self._test()
        score, positive = (
            success_log_odds(logits, success).numpy(),
            self.examples.label[chosen] == success,
        )
        self.threshold = choose_threshold(score, positive, self.config.false_positive_rate)
        return self._scores("eval", chosen, logits)

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        self.load_weights(best)
        chosen, config = self.data.split.validation, self.config
        logits, scores = self._logits(chosen), self._test()
        if self.context.rank == 0:
            from rlplatform.algorithms.classifier.plots import draw_all

            drawn = draw_all(
                logits, self.examples, chosen, self.threshold, self.frames, config.sample_pictures
            )
            for name, picture in drawn.items():
                self.context.save_media(name, picture)
            if config.latency:
                model = self.predictor(config, best)[0].to(self.context.device).eval()
                times = measure_latency(
                    partial(model, model._example_inputs(1)), self.context.device
                )
                scores |= {f"test/latency_ms/{key}": value for key, value in times.items()}
        return scores

    def save(self, checkpoint: Checkpoint) -> None:
        self.backbone_file = store_backbone(checkpoint, self.data.backbone, self.backbone_file)
        examples, model = self.examples, self.config.model
        saved = {
            "cameras": list(map(asdict, examples.cameras)),
            "classes": examples.classes,
            "success": examples.success,
            "threshold": self.threshold,
            "fingerprint": examples.fingerprint,
            "parts": parts_of(examples, self.data.split),
            "marks": self.data.marks,
            "selection": self.config.dataset.model_dump(include={"labels", "episodes", "exclude"}),
            "name": model.backbone,
            "frozen": model.frozen,
            "backbone": self.backbone_file,
            "weights": self.network.state_dict(),
        }
        checkpoint.write("model", saved)
        checkpoint.write("trainer", self.trainer.state_dict())

    def load(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.trainer.load_state_dict(checkpoint.read("trainer"))
        self.backbone_file = checkpoint.read("model")["backbone"]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.read("model")
        if (width := len(saved["weights"]["head.first.bias"])) != self.config.model.hidden:
            raise InputError(
                f"init_from: the stored head is {width} wide. Set model.hidden to that."
            )
        self.network.load_state_dict(saved["weights"], strict=not saved["frozen"])
        self.threshold = saved["threshold"]

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"trained": self.network, "head": self.network.head}
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}

    def close(self) -> None:
        self.trainer.close()

    def _build_network(self) -> Network:
        config, train = self.config, self.data.split.train
        encoder = None if config.model.frozen else _encoder(self.data.backbone)
        first = self._inputs(np.zeros(1, int))
        features = torch.cat([encoder(x) for x in first] if encoder else first, 1)
        if encoder and self.data.backbone:  # DDP would wait for ever for a gradient of these.
            features.sum().backward()
            for parameter in encoder.parameters():
                parameter.requires_grad_(parameter.grad is not None).grad = None
        head = Head(features.shape[1], config.model.hidden, len(self.examples.classes))
        if self.plain and len(train):
            some = train[:: -(-len(train) // 4096)]
            x = torch.from_numpy(np.concatenate([each[some] for each in self.plain], 1))
            head.mean, head.std = feature_scales(x)
        return Network(encoder, head)

    def _inputs(self, chosen: np.ndarray) -> list[Tensor]:
        if self.config.model.frozen:
            return [torch.from_numpy(features[chosen]) for features in self.plain]
        return [torch.from_numpy(frames[chosen]).expand(-1, 3, -1, -1) for frames in self.frames]

    def _load(self, step: int, part: slice) -> ExampleBatch:
        config, near = self.config, self.data.boundary
        chosen, view = (x[part] for x in self.sampler.draw(step, config.batch_size))
        inputs = self._inputs(chosen)
        for x, shifted in zip(inputs, self.shifted, strict=False):
            rows = (view[view > 0] - 1) * len(near) + near.searchsorted(chosen[view > 0])
            x[torch.from_numpy(view > 0)] = torch.from_numpy(shifted[rows])

        # Each example has a generator of its own, whichever rank it falls to.
        seeds = [derive_seed(config.seed, "example", step, i) for i in range(part.start, part.stop)]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        if config.shift and not config.model.frozen:
            inputs = [
                torch.stack(
                    [
                        random_shift(x[None], config.shift, g)[0]
                        for x, g in zip(xs, generators, strict=True)
                    ]
                )
                for xs in inputs
            ]
        keep = 1 - config.model.dropout
        draws = torch.stack([torch.rand(config.model.hidden, generator=g) for g in generators])
        batch = {
            "label": torch.from_numpy(self.examples.label[chosen]),
            "dropout": (draws < keep) / keep,
        }
        return batch | {f"camera{index}": x for index, x in enumerate(inputs)}

    def _logits(self, chosen: np.ndarray) -> Tensor:
        def logits(part: np.ndarray) -> Tensor:
            return self.network([x.to(self.context.device) for x in self._inputs(part)])

        self.network.eval()
        return map_sharded(logits, chosen, EVALUATION_BATCH, self.context)

    def _test(self) -> dict[str, float]:
        chosen = self.data.split.test
        return self._scores("test", chosen, self._logits(chosen)) if len(chosen) else {}

    def _scores(self, prefix: str, chosen: np.ndarray, logits: Tensor) -> dict[str, float]:
        from rlplatform.algorithms.classifier.scores import measure

        figures = measure(logits, self.examples, chosen, self.threshold)
        figures["threshold"] = float(torch.tensor(self.threshold, dtype=torch.float64).sigmoid())
        return {f"{prefix}/{name}": value for name, value in figures.items()}


def _encoder(backbone: Backbone | None) -> nn.Module:
    return backbone.build() if backbone else SmallCNN()


def _loss(network: nn.Module, batch: ExampleBatch) -> Tensor:
    cameras = [x for key, x in batch.items() if key.startswith("camera")]
    return F.cross_entropy(network(cameras, batch["dropout"]), batch["label"], reduction="none")
