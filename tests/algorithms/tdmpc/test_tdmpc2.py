"""TD-MPC2's parts against hand arithmetic, and what it gets from the agent that it shares."""

import math

import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import rlplatform
from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.tdmpc2_agent import moved_scale
from rlplatform.algorithms.tdmpc.tdmpc2_model import SimNorm, TDMPC2Model
from rlplatform.core.errors import InputError
from rlplatform.experiment.request import resolve
from rlplatform.nn.two_hot import expected_value, two_hot
from tests.algorithms.tdmpc.test_agent import (
    FIRST_ONLY,
    agent_for,
    batch,
    everything,
    policy_loss,
    updated,
)
from tests.helpers import TINY, assert_identical, assert_same_run, record, rows, tdmpc_config

TWO = {"variant": "tdmpc2", "model.termination": True}


def make(**settings):
    torch.manual_seed(0)
    sizes = {"latent": 8, "hidden": 16, "q_count": 2, "termination": True}
    config = tdmpc_config(variant="tdmpc2", horizon=2, model=sizes, **settings)
    return agent_for(config, Box(-1, 1, (3,)), shake=0.2)


def test_two_hot():
    # log(1 + 4) is 1.6094, which lies 0.0472 of the way from bin 58 (1.6) to bin 59 (1.8).
    encoded = two_hot(torch.tensor([4.0, -4.0, 0.0, 1e9, -1e9]))
    nonzero = [{i: round(float(x), 3) for i, x in enumerate(row) if x} for row in encoded]
    assert nonzero == [{58: 0.953, 59: 0.047}, {41: 0.047, 42: 0.953}, {50: 1}, {100: 1}, {0: 1}]
    halves = torch.full((101,), -1e9).index_fill(0, torch.tensor([50, 60]), 0)
    assert expected_value(halves) == pytest.approx(math.e - 1, rel=1e-5)


@given(st.floats(-20_000, 20_000))
def test_decoding_a_two_hot_gives_the_value_back(x):
    assert expected_value(two_hot(torch.tensor(x)).log()) == pytest.approx(x, rel=1e-4, abs=1e-5)


def test_simnorm():
    x = torch.cat([torch.tensor([math.log(9)] + [0.0] * 7), torch.full((8,), 5.0)])
    assert SimNorm()(x).tolist() == pytest.approx([9 / 16] + [1 / 16] * 7 + [1 / 8] * 8)


def test_the_running_scale():
    # Of 0 to 200 in steps of 2, the 5th and 95th percentiles are 10 and 190.
    assert moved_scale(torch.tensor(1.0), torch.arange(0.0, 201, 2)) == pytest.approx(2.79)
    assert moved_scale(torch.tensor(3.0), torch.zeros(9)) == pytest.approx(2.98)


@pytest.mark.parametrize(
    ("preset", "width", "layers", "M", "L", "E", "millions"),
    [
        ("tdmpc2-1m", 256, 2, 384, 128, 2, 1),
        ("tdmpc2", 256, 2, 512, 512, 5, 5),
        ("tdmpc2-19m", 1024, 3, 1024, 768, 5, 19),
        ("tdmpc2-48m", 1792, 4, 1792, 768, 5, 48),
        ("tdmpc2-317m", 4096, 5, 4096, 1376, 8, 317),
    ],
)
def test_each_size_has_the_papers_parameters(preset, width, layers, M, L, E, millions):
    S, A = 24, 6  # DMControl's walker

    def normed(inputs, outputs):
        return inputs * outputs + 3 * outputs

    def head(inputs, outputs):
        return normed(inputs, M) + normed(M, M) + M * outputs + outputs

    encoder = normed(S, width) + (layers - 2) * normed(width, width) + normed(width, L)
    expected = encoder + head(L + A, L) + 2 * L + head(L, 2 * A) + (1 + E) * head(L + A, 101)
    with torch.device("meta"):
        model = TDMPC2Model(resolve(preset, {"env.id": "a"}).config.model, {"state": (S,)}, A)
    assert sum(p.numel() for p in model.parameters()) == expected
    assert expected / 1e6 == pytest.approx(millions, rel=0.05, abs=0.35)


def test_the_papers_pictures_go_straight_into_simnorm():
    model = TDMPC2Model(resolve("tdmpc2", {"env.id": "a"}).config.model, {"image0": (3, 64, 64)}, 1)
    assert not any(isinstance(each, torch.nn.Linear) for each in model.encoder.modules())
    z = model.encode({"image0": torch.zeros(2, 9, 64, 64, dtype=torch.uint8)})
    assert (z.shape, round(z[0].sum().item())) == ((2, 512), 64)


