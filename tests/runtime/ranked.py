"""Experiments that report on their ranks, and can be broken in several ways."""

import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rlplatform.algorithms.classifier.experiment import RewardClassifier
from rlplatform.algorithms.diffusion.experiment import ProcedurePlanning
from rlplatform.algorithms.imitation.experiment import Imitation
from rlplatform.core.seeding import derive_seed
from rlplatform.supervised.config import SupervisedConfig
from rlplatform.supervised.trainer import Trainer, map_sharded


def train_a_line(context, report):
    """Five updates on batches of seven, which no number of ranks divides evenly."""

    def load(step, part):
        return {"x": torch.randn(7, 3, generator=torch.Generator().manual_seed(step))[part]}

    def loss(model, batch):
        return model(batch["x"])[:, 0] ** 2

    torch.manual_seed(context.rank)  # Wrapping must give every rank the weights of rank 0.
    config, model = SupervisedConfig(experiment="x", batch_size=7, accumulate=2), nn.Linear(3, 1)
    with closing(Trainer(config, context, model, [(model, 0.01)], load, loss)) as trainer:
        losses = [trainer.update()["train/loss"] for _ in range(5)]
    mapped = map_sharded(torch.from_numpy, np.arange(11), 4, context).tolist()
    return context.gather((model.state_dict(), losses, mapped))


def rank_difference(context, *modules):
    flat = torch.cat([each.detach().flatten() for part in modules for each in part.parameters()])
    gathered = context.gather(flat)
    return {"eval/rank_difference": float((gathered[0] - gathered[-1]).abs().max())}


def die_once(experiment, step):
    if experiment.context.rank and experiment.trainer.step == step and Path("die-once").exists():
        Path("die-once").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


class WatchedImitation(Imitation):
    def advance(self, target):
        die_once(self, 6)
        return super().advance(target)

    def evaluate(self, seed):
        return super().evaluate(seed) | rank_difference(self.context, self.network, self.average)


class WatchedPlanner(ProcedurePlanning):
    def advance(self, target):
        die_once(self, 35)
        return super().advance(target)

    def evaluate(self, seed):
        return super().evaluate(seed) | rank_difference(self.context, self.networks, self.planner)


class WatchedClassifier(RewardClassifier):
    def __init__(self, config, context, *inputs, **named):
        if config.name == "unsynchronised":
            context.wrap = lambda module: module
            torch.manual_seed(derive_seed(config.seed, "experiment"))  # They start alike.
        super().__init__(config, context, *inputs, **named)
        Path(f"rank{context.rank}.pid").write_text(str(os.getpid()))

    def advance(self, target):
        if self.config.name == "broken" and self.context.rank:
            raise ZeroDivisionError("in the second rank")
        step, metrics = super().advance(target)
        draws = self.context.gather(torch.rand(()).item())
        return step, metrics | {"train/draw_difference": abs(draws[0] - draws[-1])}

    def evaluate(self, seed):
        scores = super().evaluate(seed) | rank_difference(self.context, self.network)
        scores["eval/ranks"] = len(self.context.gather(None))
        if self.context.rank:  # Only rank 0's scores may count.
            scores["eval/average_precision"] = -self.trainer.step
        return scores
