"""Experiments that report on their ranks, and can be broken in several ways."""

import os
from pathlib import Path

import torch

from rlplatform.algorithms.classifier.experiment import RewardClassifier
from rlplatform.algorithms.diffusion.experiment import ProcedurePlanning
from rlplatform.core.seeding import derive_seed


def apart(context, *modules):
    flat = torch.cat([each.detach().flatten() for part in modules for each in part.parameters()])
    gathered = context.gather(flat)
    return {"eval/apart": float((gathered[0] - gathered[-1]).abs().max())}


class WatchedPlanner(ProcedurePlanning):
    def evaluate(self, seed):
        return super().evaluate(seed) | apart(self.context, self.networks, self.planner)


class Watched(RewardClassifier):
    def __init__(self, config, context, material):
        if config.name == "unsynchronised":
            context.wrap = lambda module: module
            torch.manual_seed(derive_seed(config.seed, "experiment"))  # They start alike.
        super().__init__(config, context, material)
        Path(f"rank{context.rank}.pid").write_text(str(os.getpid()))

    def advance(self, target):
        if self.config.name == "unsynchronised" and self.trainer.step == 20 and self.context.rank:
            raise ZeroDivisionError("in the second rank")
        step, metrics = super().advance(target)
        draws = self.context.gather(torch.rand(()).item())
        return step, metrics | {"train/draws_apart": abs(draws[0] - draws[-1])}

    def evaluate(self, seed):
        scores = super().evaluate(seed) | apart(self.context, self.network)
        scores["eval/ranks"] = len(self.context.gather(None))
        # Only rank 0's scores may count.
        return (
            scores | {"eval/average_precision": -self.trainer.step} if self.context.rank else scores
        )
