import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.diffusion.experiment import ProcedurePlanning, learning_rate
from rlplatform.algorithms.diffusion.noise import Gaussian
from rlplatform.config import presets
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.diffusion.samples import (
    QUICK,
    REAL,
    STATES,
    config,
    needs_real,
    own,
    predictions,
    public,
    train,
    with_generated_features,
)
from tests.export.samples import in_new_folder
from tests.helpers import assert_identical, assert_same_run, checkpoints, rows, summary

LONGER = {"steps": 150, "eval_every": 50, "checkpoint_every": 150, "lr": 0.01}
LONGER |= {"classifier_lr": 0.01}
MASKED = {"model.denoiser": "actiondiffusion", "model.attention": True, "noise.mask": "multi"}
MASKED |= {"model.multipliers": [1, 1], "model.width": 32}
# Sampling takes most of a short run's time.
LITTLE_SAMPLING = {"sampler.steps": 2, "uncertainty.windows": 1, "train_windows": 4}
# To draw good plans at random, the U-Net has to be larger and to visit more noise levels.
RANDOM_PLANS = {"sampler.deterministic": False, "sampler.steps": 10}
RANDOM_PLANS |= {"model.multipliers": [1, 2], "model.width": 64}


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory):
    with in_new_folder(tmp_path_factory):
        return train()


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """A run that has learned the procedures that `own` writes. Tests must not change it."""
    with in_new_folder(tmp_path_factory):
        return train(**LONGER | LITTLE_SAMPLING, **{"dataset.path": own()})


def state(run, name):
    return checkpoint_manager.last(Store.open(run)).read(name)


@pytest.mark.learning
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("niv", {}),
        ("niv", {"noise.mask": "single", "noise.normalise": "zscore", "sampler.method": "ddpm"}),
        ("crosstask", {"model.denoiser": "pdpp", "model.multipliers": [1, 1], "model.width": 64}),
        ("coin", MASKED | RANDOM_PLANS | {"lr": 0.003, "steps": 150}),
        ("coin", {"model.denoiser": "examples.denoiser:Attending", "model.kwargs.width": 32}),
    ],
)
def test_the_whole_path_learns_on_generated_features(kind, settings):
    shorter = {"dataset.path": public(kind), "steps": 100, "uncertainty.samples": 0}
    metrics = train(**LONGER | LITTLE_SAMPLING | shorter | settings).metrics
    assert metrics["test/task_accuracy"] == 100 and metrics["test/success_rate"] >= 75
    assert (
        metrics["test/baseline/commonest_plan"] < 40 and rows("runs/plan")[0]["eval/accuracy"] < 40
    )


@pytest.mark.learning
@needs_real
def test_real_labels_are_learned_from_generated_features_and_by_the_oracle():
    larger = LONGER | {"model.width": 128, "batch_size": 64, "steps": 500, "eval_every": 250}
    larger |= {"lr": 3e-3, "model.classifier_width": 32, "classifier_lr": 3e-3}
    larger |= {"checkpoint_every": 500, "log_every": 250, "uncertainty.samples": 0}
    metrics = train(**larger, **{"dataset.path": with_generated_features("NIV", "NIV", 64)}).metrics
    assert metrics["test/task_accuracy"] > 95 and metrics["test/success_rate"] > 50
    metrics = train("diffusion-oracle", **larger, name="o", **{"dataset.path": "NIV"}).metrics
    assert metrics["test/success_rate"] > 72


@pytest.mark.parametrize("form", ["additive", "released"])
def test_shuffling_the_test_labels_changes_no_prediction(form):
    root = public("coin")
    settings = {"dataset.path": root, "noise.mask": "multi", "noise.form": form}
    settings |= LITTLE_SAMPLING | {"sampler.deterministic": False, "steps": 10}
    before = predictions(train(**settings))
    videos = json.loads((root / "coin_test_30.json").read_text())
    marks = [mark for video in videos for each in video.values() for mark in each["annotation"]]
    for mark, other in zip(
        marks, random.Random(0).sample([m["id"] for m in marks], 32), strict=True
    ):
        mark["id"] = other
    for video in videos:  # A task is part of its file's name.
        ((vid, about),) = video.items()
        task, stem = about["recipe_type"], f"full_npy/{about['class']}"
        (root / f"{stem}_{task}_{vid}.npy").rename(root / f"{stem}_{1 - task}_{vid}.npy")
        about["recipe_type"] = 1 - task
    (root / "coin_test_30.json").write_text(json.dumps(videos))
    after = predictions(train(**settings, name="shuffled"))
    assert after["true"] != before["true"] and after["task"] != before["task"]
    for column in ("predicted", "predicted_task"):
        assert after[column] == before[column]
    assert rows("runs/plan") == rows("runs/shuffled")


