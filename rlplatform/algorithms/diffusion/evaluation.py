"""Predicting windows, shared among ranks, and only then comparing with their labels."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor

from rlplatform.algorithms.diffusion import baselines, scores
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.diffusion.draws import ShardedNoise
from rlplatform.algorithms.diffusion.examples import Observations, evenly
from rlplatform.algorithms.diffusion.planner import Planner
from rlplatform.algorithms.diffusion.setup import PlannerData
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import Context
from rlplatform.supervised.trainer import map_sharded

BATCH = 256
FEWEST_VIDEOS = 5  # below which a bootstrap interval is far too narrow
FORMAT_VERSION = 1  # of the file of predictions


@dataclass(frozen=True)
class Predictions:
    chosen: np.ndarray  # [N], of the windows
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

    def predict(self, chosen: np.ndarray, seed: int) -> Predictions:
        horizon, actions = self.data.sizes[:2]

        def some(part: np.ndarray) -> Tensor:
            task, start, goal = self._condition(part)
            draws = ShardedNoise(derive_seed(seed, int(part[0])), len(part), start.device)
            x0 = self.planner._predict(task, start, goal, lambda: draws.normal(horizon, actions))
            ranked = x0.argsort(dim=2, descending=True, stable=True)[..., :5]
            return torch.cat([task[:, None], ranked.flatten(1)], 1)

        found = map_sharded(some, chosen, BATCH, self.context).numpy()
        return Predictions(chosen, found[:, 0], found[:, 1:].reshape(len(chosen), horizon, -1))

    def measure(self, found: Predictions) -> dict[str, float]:
        windows = self.data.windows
        figures = scores.measure(windows.actions[found.chosen], found.ranked)
        if self.config.oracle == "none":
            figures["task_accuracy"] = 100 * (found.task == windows.task[found.chosen]).mean()
        return figures

    def uncertainty(self, chosen: np.ndarray, seed: int) -> dict[str, float]:
        """`chosen` is a whole part, whose plans are the references."""
        settings, plans = self.config.uncertainty, self.data.windows.actions
        if not settings.samples:
            return {}
        known = plans[chosen]

        def one(window: np.ndarray) -> Tensor:
            own = derive_seed(seed, "uncertainty", int(window[0]))
            samples = self.planner._draw(*self._condition(window), settings.samples, own)
            alike = known[(known[:, [0, -1]] == plans[window][:, [0, -1]]).all(1)]
            figures = scores.uncertainty(samples.cpu().numpy(), alike, self.data.sizes.actions)
            return torch.tensor([figures], dtype=torch.float64)

        found = map_sharded(one, evenly(chosen, settings.windows), 1, self.context)
        return dict(zip(scores.UNCERTAINTY, found.mean(0).tolist(), strict=True))

    def put_in_context(self, found: Predictions) -> dict[str, float]:
        """Bootstrap intervals, and the success rates of the baselines on the same windows."""
        windows, train = self.data.windows, self.data.chosen("train")
        true, video = windows.actions[found.chosen], windows.video[found.chosen]
        own, figures = scores.by_window(true, found.plans), {}
        for name in ("success_rate", "accuracy", "miou") * (len(set(video)) >= FEWEST_VIDEOS):
            figures[f"{name}_low"], figures[f"{name}_high"] = scores.interval(own[name], video)
        if len(train):
            counted = windows.task[train], windows.actions[train]
            given = windows.task[found.chosen], true[:, [0, -1]]
            guesses = {
                "commonest_plan": baselines.commonest_plan(*counted, found.task),
                "oracle_lookup": baselines.lookup(*counted, *given),
                "oracle_viterbi": baselines.viterbi(*counted, *given),
            }
            figures |= {
                f"baseline/{k}": 100 * (x == true).all(1).mean() for k, x in guesses.items()
            }
        return figures

    def as_parquet(self, found: Predictions) -> bytes:
        data, windows = self.data, self.data.windows
        true, spans = windows.actions[found.chosen], windows.spans[found.chosen]
        tasks, steps = (np.array(names, object) for names in (data.tasks, data.steps))
        columns = {
            "video": np.array(list(data.parts), object)[windows.video[found.chosen]],
            "start": spans[:, 0, 0],
            "end": spans[:, -1, 1],
            "task": tasks[windows.task[found.chosen]],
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

    def _condition(self, chosen: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        start, goal = (x.to(self.context.device) for x in self.observations(chosen))
        if self.config.oracle == "none":
            return self.planner._classify(start, goal), start, goal
        return torch.from_numpy(self.data.windows.task[chosen]).to(start.device), start, goal