@pytest.mark.parametrize("terminated", [False, True])
def test_the_losses_of_one_transition(terminated):
    agent, b = make(), batch(mask=FIRST_ONLY, terminated=FIRST_ONLY & terminated)
    model, a, r = agent.model, b.action[0], b.reward[0]
    z, z_next, _ = model.encode(b.observations)
    eps = torch.randn(2, 4, 2, generator=torch.Generator().manual_seed(7))[0]
    y = r + 0.9 * (not terminated) * agent.target_q(z_next, model.pi(z_next, eps)).amin(0)
    za = torch.cat([z, a], -1)
    ends = model.termination(model.dynamics(za)).sigmoid()
    expected = {
        "consistency_loss": (model.dynamics(za) - z_next).square().mean(),
        "reward_loss": -(two_hot(r) * model.reward(za).log_softmax(-1)).sum(-1).mean(),
        "q_loss": -(two_hot(y) * model.q.logits(z, a).log_softmax(-1)).sum(-1).mean(),
        "termination_loss": -(ends if terminated else 1 - ends).log().mean(),
    }
    found = agent.held_out_losses(b, step=0, seed=7)
    assert {k: found[k] for k in expected} == pytest.approx(
        {k: x.item() for k, x in expected.items()}, rel=1e-4
    )
    total = sum(w * found[k] for w, k in zip((20, 0.5, 0.1, 1), expected, strict=True))
    assert found["loss"] == pytest.approx(total, rel=1e-5)


@torch.no_grad()
def test_the_policy_maximises_scaled_value_and_entropy():
    agent, z = make(loss={"entropy": 0.1}), torch.rand(3, 4, 8)
    agent.q_scale.fill_(4)
    loss, eps = policy_loss(agent, z, seed=3)
    mean, x = agent.model.policy(z).chunk(2, -1)
    normal = torch.distributions.Normal(mean, (-10 + 6 * (x.tanh() + 1)).exp().double())
    drawn = mean + normal.scale * eps
    q = agent.model.q(z, drawn.tanh().float()).mean(0)
    gain = (q / 4 - 0.1 * 2 * normal.log_prob(drawn).sum(-1)).mean(1)
    expected = -(gain[0] + gain[1] / 2 + gain[2] / 4) / 3
    assert loss == pytest.approx(expected.item(), rel=1e-4)


def test_dropout_is_in_updates_alone_and_the_encoder_learns_more_slowly():
    agent, z, a = make(lr=0.01), torch.rand(500, 8), torch.rand(500, 2)
    wide = batch(action=torch.rand(2, 250, 2))
    assert agent.draw(wide, 0, 0, training=False).model.kept is None
    kept = agent.draw(wide, 0, 0, training=True).model.kept
    assert kept.float().mean() == pytest.approx(0.99, abs=0.003)
    assert (agent.model.q(z, a) != agent.model.q(z, a, kept)).float().mean() > 1 - 0.99**16
    before = everything(agent)["model"]
    agent.update(batch(), step=0, seed=0)
    moved = {k: (x - before[k]).abs().max().item() for k, x in agent.model.state_dict().items()}
    assert moved["encoder.parts.state.0.weight"] == pytest.approx(0.003, rel=0.01)
    assert moved["dynamics.0.weight"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
def test_an_update_that_is_not_finite_changes_nothing(reward):
    agent, b = make(), batch()
    before = everything(agent)
    assert updated(agent, b._replace(reward=b.reward + reward), step=0, seed=0) == (None, {})
    assert_identical(everything(agent), before)


@torch.no_grad()
def test_a_plan_averages_its_pair_and_counts_nothing_after_a_termination():
    agent, z, actions = make(planner={"uncertainty": 0}), torch.rand(1, 8), torch.rand(1, 1, 5, 2)
    model, eps = agent.model, torch.randn(1, 5, 2)
    z_next, reward = model.next(z.expand(5, -1), actions[0, 0])
    value = model.q(z_next, model.pi(z_next, eps[0])).mean(0)
    for bias, expected in ((-99, reward + 0.9 * value), (99, reward)):
        model.termination[-1].bias.fill_(bias)
        score = planner.score(model, agent.config, z, actions, eps, torch.tensor([[0, 1]]))
        torch.testing.assert_close(score[0], expected)


@pytest.mark.integration
def test_it_pretrains_fine_tunes_and_resumes_exactly():
    settings = TWO | {"dataset.path": record("demos"), "offline_steps": 12, "eval_episodes": 1}
    settings |= {"steps": 70, "eval_every": 50}
    whole = rlplatform.run(TINY, name="whole", **settings)
    rlplatform.run(TINY, **settings | {"steps": 38})
    assert_same_run(rlplatform.run(TINY, **settings), whole)
    assert {"train/termination_loss", "train/q_scale", "train/entropy"} < rows(whole)[-1].keys()


@pytest.mark.integration
def test_it_exports_with_a_trust_region(call):
    settings = {"dataset.path": record("set"), "offline_steps": 10, "planner.trust_region": 1}
    settings |= {"planner.smoothing": 0.5}
    run = rlplatform.run(TINY, steps=0, horizon=1, **TWO | settings).run
    assert call("export", run, "--onnx")[0] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [(TWO | {"model.latent": 50}, "groups of 8. Use 56"), ({"model.termination": True}, "absorb")],
)
def test_networks_that_do_not_fit_the_variant_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(TINY, settings)