@pytest.mark.parametrize("settings", [{}, MASKED | {"noise.form": "released"}])
def test_resumed_equals_uninterrupted_with_the_average_the_schedule_and_the_best(settings):
    settings = settings | LITTLE_SAMPLING | {"dataset.path": public("coin"), "batch_size": 4}
    settings |= {"warmup": 2, "halve_every": 2, "ema.start": 5}
    settings |= {"log_every": 1, "eval_every": 4, "checkpoint_every": 4}
    whole = train(**settings, name="whole", steps=8)
    train(**settings, steps=4)
    result = train(**settings, steps=8)
    assert (result.resumed_from, result.metrics) == (4, whole.metrics)
    assert_same_run(result, whole, STATES)
    assert predictions(result) == predictions(whole)


def test_accumulating_changes_no_draw():
    settings = MASKED | LITTLE_SAMPLING | {"lr": 1e-5, "steps": 5, "dataset.path": public("coin")}
    whole, parted = train(**settings), train(**settings, name="parted", accumulate=3)
    assert rows(parted)[-1]["train/loss"] == pytest.approx(rows(whole)[-1]["train/loss"], rel=1e-3)


def test_noise_is_fresh_for_every_update_and_sample(monkeypatch):
    seen, draw = [], Gaussian.__call__
    monkeypatch.setattr(Gaussian, "__call__", lambda *a: seen.append(draw(*a)) or seen[-1])
    train(steps=6, accumulate=2, **{"dataset.validation": 0, "dataset.path": own(count=6)})
    assert len(torch.cat(seen).unique(dim=0)) == 6 * 16


def test_the_rate_warms_up_and_halves():
    settings = resolve("pdpp-crosstask", {"dataset.path": "x"}).config
    found = [learning_rate(settings, update) for update in (0, 1000, 4000, 9999, 10_000, 16_000)]
    assert found == pytest.approx([0, 1.25e-4, 5e-4, 5e-4, 2.5e-4, 1.25e-4])
    assert learning_rate(config(lr=0.5), 10**6) == 0.5


def test_the_best_is_by_validation_with_ties_to_accuracy_and_the_test_is_scored_once(monkeypatch):
    script, scored = iter([(0, 0), (50, 70), (50, 80), (50, 75), (40, 99)]), []
    names, final = ("eval/success_rate", "eval/accuracy"), ProcedurePlanning._final_metrics

    def watched(self, seed):
        scored.append(self.planner.state_dict())
        return final(self, seed)

    monkeypatch.setattr(
        ProcedurePlanning, "evaluate", lambda *_: dict(zip(names, next(script), strict=True))
    )
    monkeypatch.setattr(ProcedurePlanning, "_final_metrics", watched)
    settings = {"dataset.path": own(count=6), "ema.every": 1}
    result = train(steps=4, eval_every=1, checkpoint_every=1, keep_checkpoints=2, **settings)
    assert (summary(result)["best_step"], len(scored)) == (2, 1)
    assert_identical(scored[0], rlplatform.load(result).state_dict())
    assert not any(key.startswith("test/") for row in rows(result) for key in row)
    assert len(checkpoints(result)) == 3


def test_with_no_validation_the_last_checkpoint_is_scored():
    result = train(**{"dataset.path": own(count=6), "dataset.validation": 0, "lr": 1e-9})
    assert summary(result)["best_step"] == 20 and "test/success_rate" in result.metrics
    assert not any(key.startswith("eval/") for key in result.metrics)


def test_every_part_has_every_metric_and_the_file_agrees_with_them(synthetic_run):
    metrics, table = synthetic_run.metrics, predictions(synthetic_run)
    names = "success_rate accuracy top5_accuracy first_accuracy last_accuracy miou miou_pooled "
    names += "task_accuracy mode_precision mode_recall nll kl"
    assert {f"{part}/{x}" for part in ("train", "eval", "test") for x in names.split()} < set(
        metrics
    )
    assert metrics["test/success_rate"] == pytest.approx(100 * np.mean(table["correct"]))
    assert metrics["test/accuracy_low"] < metrics["test/accuracy"] < metrics["test/accuracy_high"]
    assert len(table["video"]) == 149 and len(set(table["video"])) == 32


