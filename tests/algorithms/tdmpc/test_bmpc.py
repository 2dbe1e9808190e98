"""BMPC's losses against hand arithmetic, and the experts that it keeps in replay."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import rlplatform
from rlplatform.algorithms.tdmpc.agent import ModelLoss
from rlplatform.algorithms.tdmpc.bmpc_model import no_action
from rlplatform.nn.learners import Learners
from rlplatform.nn.two_hot import cross_entropy
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.tdmpc.test_agent import FIRST_ONLY, agent_for, batch, everything, updated
from tests.helpers import TINY, assert_identical, assert_same_run, record, rows, tdmpc_config

BMPC = {"variant": "bmpc", "reanalysis": {"every": 3, "windows": 2}, "eval_episodes": 1}


def make(**settings):
    torch.manual_seed(0)
    sizes = {"latent": 8, "hidden": 16, "q_count": 2, "termination": True}
    planner = {"samples": 16, "policy_samples": 4, "elites": 4, "iterations": 2}
    config = tdmpc_config(**BMPC | settings, horizon=2, batch_size=4, model=sizes, planner=planner)
    return agent_for(config, Box(-1, 1, (3,)), shake=0.2)


def taught(**changes):
    return batch(**changes)._replace(extras={"expert": torch.randn(2, 4, 2, 2) / 2})


@pytest.mark.parametrize(("bias", "goes_on"), [(-99, 1), (99, 0)])
@torch.no_grad()
def test_the_values_target_comes_from_the_model_and_not_from_the_stored_reward(bias, goes_on):
    agent, b = make(), taught(mask=FIRST_ONLY)
    model, z = agent.model, agent.model.encode(b.observations)[0]
    model.termination[-1].bias.fill_(bias)
    for parameter in agent.target_q.parameters():
        parameter.mul_(1.1)
    imagined, reward = model.next(z, model.pi(z, agent.draw(b, 0, 7, False).model.eps[0]))
    y = reward + 0.9 * goes_on * agent.target_q(imagined, no_action(z)).mean(0)
    expected = cross_entropy(model.q.logits(z, no_action(z)), y).mean().item()
    for each in (b, b._replace(reward=b.reward + 5)):
        assert agent.held_out_losses(each, 0, 7)["q_loss"] == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_the_policy_minimises_its_scaled_divergence_from_the_expert():
    agent, z, b = make(loss={"entropy": 0.1}), torch.rand(3, 4, 8), taught()
    agent.q_scale.fill_(4)
    draws = agent.draw(b, 0, 3, training=False)
    mean, x = agent.model.policy(z[:2]).chunk(2, -1)
    policy = Normal(mean.tanh(), (-3 + 2 * (x.tanh() + 1)).exp())
    expert = Normal(b.extras["expert"][:, :, 0], b.extras["expert"][:, :, 1].exp())
    entropy = -policy.log_prob(policy.mean + policy.scale * draws.policy.eps[:2]).sum(-1)
    each = (kl_divergence(policy, expert).mean(-1) / 4 - 0.1 * 2 * entropy).mean(1)
    loss, _ = agent.policy_loss(ModelLoss(None, z, None, {}), b, draws)
    assert loss == pytest.approx((each[0] + each[1] / 2).item() / 2, rel=1e-5)


def test_with_a_dataset_an_action_that_has_no_expert_stands_in_for_it():
    b = taught()
    b.extras["expert"][:, 0] = 0
    mean, log_std = make(dataset={"path": "demos"})._experts(b)
    assert torch.equal(mean[:, 0], b.action[:, 0]) and (log_std[:, 0] == -1).all()
    assert torch.equal(torch.stack([mean, log_std], 2)[:, 1:], b.extras["expert"][:, 1:])
    assert not torch.stack(make()._experts(b))[:, :, 0].any()


def test_training_without_the_planner_is_warned_of(call):
    assert (
        "which is off" in call("run", TINY, "variant=bmpc", "planner.enabled=false", "steps=0")[2]
    )


def test_with_policy_value_the_policy_climbs_the_models_value():
    def value_after(weight):
        agent, b = make(loss={"policy_value": weight}, lr=3e-3), taught()
        z, draws = torch.rand(3, 4, 8), agent.draw(b, 0, 0, training=False)
        for _ in range(40):
            loss, _ = agent.policy_loss(ModelLoss(None, z, None, {}), b, draws)
            agent.policy_optimizer.minimise(loss, 20)
        action = agent.model.pi(z[0], draws.policy.eps[0])
        return agent._backup(agent.model.q, z[0], action, draws.policy.pair).mean()

    assert value_after(1000) > value_after(0) + 0.01


def test_the_expert_is_the_action_before_its_noise_with_the_planners_deviation():
    policy, seen = make().policy, {"state": torch.randn(5, 3)}
    state, noise = torch.zeros(5, policy.state_size), torch.randn(5, policy.noise_size)
    plain, noisy = (policy.decide(seen, state, noise, explore) for explore in (False, True))
    mean, log_std = noisy.extras["expert"].unbind(1)
    assert_close(mean, plain.action)
    assert_close(noisy.action, (mean + log_std.exp() * noise[:, -2:]).clamp(-1, 1))


def test_the_policy_sits_out_the_updates_of_the_warm_up():
    agent = make(warmup_steps=6, utd=0.5)
    for agent.updates in range(4):
        before = everything(agent)
        update = agent.update(taught(), 6, 0)
        moved = not torch.equal(before["model"]["policy.0.weight"], agent.model.policy[0].weight)
        assert (moved, "kl" in update.read_metrics()) == (agent.updates == 3,) * 2
        assert not update.extras and not torch.equal(
            before["model"]["reward.0.weight"], agent.model.reward[0].weight
        )


def test_reanalysis_renews_the_first_windows_in_the_batch_and_for_replay():
    agent, other, b = make(), make(reanalysis={"windows": 0}), taught()
    agent.updates = other.updates = 2
    fresh = agent.update(b, 0, 5).extras["expert"]
    assert fresh[:, :2].isfinite().all() and fresh[:, 2:].isnan().all()
    renewed = torch.cat([fresh[:, :2], b.extras["expert"][:, 2:]], 1)
    other.update(b._replace(extras={"expert": renewed}), 0, 5)
    assert_identical(everything(agent), everything(other))


def test_learners_share_the_windows_that_are_reanalysed():
    agent, b, shares = make(reanalysis={"windows": 3}), taught(), []
    whole = agent._reanalyse(b, 0, 1)
    for agent.learners in (Learners(0, 2), Learners(1, 2)):
        states, action = (agent.learners.share(x, 1) for x in (b.observations["state"], b.action))
        shares.append(agent._reanalyse(batch(observations={"state": states}, action=action), 0, 1))
    assert_close(torch.cat(shares, 1), whole, equal_nan=True)


@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
def test_an_update_that_is_not_finite_changes_nothing(reward):
    agent, b = make(), taught()
    before = everything(agent)
    assert updated(agent, b._replace(reward=b.reward + reward)) == (None, {})
    assert_identical(everything(agent), before)


def test_random_actions_have_a_standard_normal_for_an_expert_until_they_are_reanalysed():
    def planned(name, windows):
        settings = BMPC | {"reanalysis": {"every": 1, "windows": windows}, "steps": 60}
        run = rlplatform.run(TINY, name=name, **settings, **{"replay.capacity": 200})
        experts = checkpoint_manager.last(Store.open(run)).read("replay")["extra/expert"]
        assert np.isfinite(experts).all()
        return experts.any((1, 2))

    lazy = planned("never", 0)
    assert not lazy[:30].any() and lazy[-10:].all()
    assert planned("always", 4)[:30].sum() > 10


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["online", "dataset", "pixels", "tasks"])
def test_it_resumes_exactly(kind):
    settings = BMPC | {"steps": 80, "eval_every": 50, "loss.policy_value": 1}
    if kind == "dataset":
        settings |= {"dataset.path": record("demos"), "offline_steps": 9, "planner.trust_region": 1}
    elif kind == "pixels":
        camera = [{"id": "examples.reach:Camera", "kwargs": {"size": 16}}]
        settings |= {"env.wrappers": camera, "model.frames": 2}
    elif kind == "tasks":
        tasks = ["Pendulum-v1", "examples.reach:Reach-v0"]
        settings |= {"env.id": None, "env.kwargs": None, "env.tasks": tasks, "round_length": 10}
    whole = rlplatform.run(TINY, name="whole", **settings)
    rlplatform.run(TINY, **settings | {"steps": 50})
    assert_same_run(rlplatform.run(TINY, **settings), whole)
    assert "train/kl" in rows(whole)[-1]


@pytest.mark.learning
def test_the_policy_alone_learns_to_swing_the_pendulum_up(call):
    quick = {"runtime": "local", "tracking.uri": "off", "compile": False, "eval_episodes": 0}
    run = rlplatform.run("bmpc-small", **quick, steps=8000, env={"id": "Pendulum-v1"})
    out = call("eval", run.run, "--episodes", 40, "planner.enabled=false", "eval_video=false")[1]
    assert float(out.split("eval/return: ")[1].split()[0]) > -300  # Random actions give -1200.
