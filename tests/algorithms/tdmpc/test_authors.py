"""TD-MPC2 against its authors' code, and importing the checkpoints that their code writes."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

import rlplatform
from rlplatform.algorithms.tdmpc import planner, published, scorer
from rlplatform.algorithms.tdmpc.batch import Draws, LossDraws
from rlplatform.envs.spaces import describe_spaces
from rlplatform.experiment.request import resolve
from rlplatform.rl.agent import Batch
from rlplatform.tdmpc import TDMPC, TDMPC2Agent
from tests.helpers import rows

FILES = Path(__file__).with_name("authors")
THEIRS = torch.load(FILES / "results.pt", weights_only=True)
WITHIN = {"atol": 1e-4, "rtol": 0}
PLANNER = {"iterations": 3, "samples": 34, "policy_samples": 6, "elites": 8}
QUIET = ["runtime=local", "tracking.uri=off", "eval_video=false", "name=imported"]


class Walker(gym.Env):
    """It has only the shapes of DMControl's."""

    observation_space, action_space = Box(-9, 9, (24,)), Box(-1, 1, (6,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return self.np_random.normal(size=24).astype("f"), 1.0, False, False, {}


WALKER = [f"env.id={__name__}:Walker", "env.max_episode_steps=10"]


def policy_from(file):
    weights = published.read_checkpoint(FILES / file)
    settings = {"env.id": "a", "model.dropout": 0.2, "batch_size": 8, "planner": PLANNER}
    config = resolve({"preset": "tdmpc2"} | published.settings_for(weights), settings).config
    spaces = describe_spaces(Walker.observation_space, Walker.action_space, "a")
    policy = TDMPC.make_policy(config, spaces)
    published.load_into(policy.model, weights, spaces, ["observation"])
    return policy


def noise_of(plan, config):
    """Their draws, as our row of noise. They put the policy's sequences first, and we last."""
    (H, P), drawn = (config.horizon, config.planner.policy_samples), plan["randn"]
    pair = torch.zeros(3, 3).scatter(1, torch.stack(plan["randperm"])[:, :2], 1)
    (weights,), (elite,) = plan["weights"], plan["elite"]
    uniform = weights.cumsum(0)[elite] - weights[elite] / 2
    parts = {
        "policy": torch.stack(plan["randn_like"][:H]),
        "samples": torch.stack(drawn[:3]),
        "last_action": torch.stack(plan["randn_like"][H:]).roll(-P, 1),
        "pair": pair,
        "elite": math.sqrt(2) * torch.erfinv(2 * uniform - 1),
        "explore": drawn[3] if len(drawn) > 3 else torch.zeros(6),
    }
    return torch.cat([parts[key].flatten() for key in planner.noise_shapes(config, H, 6)])[None]


@pytest.mark.parametrize("smallest", [0, 10**9], ids=["fast scorer", "plain scorer"])
def test_two_plans_in_a_row_are_theirs(smallest, monkeypatch):
    monkeypatch.setattr(scorer, "SMALLEST", smallest)
    policy = policy_from("today.pt")
    state = torch.zeros(1, policy.state_size)
    for explore, plan in enumerate(THEIRS["plans"]):
        noise, seen = noise_of(plan, policy.config), {"state": plan["state"][None]}
        action, state, _ = policy.decide(seen, state, noise, bool(explore))
        assert_close(action[0], plan["action"], **WITHIN)
        assert_close(state[0, :18], plan["mean"].flatten(), **WITHIN)


@pytest.mark.parametrize("through_onednn", [False, True])
def test_an_update_gives_their_losses_and_their_weights(through_onednn, monkeypatch, request):
    products = request.getfixturevalue("onednn_products") if through_onednn else []
    policy, theirs = policy_from("today.pt"), THEIRS["update"]
    agent, yes = TDMPC2Agent(policy.config, policy), torch.ones(3, 8, dtype=torch.bool)
    masks = (x.flatten(0, 1).expand(agent.model.q.members, -1, -1) for x in theirs["kept"])
    each = zip(theirs["randn_like"], theirs["randperm"], masks, strict=True)
    losses = [LossDraws(eps, order[:2], kept) for eps, order, kept in each]
    monkeypatch.setattr(agent, "draw", lambda *_: Draws(None, {}, *losses))
    steps = theirs["actions"], theirs["rewards"][..., 0], ~yes, yes, torch.ones(8)
    ours = agent.update(Batch({"state": theirs["states"]}, *steps), 0, 0).read_metrics()

    means = {"consistency_loss": "consistency_loss", "reward_loss": "reward_loss"}
    means |= {"value_loss": "q_loss", "total_loss": "loss"}  # Ours are sums over the horizon.
    found = {name: ours[key] / 3 for name, key in means.items()}
    found |= {"grad_norm": ours["grad_norm"], "pi_scale": ours["q_scale"]}
    found |= {"pi_loss": ours["policy_loss"], "pi_grad_norm": ours["policy_grad_norm"]}
    assert found == pytest.approx({key: theirs["metrics"][key] for key in found}, abs=1e-4)
    # A first step of Adam moves a weight by 3e-4, so 1e-4 would let wrong gradients pass.
    assert_close(policy.state_dict(), policy_from("updated.pt").state_dict(), atol=1e-5, rtol=0)
    assert bool(products) == through_onednn


def imported(call, file, *settings):
    status, out, err = call("import", FILES / file, *QUIET, *settings, "--json")
    assert status == 0, err
    return json.loads(out)["run"]


@pytest.mark.parametrize("file", ["today.pt", "published.pt"])
def test_an_imported_checkpoint_gives_their_policys_actions(file, call):
    policy = rlplatform.load(imported(call, file, *WALKER), planner={"enabled": False})
    assert_close(policy(THEIRS["policy"]["states"])[0], THEIRS["policy"]["actions"], **WITHIN)
    assert (policy.action_repeat, policy.config.discount) == (2, 0.95)


def test_one_task_of_a_many_task_checkpoint_gives_their_actions_and_values(call):
    run = imported(call, "many-tasks.pt", "env.id=Pendulum-v1", "--task", 1)
    policy, theirs = rlplatform.load(run, planner={"enabled": False}), THEIRS["many-tasks"]
    assert_close(policy(theirs["states"])[0], 2 * theirs["actions"][:, :1], **WITHIN)
    z, _ = policy.model.next(policy.model.encode({"state": theirs["states"]}), theirs["taken"])
    assert_close(policy.model.q(z, theirs["taken"]).mean(0), theirs["q"][:, 0], **WITHIN)


@pytest.mark.integration
def test_dmcontrols_state_is_read_in_the_simulators_order(call):
    suite = pytest.importorskip("dm_control.suite")
    run = imported(call, "today.pt", "env.id=dm_control/walker-walk-v0")
    spec, start, observation = suite.load("walker", "walk").observation_spec(), 0, {}
    assert list(spec) != sorted(spec)
    for name, array in spec.items():
        stop = start + math.prod(array.shape)
        observation[name] = THEIRS["policy"]["states"][:, start:stop].reshape(-1, *array.shape)
        start = stop
    policy = rlplatform.load(run, planner={"enabled": False})
    assert_close(policy(observation)[0].float(), THEIRS["policy"]["actions"], **WITHIN)


def test_an_imported_run_is_evaluated_and_fine_tuned_without_the_file(call, tmp_path):
    (copy := tmp_path / "copy.pt").write_bytes((FILES / "published.pt").read_bytes())
    small = [f"planner.{key}={value}" for key, value in PLANNER.items()]
    run = imported(call, copy, *WALKER, *small, "warmup_steps=10", "batch_size=4")
    copy.unlink()
    before = rlplatform.load(run).model.reward[0].weight
    assert (
        json.loads(call("eval", run, "--episodes", 1, "--json")[1])["metrics"]["eval/return"] == 10
    )
    assert call("resume", run, "steps=20", "eval_episodes=1")[0] == 0
    assert rows(run)[0]["eval/return"] == 10
    assert rows(run)[-1]["total/updates"] == 10
    assert 0 < (rlplatform.load(run, "last").model.reward[0].weight - before).abs().max() < 0.01


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("was run"),)


def changed(**tensors):
    weights = torch.load(FILES / "published.pt", weights_only=True)["model"]
    return {"model": weights | {key.replace("__", "."): x for key, x in tensors.items()}}


@pytest.mark.parametrize(
    ("saved", "words", "message"),
    [
        ({"model": Trap()}, WALKER, "holds more than weights"),
        (b"<html>Not found</html>", WALKER, "is damaged"),
        ([1, 2], WALKER, "not a checkpoint of TD-MPC2"),
        (changed(_pi__0__bias=torch.full((16,), np.nan)), WALKER, "NaN"),
        (changed(_reward__2__bias=torch.zeros(51)), WALKER, "_reward.2.bias"),
        ("missing.pt", WALKER, "Cannot read"),
        ("today.pt", [], "env.id is not set"),
        ("today.pt", ["env.id=Pendulum-v1"], "a state of 24 numbers and has 6 action"),
        ("today.pt", [*WALKER, "model.hidden=8"], "follows from the checkpoint"),
        ("today.pt", [*WALKER, "--task", 0], "this is not one"),
        ("many-tasks.pt", WALKER, "--task N, from 0 to 1"),
        ("many-tasks.pt", [*WALKER, "--task", 1], "has 1 action(s), and the environment has 6"),
    ],
)
def test_what_cannot_be_imported_is_refused_and_leaves_nothing(saved, words, message, call):
    file = FILES / saved if isinstance(saved, str) else Path("file.pt")
    if isinstance(saved, bytes):
        file.write_bytes(saved)
    elif not isinstance(saved, str):
        torch.save(saved, file)
    status, _, err = call("import", file, *QUIET, *words)
    assert (status, message in err) == (2, True), err
    assert not (Path("runs").exists() or Path("was run").exists())


def test_an_import_never_replaces_a_run(call):
    imported(call, "today.pt", *WALKER)
    status, _, err = call("import", FILES / "updated.pt", *QUIET, *WALKER)
    assert (status, "is a run already" in err) == (2, True)
