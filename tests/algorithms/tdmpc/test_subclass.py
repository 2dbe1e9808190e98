"""A user's changes to TD-MPC, through `rlplatform.tdmpc`."""

import pytest
import torch
from gymnasium.spaces import Box

import rlplatform
from examples.extra_loss import DecoderAgent, DecoderTDMPC
from rlplatform import InputError, tdmpc
from rlplatform.envs.spaces import describe_spaces
from rlplatform.experiment.request import resolve
from tests.algorithms.tdmpc.test_agent import batch, updated
from tests.helpers import LIGHT, ROOT, assert_same_run, rows, summary

DECODER = {"experiment": "examples.extra_loss:DecoderTDMPC"}


def make(**settings):
    torch.manual_seed(0)
    config = resolve(
        ROOT / "examples/extra_loss.yaml", {"horizon": 2, "model.layer_norm": False} | settings
    ).config
    spaces = describe_spaces(Box(-1, 1, (3,)), Box(-1, 1, (2,)), "Test-v0")
    return DecoderAgent(config, DecoderTDMPC.make_policy(config, spaces))


@pytest.mark.parametrize("weight", [0, 1])
def test_the_extra_loss_alone_trains_the_encoder(weight):
    agent = make(decoder_weight=weight, loss={"consistency": 0, "reward": 0, "value": 0})
    layers = agent.model.encoder.parts["state"][0], agent.model.decoder
    before = [layer.weight.clone() for layer in layers]
    metrics = updated(agent, batch())[1]
    assert metrics["loss"] == metrics["decoder_loss"] and (metrics["loss"] > 0) == bool(weight)
    moved = [not torch.equal(layer.weight, old) for layer, old in zip(layers, before, strict=True)]
    assert moved == [bool(weight)] * 2


def test_a_head_may_be_frozen_or_unused():
    agent = make()
    agent.model.frozen = torch.nn.Linear(1, 1).requires_grad_(False)
    agent = tdmpc.FOWMAgent(agent.config, agent.policy)  # It has no loss for the decoder.
    before = agent.model.decoder.weight.clone()
    assert updated(agent, batch())[1]["loss"] > 0
    assert torch.equal(agent.model.decoder.weight, before)


def test_a_run_with_it_resumes_exactly_and_loads_with_its_head():
    settings = DECODER | {"steps": 120, "eval_every": 60, "planner.enabled": False}
    whole = rlplatform.run(LIGHT, name="whole", **settings)
    rlplatform.run(LIGHT, **settings | {"steps": 60})
    assert_same_run(rlplatform.run(LIGHT, **settings), whole)
    losses = [row["train/decoder_loss"] for row in rows(whole) if "train/decoder_loss" in row]
    assert losses[-1] < losses[0]
    assert rlplatform.load(whole).model.decoder.out_features == 6


def test_a_head_on_the_agent_instead_of_its_model_is_refused(monkeypatch):
    class Forgetful(DecoderAgent):
        def __init__(self, config, policy):
            super().__init__(config, policy)
            self.head = torch.nn.Linear(1, 1)

    monkeypatch.setattr(DecoderTDMPC, "Agent", Forgetful)
    with pytest.raises(InputError, match=r"Forgetful\.head would be neither trained nor saved"):
        rlplatform.run(LIGHT, **DECODER)


def test_a_variant_that_the_agent_is_not_is_refused():
    with pytest.raises(InputError, match="Set variant=fowm, or subclass TDMPC2Agent"):
        rlplatform.run(LIGHT, variant="tdmpc2", **DECODER)


@pytest.mark.parametrize(("name", "shape"), [("mine", (2, 4)), ("reward", ())])
def test_a_term_of_the_wrong_shape_or_name_is_explained(name, shape):
    agent = make()
    agent.extra_losses = lambda batch, latents: {name: torch.zeros(shape)}
    with pytest.raises(ValueError, match="Give a single number"):
        agent.update(batch(), 0, 0)


def test_a_run_of_the_public_class_stores_its_short_name():
    assert summary(rlplatform.run(LIGHT, experiment=tdmpc.TDMPC, steps=0))["experiment"] == "tdmpc"
