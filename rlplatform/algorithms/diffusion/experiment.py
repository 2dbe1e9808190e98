"""The procedure planner as an experiment."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform import Checkpoint, Context, Metric, Setup, StartInfo
from rlplatform.algorithms.diffusion import noise
from rlplatform.algorithms.diffusion.building import build_networks
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.evaluation import BATCH, Evaluator
from rlplatform.algorithms.diffusion.examples import Observations, batch_indices, evenly_spaced
from rlplatform.algorithms.diffusion.planner import PictureEncoder, Planner
from rlplatform.algorithms.diffusion.prediction import predict
from rlplatform.algorithms.diffusion.process import weighted_loss
from rlplatform.algorithms.diffusion.setup import PlannerData, open_training_data
from rlplatform.core.seeding import derive_seed
from rlplatform.nn.diffusion import add_noise, cosine_schedule
from rlplatform.storage import eviction
from rlplatform.supervised.draws import ShardedNoise
from rlplatform.supervised.experiment import SupervisedExperiment
from rlplatform.supervised.pretrained import stored_backbone
from rlplatform.supervised.trainer import ExampleBatch, Rate, Trainer, map_sharded, update_average

PREFIXES = {"train": "train", "validation": "eval", "test": "test"}


def learning_rate(config: DiffusionConfig, update: int) -> float:
    if update < config.warmup:
        return config.lr * update / config.warmup
    return config.lr * 0.5 ** ((update - config.warmup) // (config.halve_every or np.inf))


class ProcedurePlanning(SupervisedExperiment):
    Config = DiffusionConfig
    metric = Metric("eval/success_rate", "max", tie_breaker="eval/accuracy")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: DiffusionConfig, start: StartInfo) -> Iterator[Setup]:
        with eviction.holding():
            data = open_training_data(config, start)
            held_out = len(data.windows_in("validation"))
            metric = cls.metric if held_out else Metric("train/success_rate", "max", ranked=False)
            yield Setup(partial(cls, config, data=data), metric, data.fingerprint, data.caveats)

    @classmethod
    def predict_files(cls, model: Any, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
        return predict(model, paths)

    @classmethod
    def predictor(
        cls, config: DiffusionConfig, checkpoint: Checkpoint
    ) -> tuple[Planner, tuple[Any, ...]]:
        about = checkpoint.read("about")
        sizes, names = Sizes(*about["sizes"]), (about[key] for key in ("tasks", "steps", "caveats"))
        planner = Planner(config, build_networks(config, sizes), sizes, *names)
        planner.load_state_dict(checkpoint.read("planner"))
        if backbone := stored_backbone(checkpoint, about["backbone"]):
            planner._encoder = PictureEncoder(backbone.build(), config.model.image_size)
        task = () if config.oracle == "none" else (torch.zeros(2, dtype=torch.int64),)
        return planner.requires_grad_(False), (*torch.zeros(2, 2, sizes.observation), *task)

    def __init__(self, config: DiffusionConfig, context: Context, data: PlannerData) -> None:
        self.config, self.context, self.data = config, context, data
        self.phase = "train" if config.oracle == "none" else "oracle"
        self.train, self.observations = data.windows_in("train"), Observations(data)
        self.alpha_bar = torch.tensor(cosine_schedule(config.noise.levels), device=context.device)
        self.noise = self._build_noise()
        self.networks = build_networks(config, data.sizes)
        schedule = partial(learning_rate, config)
        rates: list[tuple[nn.Module, Rate]] = [(self.networks.denoiser, schedule)]
        if self.networks.classifier:
            rates.append((self.networks.classifier, config.classifier_lr))
        self.trainer = Trainer(config, context, self.networks, rates, self._load, self._loss)
        # The planner holds the moving average. It is built after DDP has synchronised the weights.
        self.planner = self._build_planner()
        self.evaluator = Evaluator(config, context, data, self.planner, self.observations)

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        metrics, step = self.trainer.update(), self.trainer.step
        update_average(self.planner._networks, self.networks, self.config.ema, step)
        return step, metrics | {"train/lr": learning_rate(self.config, step)}

    def evaluate(self, seed: int) -> Mapping[str, float]:
        metrics: dict[str, float] = {}
        sample = evenly_spaced(self.train, self.config.train_windows)
        for prefix, indices in (("train", sample), ("eval", self.data.windows_in("validation"))):
            if len(indices):
                found = self.evaluator.measure(self.evaluator.predict(indices, seed))
                if prefix == "eval":
                    found["loss"] = self._mean_loss(indices, seed)
                metrics |= {f"{prefix}/{name}": value for name, value in found.items()}
        return metrics | (self._final_metrics(seed) if self.data.evaluating else {})

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        self.planner.load_state_dict(best.read("planner"))
        return self._final_metrics(derive_seed(self.config.seed, "test"))

    def save(self, checkpoint: Checkpoint) -> None:
        data = self.data
        kept = ("tasks", "steps", "sizes", "fingerprint", "caveats")
        about = {key: getattr(data, key) for key in kept}
        about |= {"met": data.known_parts, "shaping": data.architecture}
        about["backbone"] = self.save_backbone(checkpoint, data.backbone)
        checkpoint.write("about", about)
        checkpoint.write("planner", self.planner.state_dict())
        checkpoint.write("networks", self.networks.state_dict())
        checkpoint.write("trainer", self.trainer.state_dict())

    def load(self, checkpoint: Checkpoint) -> None:
        self.planner.load_state_dict(checkpoint.read("planner"))
        self.networks.load_state_dict(checkpoint.read("networks"))
        self.trainer.load_state_dict(checkpoint.read("trainer"))
        self.backbone_shard = checkpoint.read("about")["backbone"]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Start from the stored moving average, but keep this run's own noise statistics."""
        weights = checkpoint.read("planner")
        if not self.data.evaluating:
            weights |= {key: getattr(self.planner, key) for key in ("_noise_mean", "_noise_std")}
        self.planner.load_state_dict(weights)
        self.networks.load_state_dict(self.planner._networks.state_dict())

    def parameter_counts(self) -> Mapping[str, int]:
        parts = self.networks.named_children()
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts}

    def _build_noise(self) -> noise.Gaussian:
        settings, data = self.config.noise, self.data
        if data.embeddings is None:
            return noise.Gaussian(data.sizes)
        table = noise.normalise(torch.tensor(data.embeddings), settings.normalise)
        kind = noise.Additive if settings.form == "additive" else noise.Released
        return kind(data.sizes, table.to(self.context.device), settings.mask == "multi")

    def _build_planner(self) -> Planner:
        data, average = self.data, copy.deepcopy(self.networks).requires_grad_(False)
        names = data.tasks, data.steps, data.caveats
        planner = Planner(self.config, average, data.sizes, *names)
        if len(self.train):
            plans = torch.from_numpy(data.windows.actions[self.train])
            tasks = torch.from_numpy(data.windows.task[self.train])
            planner._of_task[tasks[:, None], plans] = True
            planner._noise_mean, planner._noise_std = self.noise.prior(plans)
            if data.table and self.config.dataset.standardise:
                planner._mean, planner._std = self.observations.moments(self.train)
        return planner.to(self.context.device).eval()

    def _load(self, step: int, part: slice) -> ExampleBatch:
        size = self.config.batch_size
        indices = self.train[batch_indices(step, size, len(self.train), self.config.seed)[part]]
        return self._batch(indices) | {"place": torch.arange(size)[part]}

    def _batch(self, indices: np.ndarray) -> ExampleBatch:
        windows, (start, goal) = self.data.windows, self.observations(indices)
        task, actions = (torch.from_numpy(x[indices]) for x in (windows.task, windows.actions))
        return {"task": task, "actions": actions, "start": start, "goal": goal}

    def _loss(self, networks: nn.Module, batch: ExampleBatch) -> Tensor:
        seed = derive_seed(self.config.seed, "update", self.trainer.step)
        draws = ShardedNoise(seed, self.config.batch_size, self.context.device, batch["place"])
        loss, logits = self._denoising_loss(networks, batch, draws)
        if logits is None:
            return loss
        return loss + F.cross_entropy(logits, batch["task"], reduction="none")

    def _denoising_loss(
        self, networks: nn.Module, batch: ExampleBatch, draws: ShardedNoise
    ) -> tuple[Tensor, Tensor | None]:
        sizes, actions = self.data.sizes, batch["actions"]
        x0 = torch.zeros(*actions.shape, sizes.actions, device=actions.device)
        x0.scatter_(2, actions[..., None], 1)
        level = draws.integers(len(self.alpha_bar))
        x = add_noise(x0, self.alpha_bar[level], self.noise(actions, draws))
        task = F.one_hot(batch["task"], sizes.tasks).float()
        start, goal = (self.planner._standardise(batch[key]) for key in ("start", "goal"))
        dropout = draws if networks.training else None
        predicted, logits = networks(x, level, (task, start, goal), dropout)
        return weighted_loss(predicted, x0, self.config.end_weight), logits

    def _mean_loss(self, indices: np.ndarray, seed: int) -> float:
        device = self.context.device

        def on_batch(part: np.ndarray) -> Tensor:
            batch = {key: x.to(device) for key, x in self._batch(part).items()}
            draws = ShardedNoise(derive_seed(seed, "loss", int(part[0])), len(part), device)
            return self._denoising_loss(self.planner._networks, batch, draws)[0]

        return float(map_sharded(on_batch, indices, BATCH, self.context).mean())

    def _final_metrics(self, seed: int) -> dict[str, float]:
        """The test metrics, and the uncertainty metrics, which are too slow for each evaluation."""
        metrics: dict[str, float] = {}
        evaluator = self.evaluator
        for part, prefix in PREFIXES.items():
            if not len(indices := self.data.windows_in(part)):
                continue
            found = {}
            if part == "test":
                predictions = evaluator.predict(indices, seed)
                self.context.save_media("predictions.parquet", evaluator.as_parquet(predictions))
                found = evaluator.measure(predictions)
                found |= evaluator.intervals_and_baselines(predictions)
            found |= evaluator.uncertainty(indices, seed)
            metrics |= {f"{prefix}/{name}": value for name, value in found.items()}
        return metrics
