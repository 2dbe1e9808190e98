"""The classifier as an experiment."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform import Checkpoint, Context, InputError, Metric, Setup, StartInfo
from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.classifier.model import Classifier, Head, Network, success_log_odds
from rlplatform.algorithms.classifier.prediction import predict
from rlplatform.algorithms.classifier.sampling import BalancedSampler, parts_of
from rlplatform.algorithms.classifier.setup import ClassifierData, open_training_data
from rlplatform.core.seeding import derive_seed
from rlplatform.core.spaces import Input
from rlplatform.nn.augment import random_shift
from rlplatform.nn.backbones import SmallCNN
from rlplatform.nn.layers import feature_scales
from rlplatform.storage import cache, eviction
from rlplatform.supervised.experiment import SupervisedExperiment
from rlplatform.supervised.pretrained import Backbone, stored_backbone
from rlplatform.supervised.trainer import ExampleBatch, Trainer, map_sharded

EVALUATION_BATCH = 64
WARM_UP_CALLS, TIMED_CALLS = 10, 100  # for the latency


class RewardClassifier(SupervisedExperiment):
    Config = ClassifierConfig
    metric = Metric("eval/average_precision", "max")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: ClassifierConfig, start: StartInfo) -> Iterator[Setup]:
        with eviction.holding():
            data = open_training_data(config, start)
            yield Setup(partial(cls, config, data=data), cls.metric, data.examples.fingerprint)

    @classmethod
    def predict_files(cls, model: Any, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
        return predict(model, paths)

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
        self.examples = data.examples
        self.frames = [cache.load(entry)["frames"] for entry in self.examples.frames]
        self.features = [cache.load(entry)["features"] for entry in data.embeddings.plain]
        self.shifted = [cache.load(entry)["features"] for entry in data.embeddings.shifted]
        self.network = self._build_network()
        rates: list[tuple[nn.Module, float]] = [(self.network.head, config.lr)]
        if self.network.backbone:
            backbone_lr = config.backbone_lr if data.backbone else config.lr
            rates.append((self.network.backbone, backbone_lr))
        label, views = self.examples.label, config.views if self.shifted else 0
        self.sampler = BalancedSampler(
            label, data.split.train, data.boundary, views, config.seed, self.examples.weight
        )
        self.trainer = Trainer(config, context, self.network, rates, self._load, _loss)
        self.threshold = 0.0  # in log-odds, from the latest evaluation

    def evaluate(self, seed: int) -> Mapping[str, float]:
        from rlplatform.algorithms.classifier.scores import choose_threshold

        indices, success = self.data.split.validation, self.examples.success
        logits = self._logits(indices)
        if self.data.evaluating:
            return self._scores("eval", indices, logits) | self._test()
        score = success_log_odds(logits, success).numpy()
        positive = self.examples.label[indices] == success
        self.threshold = choose_threshold(score, positive, self.config.false_positive_rate)
        return self._scores("eval", indices, logits)

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        self.load_weights(best)
        indices, config = self.data.split.validation, self.config
        logits, scores = self._logits(indices), self._test()
        if self.context.rank == 0:
            from rlplatform.algorithms.classifier.plots import Plots

            plots = Plots(logits, self.examples, indices, self.threshold)
            for name, picture in plots.draw(self.frames, config.sample_pictures).items():
                self.context.save_media(name, picture)
            if config.latency:
                device = self.context.device
                model = self.predictor(config, best)[0].to(device).eval()
                times = measure_latency(partial(model, model._example_inputs(1)), device)
                scores |= {f"test/latency_ms/{key}": value for key, value in times.items()}
        return scores

    def save(self, checkpoint: Checkpoint) -> None:
        examples, model = self.examples, self.config.model
        saved = {
            "cameras": list(map(asdict, examples.cameras)),
            "classes": examples.classes,
            "success": examples.success,
            "threshold": self.threshold,
            "fingerprint": examples.fingerprint,
            "source": examples.source,
            "parts": parts_of(examples, self.data.split),
            "marks": self.data.episode_hashes,
            "selection": self.config.dataset.model_dump(include={"labels", "episodes", "exclude"}),
            "name": model.backbone,
            "frozen": model.frozen,
            "backbone": self.save_backbone(checkpoint, self.data.backbone),
            "weights": self.network.state_dict(),
        }
        checkpoint.write("model", saved)
        checkpoint.write("trainer", self.trainer.state_dict())

    def load(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.trainer.load_state_dict(checkpoint.read("trainer"))
        self.backbone_shard = checkpoint.read("model")["backbone"]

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

    def _build_network(self) -> Network:
        config, train = self.config, self.data.split.train
        encoder = None if config.model.frozen else _encoder(self.data.backbone)
        first = self._inputs(np.zeros(1, int))
        features = torch.cat([encoder(x) for x in first] if encoder else first, 1)
        if encoder and self.data.backbone:
            # Freeze the parameters that go unused, or DDP would wait for their gradients forever.
            features.sum().backward()
            for parameter in encoder.parameters():
                parameter.requires_grad_(parameter.grad is not None)
            encoder.zero_grad()
        head = Head(features.shape[1], config.model.hidden, len(self.examples.classes))
        if self.features and len(train):
            sample = train[:: math.ceil(len(train) / 4096)]
            x = torch.from_numpy(np.concatenate([each[sample] for each in self.features], 1))
            head.mean, head.std = feature_scales(x)
        return Network(encoder, head)

    def _inputs(self, indices: np.ndarray) -> list[Tensor]:
        if self.config.model.frozen:
            return [torch.from_numpy(features[indices]) for features in self.features]
        return [torch.from_numpy(frames[indices]).expand(-1, 3, -1, -1) for frames in self.frames]

    def _load(self, step: int, part: slice) -> ExampleBatch:
        config, boundary = self.config, self.data.boundary
        indices, view = (x[part] for x in self.sampler.draw(step, config.batch_size))
        inputs = self._inputs(indices)
        for x, shifted in zip(inputs, self.shifted, strict=False):
            rows = (view[view > 0] - 1) * len(boundary) + boundary.searchsorted(indices[view > 0])
            x[torch.from_numpy(view > 0)] = torch.from_numpy(shifted[rows])

        # Each example has its own generator, so its augmentation does not depend on the rank.
        seeds = [derive_seed(config.seed, "example", step, i) for i in range(part.start, part.stop)]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        if config.shift and not config.model.frozen:
            for camera, x in enumerate(inputs):
                pairs = zip(x.split(1), generators, strict=True)
                inputs[camera] = torch.cat([random_shift(one, config.shift, g) for one, g in pairs])
        keep = 1 - config.model.dropout
        draws = torch.stack([torch.rand(config.model.hidden, generator=g) for g in generators])
        label = torch.from_numpy(self.examples.label[indices])
        batch = {"label": label, "dropout": (draws < keep) / keep}
        return batch | {f"camera{index}": x for index, x in enumerate(inputs)}

    def _logits(self, indices: np.ndarray) -> Tensor:
        def logits(part: np.ndarray) -> Tensor:
            return self.network([x.to(self.context.device) for x in self._inputs(part)])

        self.network.eval()
        return map_sharded(logits, indices, EVALUATION_BATCH, self.context)

    def _test(self) -> dict[str, float]:
        indices = self.data.split.test
        return self._scores("test", indices, self._logits(indices)) if len(indices) else {}

    def _scores(self, prefix: str, indices: np.ndarray, logits: Tensor) -> dict[str, float]:
        from rlplatform.algorithms.classifier.scores import measure

        metrics = measure(logits, self.examples, indices, self.threshold)
        metrics["threshold"] = float(torch.tensor(self.threshold, dtype=torch.float64).sigmoid())
        return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _encoder(backbone: Backbone | None) -> nn.Module:
    return backbone.build() if backbone else SmallCNN()


def _loss(network: nn.Module, batch: ExampleBatch) -> Tensor:
    cameras = [x for key, x in batch.items() if key.startswith("camera")]
    return F.cross_entropy(network(cameras, batch["dropout"]), batch["label"], reduction="none")


@torch.no_grad()
def measure_latency(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Return statistics of the call's duration, in milliseconds."""
    times, index = [], [device] if device.type == "cuda" else []  # MPS takes no argument.
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        began = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(*index)
        times.append(1e3 * (time.perf_counter() - began))
    kept = np.array(times[WARM_UP_CALLS:])
    median, p95 = np.percentile(kept, [50, 95])
    return {"mean": kept.mean(), "median": median, "std": kept.std(), "p95": p95}
