"""A classifier that reports on its ranks, and can be broken in several ways."""

import os
from pathlib import Path

import torch

from rlplatform.algorithms.classifier.experiment import RewardClassifier


class Watched(RewardClassifier):
    def __init__(self, config, context, material):
        if config.name == "unsynchronised":
            context.wrap = lambda module: module
        super().__init__(config, context, material)
        Path(f"rank{context.rank}.pid").write_text(str(os.getpid()))

    def advance(self, target):
        if self.config.name == "unsynchronised" and self.trainer.step == 20 and self.context.rank:
            raise ZeroDivisionError("in the second rank")
        return super().advance(target)

    def evaluate(self, seed):
        flat = torch.cat([each.detach().flatten() for each in self.network.parameters()])
        gathered = self.context.gather(flat)
        apart = float((gathered[0] - gathered[-1]).abs().max())
        return {**super().evaluate(seed), "eval/apart": apart, "eval/ranks": len(gathered)}
