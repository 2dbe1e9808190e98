"""Building the planner's networks from its settings."""

import inspect

import torch
from torch import nn
from torch.nn import functional as F

from rlplatform.algorithms.diffusion.config import DENOISERS, DiffusionConfig
from rlplatform.algorithms.diffusion.denoiser import (
    CustomDenoiser,
    Denoiser,
    KnownEnds,
    ResidualMLP,
    Sizes,
)
from rlplatform.algorithms.diffusion.planner import SECONDS, Networks, TaskClassifier
from rlplatform.algorithms.diffusion.unet import UNet
from rlplatform.core.errors import InputError, brief, first_line
from rlplatform.core.importing import import_object
from rlplatform.nn.diffusion import cosine_schedule


def build_networks(config: DiffusionConfig, sizes: Sizes) -> Networks:
    denoiser, classifier = _denoiser(config, sizes), None
    if config.oracle == "none":
        width = config.model.classifier_width or sizes.observation // SECONDS
        classifier = TaskClassifier(sizes.observation, width, sizes.tasks)
    return Networks(KnownEnds(denoiser) if config.oracle == "ends" else denoiser, classifier)


def _denoiser(config: DiffusionConfig, sizes: Sizes) -> Denoiser:
    model = config.model
    if model.denoiser == "mlp":
        alpha_bar = cosine_schedule(config.noise.levels)
        return ResidualMLP(sizes, model.width, model.blocks, alpha_bar, config.oracle == "ends")
    if model.denoiser in DENOISERS:
        kernel, rate = (2, 0.0) if model.denoiser == "pdpp" else (1, 0.5)
        return UNet(sizes, model.width, model.multipliers, kernel, rate, model.attention)
    kind = import_object(model.denoiser, "model.denoiser")
    if not (inspect.isclass(kind) and issubclass(kind, nn.Module)):
        raise InputError(f"model.denoiser: {model.denoiser} must subclass torch.nn.Module.")
    try:
        inspect.signature(kind).bind(*sizes, **model.kwargs)
    except TypeError as error:
        raise InputError(
            f"model.denoiser: {model.denoiser} has to take (horizon, actions, tasks, observation) "
            f"and then model.kwargs, but: {first_line(error)}."
        ) from None
    return CustomDenoiser(kind(*sizes, **model.kwargs))


def check_custom_denoiser(config: DiffusionConfig, sizes: Sizes) -> None:
    """Run a user's denoiser once, to catch its mistakes before the ranks start."""
    if (name := config.model.denoiser) in DENOISERS:
        return
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        denoiser = _denoiser(config, sizes)
        x, ends = torch.randn(2, sizes.horizon, sizes.actions), torch.randn(2, 2, sizes.observation)
        level = torch.tensor([0, config.noise.levels - 1])
        task = F.one_hot(torch.tensor([0, sizes.tasks - 1]), sizes.tasks).float()
        try:
            inspect.signature(denoiser.get_submodule("network").forward).bind(x, level, task, *ends)
        except TypeError:
            raise InputError(
                f"model.denoiser: {name} needs forward(self, x, level, task, start, goal)."
            ) from None
        answer = denoiser(x, level, (task, *ends))
    if not isinstance(answer, torch.Tensor) or answer.shape != x.shape:
        found = list(answer.shape) if isinstance(answer, torch.Tensor) else brief(answer)
        raise InputError(
            f"model.denoiser: {name} returned {found} for an x of {list(x.shape)}. Return the "
            "clean plan, in x's shape."
        )
    if not answer.requires_grad:
        raise InputError(f"model.denoiser: {name} has nothing to train. Give it parameters.")
    answer.sum().backward()
    idle = [key for key, p in denoiser.named_parameters() if p.requires_grad and p.grad is None]
    if idle:  # DDP would wait for their gradients.
        raise InputError(
            f"model.denoiser: {name} never uses {idle[0].removeprefix('network.')}. Remove it, or "
            "set its requires_grad to False."
        )
