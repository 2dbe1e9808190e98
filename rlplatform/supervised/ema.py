"""An exponential moving average of a model's weights, to evaluate in place of the model."""

import torch
from torch import nn

from rlplatform.nn.layers import ema_update
from rlplatform.supervised.config import EMAConfig


@torch.no_grad()
def update_average(average: nn.Module, trained: nn.Module, config: EMAConfig, step: int) -> None:
    """Call this after every update. Parameters are averaged, and buffers are copied."""
    if step % config.every == 0:
        ema_update(average, trained, 1.0 if step < config.start else 1 - config.decay)
        for ours, theirs in zip(average.buffers(), trained.buffers(), strict=True):
            ours.copy_(theirs)
