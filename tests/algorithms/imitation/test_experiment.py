"""Imitation as a run: learning, scoring, resuming and refusing."""

import json
import shutil
from pathlib import Path

import pytest

import rlplatform
from rlplatform.algorithms.imitation.evaluation import WEAK_EVIDENCE
from rlplatform.algorithms.imitation.experiment import Imitation, learning_rate
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import evaluate
from tests.algorithms.classifier.samples import backbone
from tests.algorithms.imitation.samples import (
    DETOUR,
    LEARNING,
    QUICK,
    STATES,
    dataset,
    detours,
    observation,
    train,
    two_tasks,
)
from tests.data import files
from tests.helpers import ROOT, assert_same_run, rows


@pytest.mark.parametrize("cameras", ["cnn", "frozen", "fine-tuned"])
def test_resumed_equals_uninterrupted(cameras, monkeypatch):
    dataset(camera="binary")
    settings = {} if cameras == "cnn" else {"model.backbone": backbone()}
    settings["model.fine_tune"] = cameras == "fine-tuned"
    whole, advance = train(settings, name="whole"), Imitation.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Imitation, "advance", lambda x, t: 1 / (x.trainer.step - 6) and advance(x, t))
        train(settings)
    shutil.rmtree("backbone", ignore_errors=True)
    result = train(settings, {"dataset.path": shutil.move("set", "moved")})
    assert result.resumed_from == 4
    assert_same_run(result, whole, STATES)
    assert rlplatform.load(result).act(observation()).shape == (2,)


def test_without_an_environment_the_error_is_in_the_actions_units_and_is_plotted(call):
    dataset(lengths=[20] * 4, change=lambda row: {"action": [100.0 * row["frame_index"], 0.5]})
    files.edit_rows(
        Path("set/data/chunk-000/file-000.parquet"),
        lambda rows: [row.update({"observation.state": row["action"]}) for row in rows],
    )
    settings = {"dataset.holdout": 0.25, "model.head": "mse", "model.execute": 2}
    result = train(LEARNING, settings)
    # Held actions are off by 100 and 200, or by 0 and 100 at the start, in one joint of two.
    assert result.metrics["eval/action_error_baseline"] == pytest.approx((9 * 150 + 50) / 10 / 2)
    assert result.metrics["eval/action_error"] < 25 < rows(result)[0]["eval/action_error"]
    assert len(list(Path(result, "media").rglob("*actions-episode-*.png"))) == 1
    assert WEAK_EVIDENCE in "".join(call("eval", result.run)[1:])
    assert evaluate(result, {}).metrics == result.metrics

    dataset("other", lengths=[3, 3])
    assert evaluate(result, {"dataset.path": "other"}).metrics["eval/action_error_baseline"] < 0.01


def test_with_an_environment_episodes_are_played_and_filmed():
    detours()
    result = train(DETOUR, eval_video=True, steps=4)
    assert {"eval/return", "eval/success", "eval/max_reward"} <= result.metrics.keys()
    assert list(Path(result, "media").rglob("*eval*.mp4"))
    blind = train(name="blind")
    shutil.rmtree("set")  # Playing needs no data.
    for run, overrides in ((result, {}), (blind, DETOUR)):
        assert evaluate(run, overrides | {"eval_episodes": 2}).metrics["eval/length"] > 1


def test_a_stride_averages_actions_and_holds_them():
    dataset()
    result = train({"dataset.stride": 2, "dataset.holdout": 0.25, "model.execute": 1}, steps=0)
    policy = rlplatform.load(result)
    actions = [policy.act(observation(step))[0] for step in range(4)]
    assert actions[0] == actions[1] != actions[2] == actions[3]
    assert 0.005 < result.metrics["eval/action_error_baseline"] < 0.01


def test_init_from_starts_from_the_average_and_keeps_its_scales():
    dataset()
    first = train(name="first")
    dataset("more", change=lambda row: {"action": [5.0, 0.5]})
    second = train({"dataset.path": "more"}, init_from=first.run, steps=0)
    ours, theirs = (rlplatform.load(run).state_dict() for run in (first, second))
    assert all(ours[key].equal(theirs[key]) for key in ours)
    assert rlplatform.load(second).spaces.action_high == (5, 0.5)
    for change, message in (
        ({"model.history": 3}, "stored network differs"),
        ({"dataset.relative_to": "state"}, "other angles or relative actions"),
        ({"dataset.path": str(two_tasks("tasks"))}, "model.use_task=false"),
    ):
        with pytest.raises(rlplatform.InputError, match=message):
            train(change, name=message[:5], init_from=first.run)


def test_other_data_cannot_continue_a_run():
    dataset()
    train(steps=1)
    dataset(lengths=(5, 7, 6, 8))
    with pytest.raises(rlplatform.InputError, match="fingerprint"):
        train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset.path": None}, "dataset.path is not set"),
        ({"model.execute": 5}, "Lower it, or raise model.chunk"),
        ({"dataset.relative_to": "action"}, "not among the numbers that the policy sees"),
        ({"dataset.relative_to": ["state", "state"]}, r"as in observation.state\[0:2\]"),
        ({"dataset.angles": "state[0:1]"}, "not in radians"),
        ({"dataset.angles": "stat"}, "the choices are"),
        ({"dataset.angles": "action", "model.ensemble": 0}, "cannot average angles"),
        ({"env.tasks": ["Pendulum-v1"]}, "set env.id and task"),
        ({"env.id": "Pendulum-v1", "env.exclusive": True}, "untrained policy"),
        ({"env.id": "Pendulum-v1"}, "does not fit Pendulum-v1"),
        (DETOUR | {"dataset.fps": 10, "task": "walk"}, "was not told any task"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(settings, message):
    dataset()
    with pytest.raises(rlplatform.InputError, match=message):
        train(settings)
    assert not Path("runs/mimic").exists()


def test_an_environment_has_to_be_one_of_several_tasks(call):
    two_tasks()
    settings = DETOUR | {"dataset.fps": 10}
    with pytest.raises(rlplatform.InputError, match="Say which one"):
        train(settings)
    Path("a.yaml").write_text(json.dumps(QUICK | settings))
    assert call("run", "a.yaml", "task=1", "steps=0")[0] == 0
    assert call("eval", "runs/mimic", "task=go left")[0] == 0


def test_the_rate_warms_up_and_then_falls_on_a_cosine():
    config = resolve(QUICK, {"warmup": 2, "steps": 6}).config
    rates = [learning_rate(config, 2.0, update) for update in range(1, 7)]
    assert rates == pytest.approx([1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])


@pytest.mark.learning
def test_flow_and_diffusion_take_either_way_round_where_regression_runs_into_the_wall():
    settings = {"dataset.path": detours(episodes=100), "runtime": "local", "tracking.uri": "off"}
    settings |= {"eval_every": 10**6, "eval_episodes": 1, "eval_video": False, "seed": 1}
    success = {}
    for head in ("flow", "diffusion", "mse"):
        model = {"head": head, "sampling_steps": 100 if head == "diffusion" else 10}
        run = rlplatform.run(ROOT / "examples/detour.yaml", **settings, model=model)
        success[head] = evaluate(run, {"eval_episodes": 100}).metrics["eval/success"]
    print(success)
    assert min(success["flow"], success["diffusion"]) >= 0.9 and success["mse"] < 0.5, success
