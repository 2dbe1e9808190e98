"""What TD-MPC's networks and planner make of the task. The tasks are synthetic."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rlplatform
from rlplatform import tdmpc
from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.experiment import AGENTS
from rlplatform.algorithms.tdmpc.scorer import Scorer
from rlplatform.core.spaces import Input, Spaces, Task
from rlplatform.experiment.request import resolve
from rlplatform.rl.agent import Batch
from rlplatform.rl.tasks import shared_spaces
from tests.helpers import rows
from tests.rl.task_samples import TWO, task, train


def of_sizes(states, actions, decisions, index):
    inputs = (Input((), "state", (states,), "float32"),)
    spaces = Spaces(inputs, (actions,), "float32", (-1.0,) * actions, (1.0,) * actions)
    return Task(str(index), spaces, 1, decisions, index)


TASKS = [of_sizes(2, 1, 10, 0), of_sizes(4, 3, 500, 1), of_sizes(1, 2, None, 2)]
MASKS = torch.tensor([[1.0, 0, 0], [1, 1, 1], [1, 1, 0]])


def build(variant="tdmpc2", tasks=TASKS, **overrides):
    """A policy with random weights, and a prepared observation of each task."""
    torch.manual_seed(0)
    config = resolve(TWO, {"variant": variant, "discount": "auto"} | overrides).config
    policy = tdmpc.TDMPC.make_policy(config, shared_spaces(tasks, None))
    for parameter in policy.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    shapes = [each.spaces.inputs[0].shape for each in tasks]
    states = [policy.prepare(torch.ones(1, *x), i)["state"] for i, x in enumerate(shapes)]
    return policy, {"state": torch.cat(states)}


def decide(policy, observation, explore=True):
    noise = torch.randn(3, policy.noise_size, generator=torch.Generator().manual_seed(0))
    return policy.decide(observation, torch.zeros(3, policy.state_size), noise, explore).action


@pytest.mark.parametrize("variant", AGENTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"planner.enabled": False},
        {"planner.trust_region": 1, "planner.smoothing": 0.5, "init_from": "any"},
        {"precision": "bf16"},
        {"planner.int8": True, "model.hidden": 256},
    ],
    ids=["plain", "no plan", "trust region", "bf16", "int8"],
)
def test_only_the_actions_that_a_task_has_are_ever_nonzero(variant, settings):
    policy, observation = build(variant, **settings)
    assert torch.equal(policy.action_mask(observation["state"]), MASKS)
    for explore in (False, True):
        action = decide(policy, observation, explore)
        assert action.isfinite().all() and torch.equal(action != 0, MASKS.bool())


def test_padded_actions_do_not_count_in_the_entropy():
    policy, observation = build()
    z, eps = policy.model.encode(observation), torch.randn(3, 3)
    log_std = -10 + 6 * (policy.model.policy(z)[:, 3:].tanh() + 1)
    each = torch.distributions.Normal(0, log_std.exp()).log_prob(log_std.exp() * eps)
    expected = torch.stack([each[0, :1].sum(), each[1].sum(), each[2, :2].sum()])
    assert_close(policy.model.sample(z, eps)[1], expected)


@pytest.mark.parametrize(("setting", "gammas"), [("auto", [0.95, 0.99, 0.995]), (0.5, [0.5] * 3)])
def test_targets_and_plans_use_each_tasks_own_discount(setting, gammas, monkeypatch):
    policy, observation = build(discount=setting)
    model, gamma, z = policy.model, torch.tensor(gammas), policy.model.encode(observation)
    ones = torch.ones(1, 3)
    batch = Batch({}, ones, ones, torch.zeros(1, 3, dtype=torch.bool), ones, ones)
    target = tdmpc.TDMPC2Agent(policy.config, policy)._td_target(batch, z[None], 10 * ones)
    assert_close(target[0], 1 + 10 * gamma)

    monkeypatch.setattr(model, "next", lambda z, a: (model.next_latent(torch.cat([z, a], -1)), 1))
    G = planner.roll_out(model, policy.config, z, torch.zeros(3, 3, 1, 3)).G
    assert_close(G[:, 0], 1 + gamma + gamma**2)


def test_embeddings_stay_within_norm_1_and_are_trained():
    policy, observation = build()
    embeddings = policy.model.tasks.embeddings
    embeddings.data = torch.tensor([[30.0, 40, 0, 0], [0.3, 0, 0, 0], [0, 0, 0, 0]])
    z = policy.model.encode(observation)
    assert_close(z[:, 8:12].norm(dim=1), torch.tensor([1, 0.3, 0]))
    z[:, :8].square().sum().backward()
    assert embeddings.grad.isfinite().all() and embeddings.grad.any(1).all()


@pytest.mark.parametrize("variant", AGENTS)
def test_the_fast_scorer_agrees_with_the_readable_one(variant):
    policy, observation = build(variant)
    model, config, pair = policy.model, policy.config, torch.tensor([[0, 2]] * 3)
    with torch.no_grad():
        inputs = model.encode(observation), torch.randn(3, 2, 10, 3), torch.randn(3, 10, 3), pair
        fast, readable = (
            Scorer(model, config, False)(*inputs),
            planner.score(model, config, *inputs),
        )
    assert_close(fast, readable, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", AGENTS)
def test_every_head_computes_the_same_after_growing_for_a_larger_task(variant):
    settings = {"model.termination": variant == "tdmpc2"}
    tasks = [TASKS[0], of_sizes(6, 3, 500, 1), TASKS[2]]  # as many states as μ and log σ have
    old, seen = build(variant, tasks, **settings)
    new, padded = build(variant, [*tasks, of_sizes(10, 5, 10, 3)], **settings)
    new.load_state_dict(new.adapt_weights(old.state_dict(), old.spaces))

    def outputs(model, state):
        z = model.encode({"state": state[:3]})
        a = model.pi(z, torch.ones(3, model.action_size))
        following, reward = model.next(z, a)
        return a[:, :3], following[:, :8], reward, model.q(z, a), model.continues(z)

    assert_close(outputs(new.model, padded["state"]), outputs(old.model, seen["state"]))


@pytest.mark.integration
@pytest.mark.parametrize("variant", AGENTS)
def test_tasks_with_pictures_and_few_or_no_states_train_in_bf16(variant):
    tasks = [task("a", states=0, picture=16), task("b", states=2, actions=2, picture=32)]
    settings = {"variant": variant, "precision": "bf16", "model.frames": 2, "model.image_size": 16}
    last = rows(train("seen", tasks, steps=24, **settings).run)[-1]
    assert last["total/updates"] and not last["total/skipped_updates"]


@pytest.mark.integration
def test_compiled_updates_and_plans_equal_the_plain_ones(graphs):
    settings = {"variant": "tdmpc2", "steps": 24, "discount": "auto"}
    plain, compiled = (train(str(x), compile=x, **settings).run for x in (False, True))
    assert graphs
    for key in ("train/loss", "eval/return"):
        assert rows(compiled)[-1][key] == pytest.approx(rows(plain)[-1][key], rel=1e-3)


class DecoderAgent(tdmpc.FOWMAgent):
    """As in the guide to many tasks."""

    @classmethod
    def make_model(cls, config, shapes, actions):
        model = super().make_model(config, shapes, actions)
        model.decoder = nn.Linear(config.model.latent + model.context_size, shapes["state"][0])
        return model

    def extra_losses(self, batch, latents):
        decoded = self.model.decoder(latents[:-1])
        error = (decoded - batch.observations["state"][:-1, :, : decoded.shape[-1]]).square()
        return {"decoder": (error.mean(-1) * batch.mask).mean()}


class Decoder(tdmpc.TDMPC):
    Agent = DecoderAgent


@pytest.mark.integration
def test_a_subclass_can_size_a_head_that_then_grows_with_the_rest():
    settings = {"experiment": Decoder, "eval_episodes": 0}
    first = train("first", steps=24, **settings).run
    assert rows(first)[-1]["train/decoder_loss"] > 0
    grown = train(
        "grown", [task("wide", states=5, actions=3)], steps=0, init_from=first, **settings
    )
    assert rlplatform.load(grown).model.decoder.weight.shape == (5, 8 + 4 + 3 + 1)
