"""An agent written against the public names alone gets all that a built-in one has."""

import ast
import itertools
import json
import re
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlplatform
from examples.td3 import TD3, TD3Agent, TD3Policy
from rlplatform import InputError, rl, tdmpc
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import ROOT, assert_same_run, record, rows, summary

EXAMPLE = str(ROOT / "examples/td3.yaml")
QUIET = {"runtime": "local", "device": "cpu", "tracking.uri": "off", "eval_video": False}
SMALL = QUIET | {
    "name": "td3",
    "env": {"id": "examples.reach:Reach-v0", "kwargs": {"radius": 0.4}, "max_episode_steps": 20},
    **{"steps": 100, "warmup_steps": 30, "hidden": 8, "batch_size": 8, "replay.capacity": 64},
    **{"log_every": 10, "eval_every": 1000, "eval_episodes": 2},
}


def train(**overrides):
    return rlplatform.run(EXAMPLE, **SMALL | overrides)


def last(run):
    return checkpoint_manager.last(Store.open(run))


def stop_at(monkeypatch, agent, updates, run):
    """Call `run` again after a Ctrl-C in each of these updates, until it ends."""
    update, calls = agent.update, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) in updates:
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(agent, "update", interrupted)
    for _ in updates:
        with pytest.raises(KeyboardInterrupt):
            run()
    return run()


