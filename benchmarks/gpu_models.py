"""Each model's work for `gpu.py`, on synthetic inputs and random weights.

A builder returns named functions. Each takes a seed, does its work once, as a run does, and returns
its results. With the same seeds in the same order, every device should give the same results.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from rlplatform.algorithms.baselines.policy import BaselinePolicy
from rlplatform.algorithms.classifier.model import Head, Network
from rlplatform.algorithms.diffusion import process
from rlplatform.algorithms.diffusion.denoiser import ResidualMLP, Sizes
from rlplatform.algorithms.diffusion.planner import Networks, Planner, TaskClassifier
from rlplatform.algorithms.diffusion.unet import UNet
from rlplatform.algorithms.tdmpc.fowm_agent import FOWMAgent
from rlplatform.algorithms.tdmpc.original_agent import OriginalAgent
from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent
from rlplatform.core.spaces import Input, Spaces
from rlplatform.nn.backbones import Pretrained, SmallCNN
from rlplatform.nn.diffusion import add_noise, cosine_schedule
from rlplatform.nn.transfer import Upload, send
from rlplatform.rl.agent import Batch

Work = Callable[[int], list[Tensor]]
CHECKED_CALLS = 7  # The seeds below this are compared. From the fourth, a CUDA graph is replayed.

# Reading a preset takes pydantic and YAML, so these repeat them. A test keeps the two equal.
FOWM = {
    **{"variant": "fowm", "horizon": 5, "discount": 0.9, "absorbing": False, "batch_size": 256},
    **{"lr": 3e-4, "grad_clip": 10, "ema_rate": 0.01, "ema_every": 2, "policy_std": 0.05},
    **{"shift": True, "model.latent": 50, "model.hidden": 512, "model.encoder_hidden": 256},
    **{"model.encoder_layers": 2, "model.q_count": 5, "model.layer_norm": True, "model.frames": 1},
    **{"model.termination": False, "planner.enabled": True, "planner.horizon": None},
    **{"planner.iterations": 6, "planner.samples": 512, "planner.policy_samples": 51},
    **{"planner.elites": 50, "planner.temperature": 0.5, "planner.momentum": 0.1},
    **{"planner.min_std": 0.05, "planner.uncertainty": 1, "planner.int8": False},
    **{"loss.consistency": 20, "loss.reward": 0.5, "loss.value": 0.1, "loss.rho": 0.5},
    **{"loss.expectile": 0.9, "loss.entropy": 1e-4, "loss.advantage_scale": 3},
    **{"planner.trust_region": None, "planner.smoothing": 0, "loss.policy": 0},
    **{"planner.start": "previous", "planner.initial_std": 2, "model.dropout": 0.01},
}
TDMPC2 = FOWM | {
    **{"variant": "tdmpc2", "horizon": 3, "discount": 0.99, "grad_clip": 20, "ema_every": 1},
    **{"model.latent": 512, "model.frames": 3, "loss.reward": 0.1, "planner.samples": 488},
    **{"planner.policy_samples": 24, "planner.elites": 64, "planner.momentum": 0},
    "planner.uncertainty": 0,
}
ORIGINAL = FOWM | {
    **{"variant": "original", "discount": 0.99, "batch_size": 512, "lr": 1e-3, "model.q_count": 2},
    **{"model.layer_norm": False, "planner.horizon": "linear(1, 5, 100000)", "planner.elites": 64},
    **{"planner.policy_samples": 25, "planner.min_std": "linear(0.5, 0.05, 100000)"},
    **{"planner.uncertainty": 0, "loss.consistency": 2},
}
PRESETS = {"tdmpc2": TDMPC2, "fowm-paper": FOWM, "tdmpc-paper": ORIGINAL}
TINY = {"model.hidden": 64, "model.latent": 8, "batch_size": 2, "planner.iterations": 1}
AGENTS = {"fowm": FOWMAgent, "tdmpc2": TDMPC2Agent, "original": OriginalAgent}


def as_config(settings: dict) -> SimpleNamespace:
    config = SimpleNamespace(steps_per_decision=1, largest_image_side=None)
    config.clone_first, config._position = False, None
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        owner = vars(config).setdefault(section, SimpleNamespace()) if section else config
        setattr(owner, name, value)
    return config


def spaces_of(states: int, actions: int, image: tuple | None = None) -> Spaces:
    inputs = [Input(("state",), "state", (states,), "float32")]
    inputs += [Input(("image",), "image", image, "uint8", "c h w", 0, 255)] if image else []
    return Spaces(tuple(inputs), (actions,), "float32", (-1,) * actions, (1,) * actions)


def normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shaken(module: nn.Module) -> nn.Module:
    """So that no layer is all zeros."""
    for parameter in module.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return module


def tdmpc(preset: str, device: torch.device, mode: dict, tiny: bool) -> dict[str, Work]:
    """FOWM has the state, the action and the camera of xArm, and the others those of a walker."""
    config = as_config(PRESETS[preset] | mode | (TINY if tiny else {}))
    S, A, image = (4, 4, (3, 84, 84)) if config.variant == "fowm" else (24, 6, None)
    kind = AGENTS[config.variant]
    policy = shaken(PlanningPolicy(config, spaces_of(S, A, image), kind.make_model)).to(device)
    policy.set_step(10**6)
    agent = kind(config, policy)

    H, B, random = config.horizon, config.batch_size, np.random.default_rng(0)
    seen = {"state": random.random((1, H + 1, B, S), "f")}
    if image:
        seen["image0"] = random.integers(256, size=(1, H + 1, B, *image), dtype=np.uint8)
    yes = np.ones((1, H, B), bool)
    arrays = seen, random.random((1, H, B, A), "f"), random.random((1, H, B), "f"), ~yes, yes
    arrays += (np.ones((1, B), "f"),)
    observation = {key: torch.tensor(x[0, 0, :1]) for key, x in seen.items()}
    on_the_host = Batch(*Upload(arrays, torch.device("cpu")).batch(0))

    def draw(batch: Batch, step: int, seed: int, training: bool):
        """Dropout is drawn on the device, where the same seed gives other numbers."""
        source = on_the_host if seed < CHECKED_CALLS else batch
        drawn = kind.draw(agent, source, step, seed, training)
        return tree_map_only(Tensor, lambda x: x.to(device), drawn)

    def plan(seed: int) -> list[Tensor]:
        there = {key: x.to(device) for key, x in observation.items()}
        state = torch.zeros(1, policy.state_size, device=device)
        noise = normal(seed, 1, policy.noise_size).to(device)
        action, state, _ = policy.decide(there, state, noise, explore=False)
        return [action.cpu(), state]  # An environment waits for each action.

    def update(seed: int) -> list[Tensor]:
        done = agent.update(Batch(*Upload(arrays, device).batch(0)), 0, seed)
        norms = done.metrics["grad_norm"], done.policy_metrics["policy_grad_norm"]
        return [done.metrics["loss"], done.priorities, *norms]

    agent.draw = draw
    return {"plan": plan, "update": update}


def updating(model: nn.Module, loss: Callable, device: torch.device, mode: dict) -> Work:
    """The step of the supervised trainer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def update(seed: int) -> list[Tensor]:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, mode["precision"] == "bf16"):
            value = loss(seed).float().mean()
        value.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return [value.detach().cpu(), norm]

    return update