def test_evaluation_has_no_dropout():
    small = {"dataset.path": public("coin"), "dataset.validation": 0, "steps": 4}
    planner, x = rlplatform.load(train(**MASKED | LITTLE_SAMPLING | small)), torch.randn(4, 48)
    one, other = (planner._predict(torch.arange(4) % 2, x, x, None) for _ in range(2))
    assert torch.equal(one, other) and one.std(0).min() > 0


def test_evaluation_scores_the_average(synthetic_run):
    result = synthetic_run
    again, drawn = (evaluate(result, {"sampler.deterministic": x}).metrics for x in (True, False))
    for key in ("train/accuracy", "eval/accuracy", "test/accuracy"):
        assert again[key] == result.metrics[key] != drawn[key]
    frozen = train(steps=5, **{"dataset.path": own(count=6), "ema.every": 1000})
    assert rows(frozen)[0]["eval/loss"] == rows(frozen)[-1]["eval/loss"]


@pytest.mark.integration
def test_an_oracle_and_synthetic_data_say_so_everywhere(call):
    words = [f"{key}={value}" for key, value in QUICK.items() if key != "tracking.uri"]
    status, out, error = call("run", "diffusion-oracle", *words, "--json")
    assert status == 0 and list(json.loads(out)["caveats"]) == ["oracle", "synthetic"]
    ask = ("predict", "plan", "Heat Pan", "crack egg", "task=fry an egg")
    outputs = [error.partition("Finished")[2], *(call(*each)[1] for each in [ask, ["ls"]])]
    outputs += [call(*each, "--json")[1] for each in (ask, ["ls"], ["eval", "plan"])]
    outputs += [call("eval", "plan")[1], predictions("runs/plan")["caveats"][0]]
    outputs += [Path("runs/plan", name).read_text() for name in ("run.json", "log.txt")]
    outputs += [str(rlplatform.load("plan").caveats)]
    for text in outputs:
        assert "oracle" in text.lower().replace("oracle_", "") and "synthetic" in text.lower()
    assert {row["phase"] for row in rows("runs/plan")} == {"oracle"}
    assert "has to be given the task" in call(*ask[:-1])[2]

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    copy = client.get_run(summary("runs/plan")["mlflow_id"]).data
    assert "rlplatform.oracle" in copy.tags and {"test/nll", "train/nll"} < set(copy.metrics)


def test_init_from_starts_from_the_average_and_keeps_the_split(own_run):
    root, first = own(), own_run
    shutil.copytree(first, "runs/plan")
    lines = (root / "steps.csv").read_text().splitlines()
    (root / "toast.csv").write_text("\n".join(x for x in lines if ",Tea," not in x))
    settings = {"dataset.path": root / "toast.csv", "init_from": first.run, "dataset.split_seed": 9}
    second = train(**settings, name="second", steps=0)
    assert second.metrics["test/success_rate"] == 100
    assert_identical(state(second, "planner"), rlplatform.load(first).state_dict())
    for file in root.glob("features/*"):  # Neither a run between nor a new name hides a video.
        file.rename(file.with_name(f"new_{file.name}"))
    (root / "steps.csv").write_text("\n".join(lines).replace("clip", "new_clip"))
    again = evaluate(second, {"dataset.path": root / "steps.csv"}).metrics
    assert again["test/baseline/commonest_plan"] == first.metrics["test/baseline/commonest_plan"]
    for file in root.glob("features/*"):
        file.rename(file.with_name(file.name.removeprefix("new_")))
    for change, message in (({"horizon": 4}, "3 for horizon"), ({"dataset.path": None}, "lacks")):
        with pytest.raises(InputError, match=message):
            train(**settings | change, name="third")
    with pytest.raises(InputError, match="not those that this run was trained on"):
        train(**LONGER | LITTLE_SAMPLING | {"dataset.path": root / "toast.csv", "steps": 200})


