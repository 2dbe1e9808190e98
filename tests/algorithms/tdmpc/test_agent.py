from copy import deepcopy

import pytest
import torch
from gymnasium.spaces import Box

from rlplatform.algorithms.tdmpc.agent import ModelLoss
from rlplatform.algorithms.tdmpc.experiment import AGENTS
from rlplatform.core.schedule import value_at
from rlplatform.envs.spaces import describe_spaces
from rlplatform.rl.agent import Batch
from rlplatform.tdmpc import TDMPC
from tests.helpers import assert_identical, tdmpc_config

both = pytest.mark.parametrize("variant", ["fowm", "original"])


def make(variant, **settings):
    torch.manual_seed(0)
    sizes = {"latent": 6, "hidden": 16, "q_count": 2, "layer_norm": variant == "fowm"}
    config = tdmpc_config(variant=variant, horizon=2, policy_std=0, model=sizes, **settings)
    return agent_for(config, Box(-1, 1, (3,)), shake=0.1)


def batch(**changes):
    torch.manual_seed(1)
    yes = torch.ones(2, 4, dtype=torch.bool)
    made = Batch(
        {"state": torch.randn(3, 4, 3)},
        torch.rand(2, 4, 2),
        torch.randn(2, 4),
        ~yes,
        yes,
        yes[0] + 0.0,
    )
    return made._replace(**changes)


def policy_loss(agent, z, seed):
    """At the latents z, and the noise that it drew."""
    draws = agent.draw(batch(), 0, seed, training=False)
    return agent.policy_loss(ModelLoss(None, z, None, {}), batch(), draws)[0], draws.policy.eps


def everything(agent):
    return deepcopy({"model": agent.model.state_dict(), **agent.state_dict()})


def updated(agent, batch, step=0, seed=0):
    """The priorities and metrics of one update, or None and no metrics if it was skipped."""
    update = agent.update(batch, step, seed)
    return (update.priorities, update.read_metrics()) if update.applied else (None, {})


def agent_for(config, observations, actions=2, shake=0.0):
    """`shake` disturbs the weights, so that the heads that start at zero say something."""
    spaces = describe_spaces(observations, Box(-1, 1, (actions,)), "Test-v0")
    policy = TDMPC.make_policy(config, spaces)
    for parameter in policy.parameters():
        parameter.data += shake * torch.randn_like(parameter)
    return AGENTS[config.variant](config, policy)


FIRST_ONLY = torch.tensor([[True] * 4, [False] * 4])


@both
@pytest.mark.parametrize("terminated", [False, True])
def test_only_a_termination_stops_bootstrapping(variant, terminated):
    agent, b = make(variant), batch(mask=FIRST_ONLY, terminated=FIRST_ONLY & terminated)
    model = agent.model
    z, z_next, _ = model.encode(b.observations)
    if variant == "fowm":
        future = model.V(z_next)
    else:
        future = agent.target_q(z_next, model.policy(z_next)).amin(0)
    error = model.q(z, b.action[0]) - (b.reward[0] + (0 if terminated else 0.9 * future))

    priority, metrics = updated(agent, b, step=0, seed=0)
    assert metrics["q_loss"] == pytest.approx(error.square().sum(0).mean().item(), rel=1e-5)
    torch.testing.assert_close(priority, error.abs().sum(0).detach())


def test_the_original_policy_maximises_q_over_every_latent():
    agent, z = make("original"), torch.randn(3, 4, 6)
    q = agent.model.q(z, agent.model.policy(z)).amin(0).mean(1)
    torch.testing.assert_close(policy_loss(agent, z, 0)[0], -(q[0] + q[1] / 2 + q[2] / 4))


@both
def test_nothing_past_an_episodes_end_reaches_any_weight(variant):
    clean, noisy, b = make(variant), make(variant), batch(mask=FIRST_ONLY)
    clean.update(b, step=0, seed=0)
    b.observations["state"][2], b.action[1], b.reward[1] = 9, -1, 100
    noisy.update(b, step=0, seed=0)
    assert_identical(everything(clean), everything(noisy))


