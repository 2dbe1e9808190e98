"""The fast path of planning, against the readable one."""

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import rlplatform
from rlplatform.algorithms.tdmpc import planner, scorer
from rlplatform.envs.spaces import describe_spaces
from rlplatform.nn.frozen import Buffers, Frozen
from rlplatform.tdmpc import TDMPC
from tests.helpers import TINY, assert_same_run, tdmpc_config

KINDS = {
    "fowm": {},
    "wide enough to pack": {"model.hidden": 256},
    "original": {"variant": "original", "model.layer_norm": False, "planner.uncertainty": 0},
    "tdmpc2": {"variant": "tdmpc2", "model.termination": True, "planner.uncertainty": 0},
    "cautious tdmpc2": {"variant": "tdmpc2", "planner.policy_samples": 0},
}
LARGE = {"model.hidden": 128, "planner.samples": 128}


def make(**settings):
    torch.manual_seed(0)
    sizes = LARGE | {"model.latent": 8, "planner.policy_samples": 5, "planner.iterations": 2}
    config = tdmpc_config(horizon=3, **sizes | settings)
    policy = TDMPC.make_policy(
        config, describe_spaces(Box(-1, 1, (3,)), Box(-1, 1, (2,)), "Test-v0")
    )
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return policy


def rounds(policy):
    """Two rounds' arguments for three environments, with the same sequences from the policy."""
    count = 128 + policy.config.planner.policy_samples
    z, actions = torch.rand(3, 8), torch.rand(3, 3, count, 2)
    for _ in range(2):
        actions = torch.cat([torch.rand(3, 3, 128, 2), actions[:, :, 128:]], 2)
        yield z, actions, torch.randn(3, count, 2), torch.rand(3, 5).topk(2).indices


@torch.no_grad()
@pytest.mark.parametrize("activation", [nn.Mish, nn.Tanh, nn.ELU, nn.ReLU])
def test_a_frozen_stack_equals_its_source_over_the_whole_range(activation):
    stack = nn.Sequential(nn.Linear(1, 1), activation(), nn.Linear(1, 1), activation())
    x = torch.cat([torch.linspace(-200, 200, 4001), torch.tensor([torch.nan])])[:, None]
    frozen = Frozen(stack, Buffers(), int8=False)
    torch.testing.assert_close(frozen(x), stack(x), atol=1e-5, rtol=1e-5, equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_it_scores_as_the_readable_planner_does(kind):
    policy = make(**KINDS[kind])
    fast = scorer.Scorer(policy.model, policy.config, int8=False)
    for arguments in rounds(policy):
        expected = planner.score(policy.model, policy.config, *arguments)
        torch.testing.assert_close(fast(*arguments), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_in_int8_it_ranks_nearly_alike_and_follows_the_weights():
    policy = make()
    for _ in range(2):
        arguments = next(rounds(policy))
        exact = planner.score(policy.model, policy.config, *arguments)
        rough = scorer.Scorer(policy.model, policy.config, int8=True)(*arguments)
        assert not torch.allclose(rough, exact, atol=1e-4)
        assert torch.stack([rough[0], exact[0]]).corrcoef()[0, 1] > 0.95
        for parameter in policy.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)


def test_int8_says_when_it_has_nothing_to_work_on(caplog):
    assert not make(**{"planner.int8": True, "model.hidden": 32})._scorer(torch.ones(1))
    assert "planner.int8 has no effect" in caplog.text


def test_a_large_plan_takes_the_fast_path_and_picks_the_same_action(monkeypatch):
    policy, observation = make(), torch.rand(2, 3)
    assert policy._scorer(observation)
    torch.manual_seed(1)
    fast = policy(observation)
    monkeypatch.setattr(scorer, "SMALLEST", 10**9)
    torch.manual_seed(1)
    torch.testing.assert_close(fast, policy(observation), atol=1e-4, rtol=0)


def test_many_small_plans_take_the_fast_path_together(monkeypatch):
    policy, observation = make(**{"model.hidden": 16}), torch.rand(scorer.TOGETHER + 1, 3)
    assert policy._scorer(observation) and not policy._scorer(observation[:1])
    torch.manual_seed(1)
    fast = policy(observation)
    monkeypatch.setattr(scorer, "SMALLEST", 10**9)
    torch.manual_seed(1)
    torch.testing.assert_close(fast, policy(observation), atol=1e-4, rtol=0)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.integration
def test_with_it_a_run_resumes_exactly(int8):
    settings = LARGE | {"model.hidden": 256, "planner.int8": int8, "eval_episodes": 1}
    settings |= {"horizon": 1, "steps": 70, "eval_every": 40, "env.action_repeat": 4}
    whole = rlplatform.run(TINY, name="whole", **settings)
    rlplatform.run(TINY, **settings | {"steps": 40})
    result = rlplatform.run(TINY, **settings)
    assert result.resumed_from < result.step
    assert_same_run(result, whole)


@torch.no_grad()
def test_an_export_is_checked_against_the_plain_planner_in_float32():
    fast = make(**{"planner.int8": True, "compile": True, "precision": "bf16"})
    found, observation = [], torch.rand(2, 3)
    for policy in (fast._exported_call().source, make()):
        torch.manual_seed(1)
        found.append(policy(observation))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)