def test_predict_takes_features_in_each_shape_and_names_what_is_wrong(own_run, call):
    own(count=3)
    planner, seconds = rlplatform.load(own_run), np.load("own/features/clip2.npy")
    for start, goal in [(seconds[:3], seconds[9:12]), (seconds[:3].ravel(), seconds[10])]:
        np.save("a.npy", start), np.save("b.npy", goal)
        answer = json.loads(call("predict", own_run.run, "a.npy", "b.npy", "top=1", "--json")[1])
        assert [plan["steps"] for plan in answer["plans"]] == [["boil", "pour", "steep"]]
    found = planner(seconds[None, :3], torch.from_numpy(seconds[None, 9:12]).flatten(1))
    assert [planner.steps[each] for each in found[0]] == ["boil", "pour", "steep"]
    for wrong in (
        (seconds[None, :3].mT, None),
        (np.nan * seconds[None, :3], None),
        (seconds[None, :3], [7]),
    ):
        with pytest.raises(InputError):
            planner(wrong[0], seconds[None, :3], wrong[1])
    Image.new("RGB", (8, 8)).save("a.png")
    for words, message in [
        (["a.npy"], "takes START and GOAL"),
        (["a.npy", "own/features/clip2.npy"], "The goal has the shape [16, 16]"),
        (["a.png", "b.npy"], "trained on features"),
        (["a.npy", "c.npy"], "c.npy is missing"),
        (["a.npy", "b.npy", "task=Tae"], "Did you mean Tea?"),
        (["a.npy", "b.npy", "samples=0"], "samples is '0'"),
        (["a.npy", "b.npy", "samples=9999999"], "Give 1 to 100000"),
    ]:
        status, _, error = call("predict", own_run.run, *words)
        assert status == 2 and message in error


@pytest.mark.integration
@needs_real
def test_an_oracle_takes_a_steps_name_within_its_task():
    settings = {"dataset.path": REAL / "coin", "steps": 0, "uncertainty.samples": 0}
    planner = rlplatform.load(train("diffusion-oracle", **settings, **{"sampler.steps": 1}))
    for task, number in (("MakeTea", 307), ("RoastChestnut", 12)):
        seen = planner._observation("prepare and boil water", "start", planner.tasks.index(task))
        assert seen.argmax() == number


class Idle(nn.Module):
    def __init__(self, horizon, actions, tasks, observation, outputs=None):
        super().__init__()
        self.used, self.spare = nn.Linear(actions, outputs or actions), nn.Linear(1, 1)

    def forward(self, x, level, task, start, goal):
        return self.used(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.denoiser": "unet"}, "use mlp, pdpp, actiondiffusion"),
        ({"model.attention": True}, "mlp has no attention"),
        ({"model.attention": "WithAttention"}, "valid boolean"),
        ({"model.denoiser": "pdpp", "horizon": 2}, "need a horizon of 3"),
        ({"model.denoiser": "pdpp", "model.width": 48}, "multiple of 32"),
        ({"noise.mask": "multi_add"}, "'none', 'single' or 'multi'"),
        ({"noise.levels": 5}, "sampler.steps is 10"),
        ({"dataset.name": "NIV"}, "dataset.path is not set"),
        ({"dataset.path": "own", "noise.mask": "single"}, "Set noise.embeddings"),
        ({"model.denoiser": "json:loads"}, "must subclass torch.nn.Module"),
        ({"model.denoiser": f"{__name__}:Idle"}, "never uses spare.weight"),
        ({"model.denoiser": f"{__name__}:Idle", "model.kwargs.outputs": 2}, "returned .2, 3, 2."),
        ({"model.denoiser": f"{__name__}:Idle", "model.kwargs.depth": 2}, "argument 'depth'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message):
    own(count=6)
    with pytest.raises(InputError, match=message):
        train(**settings)
    assert not Path("runs").exists()


@pytest.mark.integration
@pytest.mark.parametrize("name", [x for x in presets.names() if x.startswith(("pdpp", "action"))])
def test_the_papers_presets_train_when_made_narrow(name):
    root = public(name.split("-")[1])
    if name.endswith("base"):
        (root / "processed_data").rename(root / "crosstask_features")
    settings = {"dataset.path": root, "steps": 2, "batch_size": 2, "model.classifier_width": None}
    result = train(name, **settings | LITTLE_SAMPLING | {"sampler.steps": 1})
    assert result.status == "finished" and not result.caveats
    assert np.isfinite(rows(result)[-1]["train/loss"])