def classifier(backbone: str, device: torch.device, mode: dict, tiny: bool) -> dict[str, Work]:
    encoder, B = SmallCNN(), 2 if tiny else 32
    if backbone == "resnet":
        import transformers

        widths = [8] * 4 if tiny else [64, 128, 256, 512]
        config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=widths, layer_type="basic")
        encoder = Pretrained(transformers.ResNetModel(config), [0.5] * 3, [0.25] * 3)
    grey = torch.randint(256, (B, 1, 128, 128), dtype=torch.uint8).expand(-1, 3, -1, -1)
    network = Network(encoder, Head(encoder(grey[:1]).shape[1], 256, 2)).to(device)
    label = torch.arange(B, device=device) % 2

    def loss(seed: int) -> Tensor:
        return F.cross_entropy(network([send(grey, device)]), label)

    @torch.no_grad()
    def predict(seed: int) -> list[Tensor]:
        return [network([send(grey, device)]).cpu()]

    return {"predict": predict, "update": updating(network, loss, device, mode)}


def diffusion(denoiser: str, device: torch.device, mode: dict, tiny: bool) -> dict[str, Work]:
    """At the sizes of NIV's data. The U-Nets are as wide as PDPP's."""
    sizes, B, width = (Sizes(3, 8, 2, 12), 2, 32) if tiny else (Sizes(3, 48, 5, 1536), 64, 256)
    schedule = cosine_schedule(50)
    network = {
        "mlp": lambda: ResidualMLP(sizes, width, 2, schedule, False),
        "pdpp": lambda: UNet(sizes, width, [1, 2, 4], 2, 0.0, False),
        "actiondiffusion": lambda: UNet(sizes, width, [1, 2, 4], 1, 0.5, True),
    }[denoiser]()
    networks = shaken(Networks(network, TaskClassifier(sizes.observation, 64, sizes.tasks)))
    settings = {"sampler.method": "ddim", "sampler.steps": 2 if tiny else 10, "oracle": "none"}
    settings |= {"sampler.clamp": False, "noise.levels": 50, "model.denoiser": denoiser}
    planner = Planner(as_config(settings), networks, sizes, [], [], {}).to(device)
    start, goal = torch.randn(2, B, sizes.observation).to(device)
    task, level = (torch.randint(most, (B,)).to(device) for most in (sizes.tasks, 50))
    x0 = F.one_hot(torch.randint(sizes.actions, (B, 3)), sizes.actions).float().to(device)
    given = F.one_hot(task, sizes.tasks).float(), start, goal
    alpha_bar = torch.tensor(schedule, device=device)[level]

    def loss(seed: int) -> Tensor:
        x = add_noise(x0, alpha_bar, send(normal(seed, *x0.shape), device))
        predicted, logits = networks(x, level, given, None)
        return process.weighted_loss(predicted, x0, 10) + F.cross_entropy(logits, task)

    @torch.no_grad()
    def plan(seed: int) -> list[Tensor]:
        noise = send(normal(seed, *x0.shape), device)
        return [planner._sample(task, start, goal, lambda: noise).cpu()]

    return {"plan": plan, "update": updating(networks, loss, device, mode)}


def baseline(device: torch.device, mode: dict, tiny: bool) -> dict[str, Work]:
    """Only the actor of SAC and PPO. Their updates are RLlib's, which needs Ray."""
    policy = BaselinePolicy(as_config({"hidden": [256, 256]}), spaces_of(24, 6), True).to(device)
    return {"act": lambda seed: [policy({"state": normal(seed, 1, 24)})[0].cpu()]}


MODELS = {
    **{preset: partial(tdmpc, preset) for preset in PRESETS},
    "classifier-cnn": partial(classifier, "cnn"),
    **({"classifier": partial(classifier, "resnet")} if find_spec("transformers") else {}),
    "diffusion": partial(diffusion, "mlp"),
    "pdpp": partial(diffusion, "pdpp"),
    "actiondiffusion": partial(diffusion, "actiondiffusion"),
    "sac": baseline,
}