@both
def test_each_window_has_its_own_weight(variant):
    def loss(*weights):
        return updated(make(variant), batch(weight=torch.tensor(weights)))[1]["loss"]

    first, second = loss(1.0, 0, 0, 0), loss(0, 1.0, 0, 0)
    assert first != pytest.approx(second)
    assert loss(1.0, 0.5, 0, 0) == pytest.approx(first + second / 2)


@both
@pytest.mark.parametrize("reward", [float("nan"), float("inf"), 1e30])
def test_an_update_that_is_not_finite_changes_nothing(variant, reward):
    agent, b = make(variant, ema_every=1), batch()
    agent.update(b, step=0, seed=0)
    before = everything(agent)
    b.reward[0, 0] = reward
    assert updated(agent, b, step=0, seed=1) == (None, {})
    assert_identical(everything(agent), before)


@both
def test_every_parameter_has_exactly_one_optimiser(variant):
    agent = make(variant)
    optimisers = (agent.model_optimizer, agent.policy_optimizer)
    owned = [id(p) for optimiser in optimisers for p in optimiser.parameters]
    assert sorted(owned) == sorted(map(id, agent.model.parameters()))


def test_targets_move_on_every_second_update():
    agent = make("fowm")
    start = agent.target_q.layers[0].weight.clone()
    agent.update(batch(), step=0, seed=0)
    assert torch.equal(agent.target_q.layers[0].weight, start)
    agent.update(batch(), step=0, seed=1)
    expected = start + 0.01 * (agent.model.q.layers[0].weight - start)
    assert torch.allclose(agent.target_q.layers[0].weight, expected, rtol=0, atol=1e-7)


@pytest.mark.learning
@pytest.mark.parametrize("terminated", [False, True])
def test_an_absorbing_model_learns_that_nothing_follows_a_termination(terminated):
    agent = make("fowm", absorbing=True, lr=1e-2)
    b = batch(mask=FIRST_ONLY, terminated=FIRST_ONLY & terminated, reward=torch.ones(2, 4))
    b.observations["state"][2] = b.observations["state"][1]  # as replay pads it
    for seed in range(150):
        agent.update(b, step=0, seed=seed)
    z, reward = agent.model.next(agent.model.encode(b.observations)[0], b.action[0])
    assert reward.mean().item() == pytest.approx(1, abs=0.1)
    afterwards = agent.model.next(z, b.action[1])[1].abs().mean()
    assert (afterwards < 0.1) == terminated


def test_schedules():
    assert [value_at("linear(1, 5, 100)", t) for t in (0, 50, 100, 999)] == [1, 3, 5, 5]
    assert [value_at("linear(1, 0, 10, 30)", t) for t in (0, 10, 15, 30)] == [1, 1, 0.75, 0]
    assert value_at(0.3, 7) == 0.3


@both
def test_rescaling_rewards_changes_no_prediction_in_the_environments_unit(variant):
    agent, z, a = make(variant), torch.rand(4, 6), torch.rand(4, 2)
    model = agent.model

    def predictions():
        heads = [model.next(z, a)[1], model.q(z, a), agent.target_q(z, a)]
        return [x / model.reward_scale for x in heads + ([model.V(z)] if model.value else [])]

    before = predictions()
    agent.rescale_rewards(0.01)
    assert model.reward_scale == pytest.approx(0.01)
    torch.testing.assert_close(predictions(), before)


@pytest.mark.parametrize("weight", [0, 1])
def test_the_policys_loss_reaches_the_encoder_only_if_asked(weight):
    agent = make("fowm", loss={"consistency": 0, "reward": 0, "value": 0, "policy": weight})
    layers = agent.model.encoder.parts["state"][0], agent.model.policy[0]
    before = [layer.weight.clone() for layer in layers]
    updated(agent, batch())
    moved = [not layer.weight.equal(old) for layer, old in zip(layers, before, strict=True)]
    assert moved == [bool(weight), True]
