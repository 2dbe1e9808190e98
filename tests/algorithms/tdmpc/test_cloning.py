"""Starting from demonstrations: cloning, a warm-up without the planner, and then planning."""

import itertools
import signal
from pathlib import Path

import pytest
import torch

import rlplatform
from benchmarks.demonstrations import COMMON, CONFIG, demonstrations, successes
from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.agent import TDMPCAgent
from rlplatform.launch.evaluation import evaluate
from rlplatform.rl.collection import Collection
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import LIGHT, ROOT, assert_same_run, record, rows
from tests.rl import task_samples

VARIANTS = ["fowm", "original", "tdmpc2"]
# Every episode has 20 steps, so the warm-up is the two rounds from step 20 to step 60.
USUAL = {"dataset.path": "set", "clone_first": True, "offline_steps": 20, "warmup_steps": 40}
USUAL |= {"steps": 60, "env.kwargs.radius": 0, "eval_episodes": 1, "log_every": 10}


def train(**overrides):
    return rlplatform.run(LIGHT, **USUAL | overrides)


def last(run):
    return checkpoint_manager.last(Store.open(run))


def interrupted(function, *numbers):
    """Ctrl-C is pressed in these calls of it."""
    calls = itertools.count(1)

    def wrapper(*arguments):
        if next(calls) in numbers:
            signal.raise_signal(signal.SIGINT)
        return function(*arguments)

    return wrapper


@pytest.fixture
def plans(monkeypatch):
    plan, calls = planner.plan, []
    monkeypatch.setattr(planner, "plan", lambda *x: calls.append(x) or plan(*x))
    return calls


def test_the_planner_takes_over_when_the_warm_up_has_been_learned_from(plans):
    record("set", 2)
    evaluate(train(steps=20, eval_every=10), {})
    assert not plans
    result = train(eval_episodes=0)
    assert len(plans) == 20  # the decisions of the last round
    logged = [(r["step"], r["phase"], r.get("train/demo_batch_size")) for r in rows(result)]
    cloning = [(0, "cloning", None), (10, "cloning", 8), (20, "cloning", 8)]
    assert logged == [*cloning, (40, "warmup", None), (60, "online", 4), (80, "online", 4)]
    assert [row["step"] for row in rows(result) if "train/cloning_loss" in row] == [10, 20]
    assert [row["step"] for row in rows(result) if "train/q_loss" in row] == [60, 80]
    evaluate(result, {"eval_episodes": 1})
    assert len(plans) == 40


@pytest.mark.parametrize("variant", VARIANTS)
def test_cloning_trains_the_encoder_and_the_policy_which_then_plays(variant):
    record("set", 2)
    settings = {"variant": variant, "planner.min_std": 0.01, "eval_episodes": 0}
    before = rlplatform.load(train(name="one", offline_steps=1, steps=0, **settings)).model
    result = train(steps=20, **settings)
    model = rlplatform.load(result).model
    changed = {k for k, x in model.state_dict().items() if not x.equal(before.state_dict()[k])}
    assert {key.partition(".")[0] for key in changed} == {"encoder", "policy"}
    if variant != "tdmpc2":  # It has no target encoder.
        target = last(result).read("agent")["target_encoder"]
        torch.testing.assert_close(target, dict(model.encoder.state_dict()))

    played = last(result).read_shard(last(result).read("replay")["shards"][0][2])
    z = model.encode({"state": torch.as_tensor(played["observation/state"][:20])})
    noise = torch.as_tensor(played["action"][:20]) - model.mean_action(z)
    assert 0.005 < noise.std() < 0.02


@pytest.mark.parametrize("variant", ["fowm", pytest.param("tdmpc2", marks=pytest.mark.integration)])
def test_stopped_in_every_phase_equals_uninterrupted(variant, monkeypatch):
    record("set", 2)
    settings = {"variant": variant, "utd": 0.5, "eval_episodes": 0}
    whole = train(name="whole", **settings)
    monkeypatch.setattr(TDMPCAgent, "update", interrupted(TDMPCAgent.update, 3, 23))
    monkeypatch.setattr(Collection, "collect", interrupted(Collection.collect, 2, 4))
    stops = []
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            train(**settings)
        stops.append((last("runs/tiny").step, last("runs/tiny").read("agent")["applied"]))
    # While it clones, plays the warm-up, learns from that, and plays with the planner.
    assert stops == [(10, 0), (40, 0), (40, 16), (60, 20)]
    assert_same_run(train(**settings), whole)


def test_a_cloned_run_starts_others_whose_first_round_is_never_planned(plans):
    record("set", 2)
    source = train(name="source", steps=0, **{"dataset.holdout": 0.5})
    assert rows(source)[-1]["eval/loss"] == rows(source)[-1]["eval/action_error"] > 0
    train(init_from=source, offline_steps=0, warmup_steps=0, steps=40, eval_episodes=0)
    assert len(plans) == 20


@pytest.mark.integration
def test_stacked_pictures_are_cloned_and_played_in_low_precision():
    record("set", 2, **{"env.camera": 24})
    result = train(steps=40, precision="bf16", **{"env.camera": 24, "model.frames": 2})
    assert [row["phase"] for row in rows(result)[-3:]] == ["cloning", "warmup", "online"]
    assert rows(result)[-1]["total/skipped_updates"] == 0


def test_the_tasks_embeddings_are_cloned_too():
    entries = [task_samples.LEFT, task_samples.RIGHT]
    entries = [task_samples.with_dataset(each, each["name"], episodes=1) for each in entries]
    settings = {"clone_first": True, "steps": 0, "eval_episodes": 0}
    runs = [task_samples.train(f"{n}", entries, offline_steps=n, **settings) for n in (1, 3)]
    before, after = (rlplatform.load(run).model.tasks.embeddings for run in runs)
    assert (before != after).any(1).all()


@pytest.mark.learning
def test_five_demonstrations_and_a_sparse_reward_go_further_than_cloning():
    settings = {"dataset.path": demonstrations(Path(), 0), "steps": 1000, "eval_every": 500}
    curve = successes(Path(rlplatform.run(ROOT / CONFIG, **settings | COMMON)), 500)
    cloned, *_, learned = curve.values()
    assert cloned < 0.5 < 0.7 < learned
