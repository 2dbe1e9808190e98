"""Scoring the planner. The ranks share the prediction, and labels are compared only after it."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor

from rlplatform.algorithms.diffusion import baselines, scores
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.diffusion.examples import Observations, evenly_spaced
from rlplatform.algorithms.diffusion.planner import Planner
from rlplatform.algorithms.diffusion.setup import PlannerData
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import Context
from rlplatform.supervised.draws import ShardedNoise
from rlplatform.supervised.trainer import map_sharded

BATCH = 256
FEWEST_VIDEOS = 5  # With fewer videos, a bootstrap interval would be far too narrow.
FORMAT_VERSION = 1  # of the file of predictions


@dataclass(frozen=True)
class Predictions:
    indices: np.ndarray  # [N], which windows were predicted
    task: np.ndarray  # [N], as the planner was given it
    ranked: np.ndarray  # [N, T, ≤5], each position's highest-scoring steps

    @property
    def plans(self) -> np.ndarray:
        return self.ranked[..., 0]


@dataclass(frozen=True)
class Evaluator:
    config: DiffusionConfig
    context: Context
    data: PlannerData
    planner: Planner
    observations: Observations

    def predict(self, indices: np.ndarray, seed: int) -> Predictions:
        horizon, actions = self.data.sizes[:2]

        def on_batch(part: np.ndarray) -> Tensor:
            task, start, goal = self._condition(part)
            draws = ShardedNoise(derive_seed(seed, int(part[0])), len(part), start.device)
            x0 = self.planner._predict(task, start, goal, lambda: draws.normal(horizon, actions))
            ranked = x0.argsort(dim=2, descending=True, stable=True)[..., :5]
            return torch.cat([task[:, None], ranked.flatten(1)], 1)

        found = map_sharded(on_batch, indices, BATCH, self.context).numpy()
        return Predictions(indices, found[:, 0], found[:, 1:].reshape(len(indices), horizon, -1))

    def measure(self, found: Predictions) -> dict[str, float]:
        windows = self.data.windows
        metrics = scores.measure(windows.actions[found.indices], found.ranked)
        if self.config.oracle == "none":
            metrics["task_accuracy"] = 100 * (found.task == windows.task[found.indices]).mean()
        return metrics

    def uncertainty(self, indices: np.ndarray, seed: int) -> dict[str, float]:
        """`indices` must be a whole part of the split, since its plans are the references."""
        settings, plans = self.config.uncertainty, self.data.windows.actions
        if not settings.samples:
            return {}
        known = plans[indices]

        def one(window: np.ndarray) -> Tensor:
            window_seed = derive_seed(seed, "uncertainty", int(window[0]))
            samples = self.planner._draw(*self._condition(window), settings.samples, window_seed)
            alike = known[(known[:, [0, -1]] == plans[window][:, [0, -1]]).all(1)]
            metrics = scores.uncertainty(samples.cpu().numpy(), alike, self.data.sizes.actions)
            return torch.tensor([metrics], dtype=torch.float64)

        found = map_sharded(one, evenly_spaced(indices, settings.windows), 1, self.context)
        return dict(zip(scores.UNCERTAINTY, found.mean(0).tolist(), strict=True))

    def intervals_and_baselines(self, found: Predictions) -> dict[str, float]:
        """Bootstrap intervals, and the success rates of the baselines on the same windows."""
        windows, train = self.data.windows, self.data.windows_in("train")
        true, video = windows.actions[found.indices], windows.video[found.indices]
        metrics = {}
        if len(set(video)) >= FEWEST_VIDEOS:
            values = scores.by_window(true, found.plans)
            for key in ("success_rate", "accuracy", "miou"):
                metrics[f"{key}_low"], metrics[f"{key}_high"] = scores.interval(values[key], video)
        if len(train):
            counted = windows.task[train], windows.actions[train]
            given = windows.task[found.indices], true[:, [0, -1]]
            guesses = {
                "commonest_plan": baselines.commonest_plan(*counted, found.task),
                "oracle_lookup": baselines.lookup(*counted, *given),
                "oracle_viterbi": baselines.viterbi(*counted, *given),
            }
            for name, plans in guesses.items():
                metrics[f"baseline/{name}"] = 100 * (plans == true).all(1).mean()
        return metrics

    def as_parquet(self, found: Predictions) -> bytes:
        data, windows = self.data, self.data.windows
        true, spans = windows.actions[found.indices], windows.spans[found.indices]
        tasks, steps = (np.array(names, object) for names in (data.tasks, data.steps))
        columns = {
            "video": np.array(list(data.parts), object)[windows.video[found.indices]],
            "start": spans[:, 0, 0],
            "end": spans[:, -1, 1],
            "task": tasks[windows.task[found.indices]],
            "predicted_task": tasks[found.task],
            "true": true.tolist(),
            "predicted": found.plans.tolist(),
            "true_steps": steps[true].tolist(),
            "predicted_steps": steps[found.plans].tolist(),
            "correct": (true == found.plans).all(1),
            "caveats": [", ".join(data.caveats)] * len(true),
        }
        about = {"format_version": FORMAT_VERSION, "caveats": data.caveats}
        table = pa.table(columns, metadata={"rlplatform": json.dumps(about)})
        parquet.write_table(table, sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()

    def _condition(self, indices: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        start, goal = (x.to(self.context.device) for x in self.observations(indices))
        if self.config.oracle == "none":
            return self.planner._classify(start, goal), start, goal
        return torch.from_numpy(self.data.windows.task[indices]).to(start.device), start, goal
