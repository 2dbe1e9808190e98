"""One FOWM update, against figures from the reference implementation."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from safetensors.torch import load_file
from torch import nn

from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.scorer import Scorer
from rlplatform.nn.layers import EnsembleLinear
from rlplatform.rl.agent import Batch
from tests.algorithms.tdmpc.test_agent import agent_for, updated
from tests.helpers import tdmpc_config

FILE = Path(__file__).parents[4] / "shared/data/tdmpc/one_update.safetensors"
pytestmark = pytest.mark.skipif(not FILE.exists(), reason="the reference figures are absent")


def close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


def views(encoder, q, **heads):
    """Each parameter, laid out and named as in the file."""
    parts = {"pixel_encoder": encoder.parts["image0"], "state_encoder": encoder.parts["state"]}
    found = {}
    for net, module in (parts | heads).items():
        for index, layer in enumerate(each for each in module if hasattr(each, "weight")):
            kind = {nn.Linear: "linear", nn.Conv2d: "conv", nn.LayerNorm: "norm"}[type(layer)]
            found |= {f"{net}.{index}.{kind}.{k}": p.data for k, p in layer.named_parameters()}
    for index, layer in enumerate(each for each in q.layers if hasattr(each, "weight")):
        linear = isinstance(layer, EnsembleLinear)
        for member in range(2):
            name = f"q{member}.{index}.{'linear' if linear else 'norm'}"
            weight = layer.weight.data[member]
            found[f"{name}.weight"] = weight.T if linear else weight[0]
            found[f"{name}.bias"] = layer.bias.data[member, 0]
    return found


def parameters(agent):
    model = agent.model
    heads = {name: getattr(model, name) for name in ("dynamics", "reward", "policy", "value")}
    online = views(model.encoder, model.q, **heads)
    target = views(agent.targets["encoder"], agent.target_q)
    return {f"online.{k}": v for k, v in online.items()} | {
        f"target.{k}": v for k, v in target.items()
    }


@pytest.fixture
def reference():
    return load_file(FILE)


@pytest.fixture
def agent(reference):
    sizes = {"latent": 12, "hidden": 32, "encoder_hidden": 24, "q_count": 2}
    config = tdmpc_config(horizon=3, policy_std=0, shift=False, ema_every=1, model=sizes)
    image = Box(0, 255, (3, 84, 84), np.uint8)
    agent = agent_for(config, Dict(state=Box(-1, 1, (4,)), image=image), actions=3)
    ours = parameters(agent)
    assert set(ours) == {key for key in reference if key.startswith(("online.", "target."))}
    for key, view in ours.items():
        view.copy_(reference[key])
    return agent


@pytest.fixture
def batch(reference):
    observations = {"state": reference["batch.state"], "image0": reference["batch.image"]}
    everywhere = torch.ones(3, 6, dtype=torch.bool)
    action, reward, weight = (reference[f"batch.{k}"] for k in ("action", "reward", "weight"))
    return Batch(observations, action, reward, ~everywhere, everywhere, weight)


@torch.no_grad()
def test_networks_and_planner_score(agent, batch, reference):
    model, a = agent.model, batch.action[0]
    z = model.encode({key: value[0] for key, value in batch.observations.items()})
    close(z, reference["forward.latent"])
    close(model.next(z, a)[0], reference["forward.next_latent"])
    close(model.next(z, a)[1], reference["forward.reward"])
    close(model.policy(z), reference["forward.policy"])
    close(model.q(z, a), reference["forward.q"])
    close(model.V(z), reference["forward.value"])

    actions, pair = batch.action.transpose(0, 1)[:, :, None], torch.tensor([[0, 1]] * 6)
    score = planner.score(model, agent.config, z, actions, torch.zeros(6, 1, 3), pair)
    close(score[:, 0], reference["plan.score"])
    fast = Scorer(model, agent.config, int8=False)(z, actions, torch.zeros(6, 1, 3), pair)
    close(fast[:, 0], reference["plan.score"])


def test_one_update(agent, batch, reference):
    priority, metrics = updated(agent, batch, step=0, seed=0)
    for name in ("consistency_loss", "reward_loss", "q_loss", "value_loss", "policy_loss"):
        close(metrics[name], reference[f"update.{name}"])
    close(metrics["loss"], reference["update.weighted_loss"])
    close(metrics["grad_norm"], reference["update.grad_norm"])
    close(priority - 1e-6, reference["update.priority"])
    for key, view in parameters(agent).items():
        close(view, reference[f"after.{key}"])
