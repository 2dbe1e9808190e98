"""Whole classifier runs in one process."""

import json
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import rlplatform
from rlplatform import InputError
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from rlplatform.supervised import features
from tests.algorithms.classifier.samples import DATA, backbone, dataset, folders, train
from tests.data import files
from tests.data.files import CAMERA
from tests.helpers import ROOT, assert_same_run, rows, summary

STATES = ("trainer",)


@pytest.fixture
def no_plots(monkeypatch):
    """Plots take most of a short run's time, so only the tests that check them render them."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def weights(run):
    return checkpoint_manager.last(Store.open(run)).read("model")["weights"]


@pytest.mark.learning
def test_a_small_network_learns_and_reports_more_than_accuracy(call):
    dataset()
    result = train(steps=80, sample_pictures=6, eval_every=20, checkpoint_every=80, latency=True)
    test = {key.removeprefix("test/"): x for key, x in result.metrics.items() if "test/" in key}
    assert test["average_precision"] == test["auroc"] == test["balanced_accuracy"] == 1
    assert (test["majority_accuracy"], test["early_triggers"]) == (pytest.approx(8 / 11), 0)
    assert (test["confusion/0 as 0"], test["confusion/1 as 1"]) == (16, 6)
    assert 0 < test["latency_ms/median"] <= test["latency_ms/p95"]
    drawn = {path.name.partition("-")[2] for path in Path(result, "media").glob("step*")}
    assert drawn == {"precision_recall.png", "episodes.png", "samples.png"}
    assert "too few for the metrics" in Path(result, "log.txt").read_text()
    again = evaluate(result, {"seed": 5}).metrics  # The split is the stored one.
    assert again == {key: x for key, x in result.metrics.items() if "latency" not in key}

    model = rlplatform.load(result)
    frames = np.stack([files.picture(number) for number in (640 + 3, 640 + 9)])
    assert model.is_success({"other": None, CAMERA: frames}).tolist() == [False, True]
    assert model({CAMERA: frames[1]})[1] > model.threshold == test["threshold"]

    files.write_video(Path("a.mp4").absolute(), range(11))
    Image.fromarray(frames[1]).save("b.jpg")
    found = json.loads(call("predict", result.run, "a.mp4", "b.jpg", "--json")[1])["predictions"]
    assert [each["success"] for each in found] == [False] * 8 + [True] * 4
    assert call("predict", result.run, "set")[1].count("success in 3, first at frame 8") == 10
    assert call("predict", result.run, "missing.png")[0] == 2


@pytest.mark.parametrize("kind", ["cnn", "frozen", "fine-tuned"])
def test_resumed_equals_uninterrupted_and_keeps_its_best(kind, no_plots):
    dataset()
    settings = {"model.backbone": "cnn" if kind == "cnn" else backbone(), "accumulate": 2}
    settings |= {
        "model.fine_tune": kind == "fine-tuned",
        "precision": "fp16" if kind == "frozen" else "fp32",
    }
    settings |= {"log_every": 2, "eval_every": 4, "checkpoint_every": 4}
    whole = train(name="whole", steps=12, **settings)
    train(steps=4, **settings)
    shutil.rmtree("backbone", ignore_errors=True)  # The run has its own copy.
    result = train(steps=12, **settings)
    assert_same_run(result, whole, STATES)
    torch.testing.assert_close(weights(result), weights(whole), atol=0, rtol=0)
    assert result.metrics == whole.metrics
    scores = [
        (row["eval/average_precision"], row["step"]) for row in rows(result) if "eval/loss" in row
    ]
    assert summary(result)["best_step"] == max(scores)[1]
    assert len(list(Path(result).glob("replay/*"))) == (kind != "cnn")


def test_the_ends_of_episodes_stand_in_for_labels(no_plots):
    dataset(label=lambda frame: 0)
    result = train(steps=60, eval_every=60, checkpoint_every=60, **{"dataset.reward": "success"})
    assert result.metrics["test/accuracy"] == 1
    assert evaluate(result, {}).metrics["eval/accuracy"] == 1


def test_a_resume_refuses_other_settings_and_other_labels(no_plots):
    dataset()
    train(steps=0)
    with pytest.raises(InputError, match=r"model\.hidden was 16"):
        train(**{"model.hidden": 8})
    dataset(label=lambda frame: frame >= 9)
    with pytest.raises(InputError, match="have the fingerprint"):
        train()


@pytest.mark.parametrize("kind", ["resnet", "convnext", "vit", "dinov2"])
def test_a_loaded_model_sees_what_training_saw_and_needs_no_network(kind, monkeypatch, no_plots):
    dataset()
    framing = {"dataset.crop.top": [0, 16, 40, 48], "model.backbone": backbone(kind)}
    result = train(steps=2, **framing)
    shutil.rmtree("backbone")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It left the machine."))
    model = rlplatform.load(result)
    dataset("more", 12)
    everything = evaluate(result, {"dataset.path": "more", "dataset.episodes": "10-11"})
    frames = np.stack([files.picture(n) for e in (10, 11) for n in files.numbers(e, 11)])
    loss = -model({CAMERA: frames}).log()[range(22), ([0] * 8 + [1] * 3) * 2].mean()
    assert everything.metrics["eval/loss"] == pytest.approx(float(loss), rel=1e-3)
    with pytest.raises(InputError, match="Give them at that size"):
        model({CAMERA: frames[:, :40]})


def test_each_frame_is_embedded_once_for_every_seed_and_run(call, monkeypatch, no_plots):
    dataset()
    embed, counts = features.embed, []
    monkeypatch.setattr(features, "embed", lambda *a: counts.append(len(a[2])) or embed(*a))
    words = [f"model.backbone={backbone()}", "model.image_size=32", "shift=2"]
    assert call("data", "embed", "set", *words)[0] == 0
    assert counts == [110, 3 * 2 * 30]  # and three views of thirty frames of each class
    for seed in (0, 1):
        train(name=f"{seed}", seed=seed, steps=1, **{"model.backbone": backbone()})
    assert len(counts) == 2
    assert call("data", "embed", "set", *words, "dataset.exclude=3")[0] == 0
    assert counts[2:] == [3 * 2 * 27]  # Only the shifted views depend on the selection.


def test_a_fine_tuned_backbone_keeps_its_batch_statistics(no_plots):
    dataset()
    settings = {"model.backbone": backbone(), "model.fine_tune": True}
    before, after = (weights(train(name=f"{n}", steps=n, **settings)) for n in (0, 5))
    changed = {key.rpartition(".")[2] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"weight", "bias"}
    assert any(not torch.equal(before[key], after[key]) for key in before if "convolution" in key)


def test_cameras_are_found_by_name_in_whatever_order_they_come(no_plots):
    root = dataset()
    wrist = files.encoded(files.picture(0))
    files.edit_rows(
        root / "data/chunk-000/file-000.parquet", lambda x: [r.update(wrist=wrist) for r in x]
    )
    assert rlplatform.load(train(name="all", steps=0)).cameras == (CAMERA, "wrist")
    model = rlplatform.load(train(steps=2, **{"dataset.cameras": ["wrist", "top"]}))
    one, other = files.picture(9), files.picture(0)
    assert model.cameras == ("wrist", CAMERA)
    assert torch.equal(model({CAMERA: one, "wrist": other}), model({"wrist": other, CAMERA: one}))
    assert not torch.equal(
        model({CAMERA: one, "wrist": other}), model({CAMERA: other, "wrist": one})
    )


@pytest.mark.learning
def test_three_classes_may_be_floats_with_gaps(no_plots):
    dataset(label=lambda frame: [-1, 2, 7][frame // 4])
    result = train(steps=100, eval_every=25, checkpoint_every=100, **{"dataset.success": 2})
    model = rlplatform.load(result)
    assert (model.classes, model.success_class) == (("-1", "2", "7"), "2")
    assert result.metrics["test/average_precision"] > 0.9


def test_folders_of_pictures_are_a_dataset():
    root = folders()
    for litter in ("success/Thumbs.db", "success/._0.png", "trying/notes.txt", ".DS_Store"):
        (root / litter).write_text("litter")
    result = train()
    model = rlplatform.load(result)
    assert (result.metrics["test/accuracy"], model.success_class) == (1, "success")
    assert [x.name.partition("-")[2] for x in Path(result).glob("media/step*")] == [
        "precision_recall.png"
    ]
    assert model.is_success({"image": np.full((99, 70, 3), (200, 20, 20), np.uint8)})
    (root / "trying/3.JPG").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"trying/3\.JPG cannot be read"):
        train(name="other")


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        (lambda f: 0, {}, "one class: next.reward is 0"),
        (lambda f: f / 10, {}, "dense.*dataset.label_threshold"),
        (lambda f: np.nan if f == 3 else f > 7, {}, "NaN"),
        (lambda f: f == 10, {"dataset.label_shift": 1}, "One class is left"),
        (lambda f: f > 7, {"dataset.episodes": "0-1"}, "occurs in 2 of 2 episode"),
        (lambda f: f > 7, {"dataset.validation": 0}, "dataset.validation is 0"),
        (lambda f: f > 7, {"dataset.cameras": "side"}, "the choices are"),
        (lambda f: f > 7, {"workers": 2}, "runtime=local is one process"),
        (
            lambda f: f > 7,
            {"workers": 999, "batch_size": 999, "runtime": "ray"},
            "this machine has",
        ),
    ],
)
def test_what_cannot_be_learned_is_refused_before_anything_is_written(label, settings, message):
    dataset(label=label)
    with pytest.raises(InputError, match=message):
        train(**settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("config", "found"),
    [
        ({"type": "act", "n_obs_steps": 1}, "a trained policy"),
        ({"model_type": "resnet10", "auto_map": {"AutoModel": "remote.Model"}}, "type resnet10"),
        ({"model_type": "bert"}, "type bert"),
    ],
)
def test_a_policy_or_remote_code_is_refused_as_a_backbone_with_what_is_supported(config, found):
    dataset()
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps(config))
    Path("other/remote.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match=rf"{found}.*microsoft/resnet-18"):
        train(**{"model.backbone": "other"})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rm75_success_v30", "one class"),
        ("rebot_state_v30", "no cameras"),
        ("so101_novideo_v30", "file-000.mp4 is missing"),
    ],
)
def test_real_datasets_that_cannot_work_are_refused_by_cause(name, message, monkeypatch):
    if not (path := ROOT.parent / "shared/data/robot" / name).exists():
        pytest.skip("the dataset is absent")
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=message):
        rlplatform.run("classifier", dataset={"path": path})


def test_no_episode_that_was_trained_on_is_ever_scored(no_plots):
    def parts(run):
        return checkpoint_manager.last(Store.open(run)).read("model")["parts"]

    dataset()
    first = train(steps=0)
    dataset("more", 15)
    assert evaluate(first, {"dataset.path": "more"}).metrics["eval/positives"] == 3 * (15 - 6)
    later = {"init_from": first, "seed": 5, "steps": 0}
    assert parts(train(name="same", **later)) == parts(first)
    assert (
        parts(train(name="more", **later, **{"dataset.path": "more"})).items()
        > parts(first).items()
    )


def test_starting_from_another_kind_of_model_names_what_differs(no_plots):
    dataset()
    with pytest.raises(InputError, match=r"has the cameras .* Give this run the stored model's"):
        train(name="other", init_from=train(steps=0), **{"model.image_size": 24})


def test_other_data_may_be_all_failures_and_needs_labels_of_its_own(no_plots):
    dataset()
    Path("a.csv").write_text("episode,frame\n" + "".join(f"{e},8\n" for e in range(10)))
    result = train(steps=0, **{"dataset.labels": "a.csv"})
    root = dataset("other", 2, label=lambda frame: 0)
    files.edit_rows(root / DATA, lambda x: [r.update({CAMERA: x[0][CAMERA]}) for r in x])
    with pytest.raises(InputError, match="still the training data's"):
        evaluate(result, {"dataset.path": "other"})
    found = evaluate(result, {"dataset.path": "other", "dataset.labels": None}).metrics
    assert (found["eval/positives"], found["eval/average_precision"]) == (0, None)
    assert found["eval/false_positive_rate"] == 1 - found["eval/accuracy"]


def test_frames_can_be_embedded_before_they_have_labels(call, monkeypatch, no_plots):
    files.edit_rows(dataset() / DATA, lambda x: [row.pop("next.reward") for row in x])
    assert (
        call("data", "embed", "set", f"model.backbone={backbone()}", "model.image_size=32")[0] == 0
    )
    monkeypatch.setattr(features, "embed", None)
    Path("a.csv").write_text("".join(f"{e},8\n" for e in range(10)))
    settings = {"model.backbone": "backbone", "dataset.labels": "a.csv", "shift": 0}
    assert train(steps=1, **settings).status == "finished"