@pytest.mark.parametrize(("name", "most"), [("td3", 120), ("extra_loss", 30)])
def test_the_examples_are_short_and_use_only_public_names(name, most):
    source = (ROOT / f"examples/{name}.py").read_text()
    assert len(source.splitlines()) < most
    public = {"rl": rl.__all__, "tdmpc": tdmpc.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlplatform"):
            assert node.module == "rlplatform"
            assert {each.name for each in node.names} <= {*rlplatform.__all__, *public}
        elif isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
            assert node.attr in public.get(getattr(node.value, "id", None), [node.attr])


@pytest.mark.parametrize("module", [rl, tdmpc])
def test_every_public_name_is_documented(module):
    page = (ROOT / "docs/reference/agents.md").read_text()
    for name in module.__all__:
        assert getattr(module, name).__name__ == name and f"`{name}" in page


def code_in(guide, language):
    page = (ROOT / f"docs/guides/{guide}.md").read_text()
    return "\n\n".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


def test_the_code_in_the_guides_works():
    assert code_in("change-tdmpc", "python") in (ROOT / "examples/extra_loss.py").read_text()
    Path("ddpg.py").write_text(code_in("add-an-agent", "python"))
    Path("ddpg.yaml").write_text(code_in("add-an-agent", "yaml"))
    assert rows(rlplatform.run("ddpg.yaml", **SMALL))[-1]["train/loss"] > 0


@pytest.mark.learning
def test_td3_swings_the_pendulum_up():
    policy = rlplatform.load(rlplatform.run(EXAMPLE, **QUIET))
    envs = gym.make_vec("Pendulum-v1", num_envs=100)
    observation, total = envs.reset(seed=1000)[0], 0
    for _ in range(200):
        observation, reward, *_ = envs.step(policy(observation)[0].numpy())
        total += reward.mean()
    assert total > -200  # Random actions give about -1200.


def test_stopped_in_either_phase_equals_uninterrupted(monkeypatch):
    settings = {"dataset.path": record("set"), "offline_steps": 25, "steps": 60}
    whole = train(name="whole", **settings)
    assert [row["phase"] for row in rows(whole) if "train/actor_loss" in row][-1] == "online"
    assert_same_run(stop_at(monkeypatch, TD3Agent, (7, 30, 70), lambda: train(**settings)), whole)


def test_a_new_learning_rate_reaches_the_restored_optimisers():
    first = train(steps=40)
    before, updates = last(first).read("agent"), rows(first)[-1]["total/updates"]
    result = train(lr=1e-12)
    after = last(result).read("agent")
    assert rows(result)[-1]["total/updates"] > updates + 20
    assert after["critic_optimizer"]["state"][0]["step"] == rows(result)[-1]["total/updates"]
    torch.testing.assert_close(after["critics"], before["critics"], atol=1e-8, rtol=0)


def test_with_no_environment_it_is_scored_on_held_out_actions():
    settings = {"dataset.path": record("set"), "offline_steps": 10, "env": {"id": None}}
    result = train(**settings)
    assert 0 < result.metrics["eval/action_error"] < 4
    assert summary(result)["metric"]["name"] == "eval/action_error"


def test_init_from_gives_the_policy_to_the_agents_target_too():
    source = train(name="source", steps=40)
    started = last(train(init_from=source, steps=0))
    actor = rlplatform.load(source).actor.state_dict()
    torch.testing.assert_close(started.read("agent")["target_actor"], dict(actor))


def test_it_records_a_dataset_and_repeats_actions(call):
    run = train(steps=40, **{"env.action_repeat": 2}).run
    assert rlplatform.load(run).action_repeat == 2
    status, out, _ = call("data", "record", run, "set", "--episodes", 3, "--json")
    assert (status, json.loads(out)["episodes"]) == (0, 3)


def test_compare_tells_its_methods_apart_by_what_matters(call):
    one, other = train(name="a", steps=40), train(name="b", steps=40, lr=0.1, eval_episodes=1)
    methods = json.loads(call("compare", one.run, other.run, "--json")[1])["methods"]
    assert sorted(each["method"] for each in methods) == ["lr=0.002", "lr=0.1"]


def test_it_refuses_images_before_anything_is_written():
    with pytest.raises(InputError, match="takes no images"):
        train(**{"env.camera": 16})
    assert not Path("runs").exists()


@pytest.mark.integration
def test_it_exports(call):
    run = train(steps=40).run
    assert call("export", run, "--out", "out")[0] == 0
    policy = rlplatform.load(run)
    observation, state = policy.example_inputs()
    observation = {key: torch.rand(x.shape) for key, x in observation.items()}
    found = torch.export.load("out/model.pt2").module()(observation, state)[0]
    torch.testing.assert_close(found, policy(observation)[0])


@pytest.mark.integration
def test_two_ray_actors_collect_what_two_local_collectors_do(ray):
    assert_same_run(train(workers=2, runtime="ray"), train(workers=2, name="local"))


@pytest.mark.integration
def test_it_is_swept(ray):
    base = SMALL | {"experiment": "examples.td3:TD3", "steps": 40}
    del base["name"]
    sweep = {"base": base, "space": {"lr": [1e-4, 1e-2]}, "budget.concurrency": 1}
    trials = rlplatform.tune(sweep).trials
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    assert trials[0]["score"] != trials[1]["score"]


class NotingPolicy(TD3Policy):
    """It stores the first two numbers of the state with each decision."""

    extra_shapes = {"note": (2,)}  # noqa: RUF012

    def decide(self, observation, state, noise, explore):
        decision = super().decide(observation, state, noise, explore)
        return decision._replace(extras={"note": observation["state"][:, :2]})


class NotingAgent(rl.Agent):
    """It writes the negative of each note back, and gives windows priorities."""

    def __init__(self, config, policy):
        super().__init__(config, policy)
        self.layers = {"all": [nn.Linear(2, 1)]}
        self.optimizer = torch.optim.SGD(self.layers["all"][0].parameters(), 0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.total = torch.zeros(())

    def update(self, batch, step, seed):
        note, state = batch.extras["note"], batch.observations["state"][:-1, :, :2]
        blank = (note == 0).all(-1)
        assert (blank | (note.abs() == state.abs()).all(-1))[batch.mask].all()
        loss = self.layers["all"][0](note).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.total = self.total + loss.detach()
        metrics = {"total": self.total, "blank": blank[0].float().mean()}
        metrics["rewritten"] = (note == -state).all(-1)[0].float().mean()
        return rl.Update(metrics, priorities=state[0, :, 0].abs(), extras={"note": -state})


class Noting(TD3):
    @classmethod
    def make_policy(cls, config, spaces):
        return NotingPolicy(config, spaces)

    def make_agent(self, policy):
        return NotingAgent(self.config, policy)


@pytest.mark.parametrize("offline_steps", [0, 25])
def test_extras_reach_the_batch_can_be_rewritten_and_survive_a_stop(monkeypatch, offline_steps):
    settings = {"experiment": f"{__name__}:Noting", "horizon": 3, "offline_steps": offline_steps}
    if offline_steps:
        settings["dataset.path"] = record("set")
    whole = train(name="whole", **settings)
    logged = [row for row in rows(whole) if "train/blank" in row]
    assert logged[0]["train/blank"] > 0.5  # Random actions and datasets have no notes.
    assert logged[-1]["train/rewritten"] > 0.3
    assert 1 - logged[-1]["train/rewritten"] - logged[-1]["train/blank"] > 0.1  # fresh notes
    stopped = stop_at(monkeypatch, NotingAgent, (5, 20, 60), lambda: train(**settings))
    assert_same_run(stopped, whole)
    ours, theirs = (last(run).read("replay") for run in (stopped, whole))
    np.testing.assert_equal(ours | {"shards": 0}, theirs | {"shards": 0})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda action, state: (action, state), r"must return rl\.Decision"),
        (lambda action, state: rl.Decision(action[:, 0], state), r"'action': \[2\].*\[2, 2\]"),
        (lambda action, state: rl.Decision(action, state, {"a": action}), "extra_shapes"),
        (lambda action, state: rl.Decision(action / 0, state), "was not sent"),
    ],
)
def test_a_wrong_decision_is_explained(monkeypatch, answer, message):
    monkeypatch.setattr(TD3Policy, "decide", lambda _, o, state, noise, **k: answer(noise, state))
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        train()


def test_skipped_updates_are_counted_across_a_stop_and_not_logged(monkeypatch):
    def update(self, batch, step, seed):
        return rl.Update({"loss": self.updates % 2}, applied=self.updates % 2 == 1)

    monkeypatch.setattr(TD3Agent, "update", update)
    train(steps=40)
    row = rows(train())[-1]
    assert (row["total/skipped_updates"], row["train/loss"]) == ((row["total/updates"] + 1) // 2, 1)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"loss": 1}, r"must return rl\.Update"),
        (rl.Update({"q": torch.ones(2)}), r"\.mean\(\): \{.q."),
        (rl.Update({"loss": torch.nan}), "has diverged"),
    ],
)
def test_a_wrong_update_is_explained(monkeypatch, answer, message):
    monkeypatch.setattr(TD3Agent, "update", lambda *arguments: answer)
    with pytest.raises((TypeError, FloatingPointError), match=message):
        train(utd=4)
