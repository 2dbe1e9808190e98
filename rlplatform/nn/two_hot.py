"""Regression as classification over even bins of a signed logarithm, for values of any size."""

import torch
from torch import Tensor

BINS, LIMIT = 101, 10.0


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * (x.abs().exp() - 1)


def two_hot(x: Tensor) -> Tensor:
    """[...] to [..., bins]: the two bins around symlog(x) share its weight linearly."""
    position = (symlog(x).clamp(-LIMIT, LIMIT) + LIMIT) * ((BINS - 1) / (2 * LIMIT))
    return (1 - (position[..., None] - torch.arange(BINS, device=x.device)).abs()).clamp(min=0)


def cross_entropy(logits: Tensor, x: Tensor) -> Tensor:
    """[..., bins] against values that broadcast to [...]."""
    return -(two_hot(x) * logits.log_softmax(-1)).sum(-1)


def expected_value(logits: Tensor) -> Tensor:
    """[..., bins] to [...]."""
    centres = torch.linspace(-LIMIT, LIMIT, BINS, device=logits.device)
    return symexp((logits.softmax(-1) * centres).sum(-1))
