"""Imitation as an experiment."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlplatform import Checkpoint, Context, InputError, Metric, Setup, StartInfo
from rlplatform.algorithms.imitation.config import ImitationConfig
from rlplatform.algorithms.imitation.coordinates import Coordinates
from rlplatform.algorithms.imitation.evaluation import (
    WEAK_EVIDENCE,
    Player,
    Predictions,
    predict_chunks,
)
from rlplatform.algorithms.imitation.layout import Layout
from rlplatform.algorithms.imitation.network import FrozenCameras, Network, TrainedCameras
from rlplatform.algorithms.imitation.policy import ChunkPolicy
from rlplatform.algorithms.imitation.setup import ImitationData, open_training_data
from rlplatform.algorithms.imitation.windows import Windows, cameras_in
from rlplatform.core.seeding import derive_seed
from rlplatform.nn.augment import shift
from rlplatform.nn.backbones import SmallCNN
from rlplatform.nn.prepare import prepared_shapes
from rlplatform.storage import eviction
from rlplatform.supervised.draws import ShardedNoise
from rlplatform.supervised.experiment import SupervisedExperiment
from rlplatform.supervised.pretrained import Backbone, stored_backbone
from rlplatform.supervised.trainer import ExampleBatch, Rate, Trainer, update_average

SCALE_WINDOWS, FEATURE_WINDOWS = 16_384, 1024  # that the scales are fitted to
SCORED_WINDOWS = 512  # the most held-out ones in an evaluation
PLOTTED_EPISODES = 3


def learning_rate(config: ImitationConfig, peak: float, update: int) -> float:
    if update <= config.warmup:
        return peak * update / config.warmup
    if config.schedule == "constant":
        return peak
    done = (update - 1 - config.warmup) / (config.steps - config.warmup)
    return peak * (1 + math.cos(math.pi * done)) / 2


class Imitation(SupervisedExperiment):
    Config = ImitationConfig
    metric = Metric("eval/max_reward", "max")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: ImitationConfig, start: StartInfo) -> Iterator[Setup]:
        with eviction.holding():
            data, caveats = open_training_data(config, start), {}
            if data.factory and config.eval_episodes:
                metric = Metric(f"eval/{config.rank_by}", "max")
            elif data.demonstrations and data.demonstrations.held_out.any():
                metric = Metric("eval/action_error", "min", ranked=False)
                caveats = {"action_error": WEAK_EVIDENCE}
            else:
                metric = Metric("train/loss", "min", ranked=False)
            fingerprint = data.origin[0] if data.origin else None
            yield Setup(partial(cls, config, data=data), metric, fingerprint, caveats)

    @classmethod
    def predictor(
        cls, config: ImitationConfig, checkpoint: Checkpoint
    ) -> tuple[ChunkPolicy, tuple[Any, ...]]:
        about = checkpoint.read("about")
        layout = Layout.from_state_dict(about["layout"])
        backbone = stored_backbone(checkpoint, about["backbone"])
        network = _build_network(config, layout, backbone)
        network.load_state_dict(checkpoint.read("average"))
        policy = _build_policy(config, layout, network, backbone)
        return policy.requires_grad_(False), policy.example_inputs()

    def __init__(self, config: ImitationConfig, context: Context, data: ImitationData) -> None:
        self.config, self.context, self.data = config, context, data
        self.network = network = _build_network(config, data.layout, data.backbone)
        self._windows = None
        if data.demonstrations:
            self._windows = Windows(data.demonstrations, config.model.history, config.model.chunk)
            self._fit_scales(self._windows)
        rates: list[tuple[nn.Module, Rate]] = [
            (network.head, partial(learning_rate, config, config.lr))
        ]
        if list(network.cameras.parameters()):
            peak = config.backbone_lr if data.backbone else config.lr
            rates.append((network.cameras, partial(learning_rate, config, peak)))
        self.trainer = Trainer(config, context, network, rates, self._load, self._loss)
        # The moving average is what acts. It is copied after DDP has synchronised the weights.
        self.average = copy.deepcopy(network).requires_grad_(False).eval()
        self._player = None
        if data.factory and config.eval_episodes:
            policy = _build_policy(config, data.layout, self.average, data.backbone)
            policy = policy if config.task is None else policy.for_task(config.task)
            self._player = Player(config, context, data.factory, policy, data.renders)

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        config, metrics, step = self.config, self.trainer.update(), self.trainer.step
        update_average(self.average, self.network, config.ema, step)
        return step, metrics | {"train/lr": learning_rate(config, config.lr, step)}

    def evaluate(self, seed: int) -> Mapping[str, float]:
        scores = self._player.play(seed) if self._player else {}
        if self._windows and len(episodes := self._held_out):
            rows = self._windows.rows_of(episodes, self.config.model.executed)
            scores |= self._predict(rows[:: math.ceil(len(rows) / SCORED_WINDOWS)], seed).errors()
        return scores

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        from rlplatform.algorithms.imitation.plots import plot_actions

        assert self._windows and self.data.demonstrations
        self.average.load_state_dict(best.read("average"))
        for episode in self._held_out[:PLOTTED_EPISODES]:
            rows = self._windows.rows_of([episode], self.config.model.executed)
            predictions = self._predict(rows, derive_seed(self.config.seed, "plot"))
            if self.context.rank == 0:
                number = int(self.data.demonstrations.numbers[episode])
                picture = plot_actions(predictions, self.data.layout.joints, number)
                self.context.save_media(f"actions-episode-{number}.png", picture)
        return {}

    def save(self, checkpoint: Checkpoint) -> None:
        data = self.data
        about = {"layout": data.layout.state_dict(), "origin": data.origin}
        checkpoint.write(
            "about", about | {"backbone": self.save_backbone(checkpoint, data.backbone)}
        )
        checkpoint.write("average", self.average.state_dict())
        checkpoint.write("network", self.network.state_dict())
        checkpoint.write("trainer", self.trainer.state_dict())

    def load(self, checkpoint: Checkpoint) -> None:
        self.average.load_state_dict(checkpoint.read("average"))
        self.network.load_state_dict(checkpoint.read("network"))
        self.trainer.load_state_dict(checkpoint.read("trainer"))
        self.backbone_shard = checkpoint.read("about")["backbone"]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Both networks start from the stored average, with the scales that it learned in."""
        weights = checkpoint.read("average")
        old = {key: x.shape for key, x in weights.items()}
        new = {key: x.shape for key, x in self.network.state_dict().items()}
        if misfit := next((key for key in old | new if old.get(key) != new.get(key)), None):
            raise InputError(
                f"init_from: the stored network differs from this run's, first at {misfit}. Give "
                "`model` the same settings as in that run's config.yaml."
            )
        self.average.load_state_dict(weights)
        self.network.load_state_dict(weights)

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"cameras": self.network.cameras, "head": self.network.head}
        counts = {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}
        return {name: count for name, count in counts.items() if count}

    def close(self) -> None:
        super().close()
        if self._player:
            self._player.close()

    @property
    def _held_out(self) -> list[int]:
        assert self.data.demonstrations
        return np.flatnonzero(self.data.demonstrations.held_out).tolist()

    def _fit_scales(self, windows: Windows) -> None:
        if not windows.can_train:  # An evaluation of other data loads the stored scales.
            return
        rows = windows.training_rows(np.linspace(0, 1, SCALE_WINDOWS))
        batch = windows.batch(rows, cameras=False)
        self.network.coordinates.fit(batch["states"], batch["chunks"], self.config.model.scaling)
        if isinstance(cameras := self.network.cameras, FrozenCameras):
            batch = windows.batch(windows.training_rows(np.linspace(0, 1, FEATURE_WINDOWS)))
            cameras.fit([x[:, -1] for x in cameras_in(batch)])

    def _load(self, step: int, part: slice) -> ExampleBatch:
        """Draws are made for the whole batch, so that an example's do not depend on its rank."""
        assert self._windows
        config, size = self.config, self.config.batch_size
        generator = np.random.default_rng(derive_seed(config.seed, "batch", step))
        batch = self._windows.batch(self._windows.training_rows(generator.random(size))[part])
        for key, x in batch.items():
            if key.startswith("camera") and config.shift and not config.model.frozen:
                offsets = generator.integers(2 * config.shift + 1, size=(2, size))[:, part]
                offsets = offsets.repeat(config.model.history, 1)  # A history moves as one.
                batch[key] = shift(x, config.shift, torch.from_numpy(offsets))
        return batch | {"place": torch.arange(size)[part]}

    def _loss(self, network: nn.Module, batch: ExampleBatch) -> Tensor:
        seed = derive_seed(self.config.seed, "update", self.trainer.step)
        draws = ShardedNoise(seed, self.config.batch_size, self.context.device, batch["place"])
        seen = batch["states"], cameras_in(batch), batch["task"]
        return network(*seen, batch["chunks"], batch["real"], draws)

    def _predict(self, rows: np.ndarray, seed: int) -> Predictions:
        assert self._windows
        layout, executed = self.data.layout, self.config.model.executed
        return predict_chunks(
            self.average, layout, self._windows, rows, executed, seed, self.context
        )


def _build_network(config: ImitationConfig, layout: Layout, backbone: Backbone | None) -> Network:
    model, shapes = config.model, prepared_shapes(layout.spaces, config.model.image_size)
    (state,) = shapes.pop("state", (0,))
    chunks = model.chunk, layout.spaces.action_size
    coordinates = Coordinates(layout.conventions, (model.history, state), chunks)
    cameras: FrozenCameras | TrainedCameras
    if layout.feature_widths:
        cameras = FrozenCameras(layout.feature_widths)
    else:
        make = backbone.build if backbone else SmallCNN
        cameras = TrainedCameras(make, list(shapes.values()), model.share_backbone)
    return Network(model, coordinates, cameras, len(layout.tasks))


def _build_policy(
    config: ImitationConfig, layout: Layout, network: Network, backbone: Backbone | None
) -> ChunkPolicy:
    frozen = backbone.build().requires_grad_(False) if backbone and layout.feature_widths else None
    return ChunkPolicy(config, layout, network, frozen)
