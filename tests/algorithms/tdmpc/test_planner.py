import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlplatform.algorithms.tdmpc import planner
from rlplatform.envs.spaces import describe_spaces
from rlplatform.tdmpc import TDMPC
from tests.helpers import tdmpc_config

STATE = spaces.Box(-1, 1, (3,))


def make(observation=STATE, frames=1, **settings):
    torch.manual_seed(0)
    sizes = {"latent": 4, "hidden": 16, "q_count": 3, "frames": frames}
    settings = {"samples": 128, "policy_samples": 4, "elites": 8} | settings
    config = tdmpc_config(horizon=3, model=sizes, planner=settings)
    policy = TDMPC.make_policy(
        config, describe_spaces(observation, spaces.Box(-1, 1, (2,)), "Test-v0")
    )
    for parameter in policy.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return policy


def decide(policy, count=1, explore=False, seed=0):
    noise = torch.randn(count, policy.noise_size, generator=torch.Generator().manual_seed(seed))
    state = torch.zeros(count, policy.state_size)
    return policy.decide({"state": torch.zeros(count, 3)}, state, noise, explore)


def with_reward(policy, reward):
    """Replace the learned model's scores by a known function of the action."""
    policy.model.q.layers[-1].weight.data.zero_()
    policy.model.next = lambda z, a: (z, reward(a))
    return policy


def test_it_finds_the_best_action():
    best = torch.tensor([0.5, -0.25])
    policy = with_reward(make(iterations=12), lambda a: -20 * (a - best).square().sum(-1))
    torch.testing.assert_close(decide(policy, 4)[0], best.expand(4, 2), atol=0.12, rtol=0)


@pytest.mark.parametrize("broken", [float("nan"), float("inf")])
def test_a_broken_score_ranks_below_a_bad_one(broken):
    policy = with_reward(make(), lambda a: torch.where(a[..., 0] > 0, broken, -100.0))
    assert (decide(policy, 8)[0][:, 0] <= 0).all()


def test_planning_together_equals_planning_alone():
    policy = make(iterations=2)
    seen, state = torch.randn(3, 3), torch.rand(3, policy.state_size)
    noise = torch.randn(3, policy.noise_size)
    together = policy.decide({"state": seen}, state, noise, True)
    for i in range(3):
        alone = policy.decide({"state": seen[[i]]}, state[[i]], noise[[i]], True)
        torch.testing.assert_close(
            alone[:2], (together[0][[i]], together[1][[i]]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("enabled", [True, False])
def test_exploration_is_an_argument_and_not_a_mode(enabled):
    policy = make(enabled=enabled, policy_samples=0).eval()
    calm, exploring = decide(policy, 8)[0], decide(policy, 8, explore=True)[0]
    assert not torch.equal(calm, exploring)
    assert exploring.abs().max() <= 1


def test_without_the_planner_it_acts_from_the_policy():
    policy = make(enabled=False)
    mu = policy.model.policy(policy.model.encode({"state": torch.zeros(1, 3)}))
    torch.testing.assert_close(decide(policy)[0], mu)


def test_the_warm_start_shifts_pads_and_trims():
    previous = torch.tensor([1.0, 2, 3])[None, :, None]
    starts = [planner.warm_start(previous, horizon).flatten().tolist() for horizon in (1, 3, 5)]
    assert starts == [[2], [2, 3, 0], [2, 3, 0, 0, 0]]


def test_the_horizon_can_grow_in_mid_episode_and_travels_with_the_weights():
    policy, state = make(horizon="linear(1, 5, 100)"), None
    for step, horizon in ((0, 1), (60, 3), (100, 5)):
        policy.set_step(step)
        _, state = policy(torch.zeros(1, 3), state)
        assert state[0, :10].count_nonzero() == 2 * horizon
    twin = make(horizon="linear(1, 5, 100)")
    twin.load_state_dict(policy.state_dict())
    assert torch.equal(decide(twin)[0], decide(policy)[0])


def test_frames_are_stacked_oldest_first_as_replay_stacks_them():
    policy, stacks = make(spaces.Box(0, 255, (8, 8), np.uint8), frames=3, enabled=False), []
    encode = policy.model.encode
    policy.model.encode = lambda x: stacks.append(x["image0"][0, :, 0, 0].tolist()) or encode(x)
    for brightness in (1, 2, 3, 4):
        policy.act(np.full((8, 8), brightness, np.uint8))
    assert stacks == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_in_a_trust_region_it_finds_the_best_action_that_is_near_the_policys():
    torch.manual_seed(0)
    settings = {"iterations": 8, "trust_region": 2, "samples": 128, "elites": 8}
    config = tdmpc_config(
        horizon=2, model={"latent": 4, "hidden": 16}, planner=settings, dataset={"path": "set"}
    )
    policy = TDMPC.make_policy(config, describe_spaces(STATE, spaces.Box(-1, 1, (2,)), "Test-v0"))
    policy.model.trust_region_unit[:] = torch.tensor([0.05, 0.1])
    own = policy.model.mean_action(policy.model.encode({"state": torch.zeros(1, 3)})).detach()
    best = own + torch.tensor([0.5, -0.1])
    with_reward(policy, lambda a: -2000 * (a - best).square().sum(-1))
    expected = (own + torch.tensor([0.1, -0.1])).expand(4, 2)
    torch.testing.assert_close(decide(policy, 4)[0], expected, atol=0.03, rtol=0)
    assert ((decide(policy, 16, explore=True)[0] - own).abs() <= torch.tensor([0.101, 0.201])).all()


@pytest.mark.parametrize(("change", "share"), [(0, 0.5), (1 / 3, 0.25), (1, 0)])
def test_smoothing_gives_way_where_the_data_itself_jumps(change, share):
    picture = spaces.Box(0, 255, (8, 8), np.uint8)
    plain, smooth = (make(picture, enabled=False, smoothing=x) for x in (0, 0.5))
    smooth.model.trust_region_unit = torch.full((smooth.spaces.action_size,), float(change))
    seen = [np.full((8, 8), brightness, np.uint8) for brightness in (0, 255)]
    a, b = map(plain.act, seen)
    np.testing.assert_allclose(list(map(smooth.act, seen)), [a, b + share * (a - b)], atol=1e-6)


def test_smoothing_mixes_in_the_last_action_of_the_same_episode():
    picture = spaces.Box(0, 255, (8, 8), np.uint8)
    plain, smooth = (make(picture, frames=2, enabled=False, smoothing=x) for x in (0, 0.75))
    seen = [np.full((8, 8), brightness, np.uint8) for brightness in (0, 255, 90)]
    a, b, c = map(plain.act, seen)
    for _ in range(2):
        second = 0.75 * a + 0.25 * b
        expected = [a, second, 0.75 * second + 0.25 * c]
        np.testing.assert_allclose(list(map(smooth.act, seen)), expected, atol=1e-6)
        smooth.reset()
    assert abs(a - b).max() > 0.01
