"""A classifier that reports on its ranks, and can be broken in several ways."""

import os
from pathlib import Path

import torch

from rlplatform.algorithms.classifier.experiment import RewardClassifier
from rlplatform.seeding import derive_seed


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
        flat = torch.cat([each.detach().flatten() for each in self.network.parameters()])
        gathered = self.context.gather(flat)
        apart = float((gathered[0] - gathered[-1]).abs().max())
        scores = {**super().evaluate(seed), "eval/apart": apart, "eval/ranks": len(gathered)}
        # Only rank 0's scores may count.
        return (
            scores | {"eval/average_precision": -self.trainer.step} if self.context.rank else scores
        )
