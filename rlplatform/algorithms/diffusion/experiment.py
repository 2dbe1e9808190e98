"""The procedure planner as an experiment. Every rank runs it whole."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.diffusion import noise
from rlplatform.algorithms.diffusion.building import build_networks
from rlplatform.algorithms.diffusion.config import DiffusionConfig, EMAConfig
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.draws import ShardedNoise
from rlplatform.algorithms.diffusion.evaluation import BATCH, Evaluator
from rlplatform.algorithms.diffusion.examples import Observations, batch_of, evenly
from rlplatform.algorithms.diffusion.planner import PictureEncoder, Planner
from rlplatform.algorithms.diffusion.process import add_noise, cosine_schedule, weighted_loss
from rlplatform.algorithms.diffusion.setup import PlannerData, open_training_data
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import (
    Checkpoint,
    Context,
    Experiment,
    Metric,
    Resources,
    Setup,
    StartInfo,
)
from rlplatform.nn.layers import ema_update
from rlplatform.supervised.pretrained import store_backbone, stored_backbone
from rlplatform.supervised.trainer import ExampleBatch, Rate, Trainer, map_sharded

PREFIXES = {"train": "train", "validation": "eval", "test": "test"}


def learning_rate(config: DiffusionConfig, update: int) -> float:
    if update < config.warmup:
        return config.lr * update / config.warmup
    return config.lr * 0.5 ** ((update - config.warmup) // (config.halve_every or np.inf))


@torch.no_grad()
def follow(average: nn.Module, trained: nn.Module, config: EMAConfig, update: int) -> None:
    if update % config.every == 0:
        ema_update(average, trained, 1.0 if update < config.start else 1 - config.decay)
        for ours, theirs in zip(average.buffers(), trained.buffers(), strict=True):
            ours.copy_(theirs)


class ProcedurePlanning(Experiment):
    Config = DiffusionConfig
    metric = Metric("eval/success_rate", "max", tie_breaker="eval/accuracy")

    @classmethod
    @contextmanager
    def open_inputs(cls, config: DiffusionConfig, start: StartInfo) -> Iterator[Setup]:
        data = open_training_data(config, start)
        held_out = len(data.chosen("validation"))
        metric = cls.metric if held_out else Metric("train/success_rate", "max", ranked=False)
        build = partial(cls, config, data=data)
        yield Setup(build, metric, data.fingerprint, data.caveats)

    @classmethod
    def predict_files(cls, model: Any, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
        from rlplatform.algorithms.diffusion.prediction import predict

        return predict(model, paths)

    @classmethod
    def resources(cls, config: DiffusionConfig) -> Resources:
        return Resources(ranks=config.workers)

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
        self.train, self.observations = data.chosen("train"), Observations(data)
        self.alpha_bar = torch.tensor(cosine_schedule(config.noise.levels), device=context.device)
        self.noise = self._build_noise()
        self.networks = build_networks(config, data.sizes)
        rates: list[tuple[nn.Module, Rate]] = [
            (self.networks.denoiser, partial(learning_rate, config))
        ]
        if self.networks.classifier:
            rates.append((self.networks.classifier, config.classifier_lr))
        self.trainer = Trainer(config, context, self.networks, rates, self._load, self._loss)
        self.planner = self._build_planner()  # Only now do all ranks have the same weights.
        self.judge = Evaluator(config, context, data, self.planner, self.observations)
        self.backbone_file: str | None = None

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        metrics, step = self.trainer.update(), self.trainer.step
        follow(self.planner._networks, self.networks, self.config.ema, step)
        return step, metrics | {"train/lr": learning_rate(self.config, step)}

    def evaluate(self, seed: int) -> Mapping[str, float]:
        figures: dict[str, float] = {}
        sample = evenly(self.train, self.config.train_windows)
        for prefix, chosen in (("train", sample), ("eval", self.data.chosen("validation"))):
            if len(chosen):
                found = self.judge.measure(self.judge.predict(chosen, seed))
                found |= {"loss": self._mean_loss(chosen, seed)} if prefix == "eval" else {}
                figures |= {f"{prefix}/{name}": value for name, value in found.items()}
        return figures | (self._final_figures(seed) if self.data.judging else {})

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        self.planner.load_state_dict(best.read("planner"))
        return self._final_figures(derive_seed(self.config.seed, "test"))

    def save(self, checkpoint: Checkpoint) -> None:
        data = self.data
        self.backbone_file = store_backbone(checkpoint, data.backbone, self.backbone_file)
        kept = ("tasks", "steps", "sizes", "met", "fingerprint", "caveats", "shaping")
        about = {key: getattr(data, key) for key in kept} | {"backbone": self.backbone_file}
        checkpoint.write("about", about)
        checkpoint.write("planner", self.planner.state_dict())
        checkpoint.write("networks", self.networks.state_dict())
        checkpoint.write("trainer", self.trainer.state_dict())

    def load(self, checkpoint: Checkpoint) -> None:
        self.planner.load_state_dict(checkpoint.read("planner"))
        self.networks.load_state_dict(checkpoint.read("networks"))
        self.trainer.load_state_dict(checkpoint.read("trainer"))
        self.backbone_file = checkpoint.read("about")["backbone"]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Training goes on from the average, which was evaluated, under this run's noise."""
        weights = checkpoint.read("planner")
        if not self.data.judging:
            weights |= {key: getattr(self.planner, key) for key in ("_noise_mean", "_noise_std")}
        self.planner.load_state_dict(weights)
        self.networks.load_state_dict(self.planner._networks.state_dict())

    def parameter_counts(self) -> Mapping[str, int]:
        parts = self.networks.named_children()
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts}

    def close(self) -> None:
        self.trainer.close()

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
        chosen = self.train[batch_of(step, size, len(self.train), self.config.seed)[part]]
        return self._batch(chosen) | {"place": torch.arange(size)[part]}

    def _batch(self, chosen: np.ndarray) -> ExampleBatch:
        windows, (start, goal) = self.data.windows, self.observations(chosen)
        task, actions = (torch.from_numpy(x[chosen]) for x in (windows.task, windows.actions))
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
        start, goal = (self.planner._standard(batch[key]) for key in ("start", "goal"))
        predicted, logits = networks(
            x, level, task, start, goal, draws if networks.training else None
        )
        return weighted_loss(predicted, x0, self.config.end_weight), logits

    def _mean_loss(self, chosen: np.ndarray, seed: int) -> float:
        def some(part: np.ndarray) -> Tensor:
            batch = {key: x.to(self.context.device) for key, x in self._batch(part).items()}
            draws = ShardedNoise(
                derive_seed(seed, "loss", int(part[0])), len(part), self.context.device
            )
            return self._denoising_loss(self.planner._networks, batch, draws)[0]

        return float(map_sharded(some, chosen, BATCH, self.context).mean())

    def _final_figures(self, seed: int) -> dict[str, float]:
        """The test set's, and the uncertainty on every part, which is too slow to track."""
        figures: dict[str, float] = {}
        for part, prefix in PREFIXES.items():
            if not len(chosen := self.data.chosen(part)):
                continue
            found = {}
            if part == "test":
                predictions = self.judge.predict(chosen, seed)
                self.context.save_media("predictions.parquet", self.judge.as_parquet(predictions))
                found = self.judge.measure(predictions) | self.judge.put_in_context(predictions)
            found |= self.judge.uncertainty(chosen, seed)
            figures |= {f"{prefix}/{name}": value for name, value in found.items()}
        return figures
