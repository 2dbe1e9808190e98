"""What holds for any experiment: the folder, the answer and the errors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import rlplatform
from rlplatform.export import onnx_model, program
from rlplatform.runs import sweep
from rlplatform.storage.store import Store
from tests.export.samples import export, odd, seeded
from tests.helpers import SINE, snapshot


@pytest.fixture
def run():
    return rlplatform.run(SINE, steps=1).run


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def refused(call, *arguments):
    status, out, error = call("export", *arguments)
    assert (status, out) == (2, "") and "Traceback" not in error and len(error.splitlines()) <= 3
    return error


@pytest.mark.integration
def test_the_command_is_quiet_and_needs_no_code_of_the_experiment_nor_ray(run):
    before = snapshot(run)
    program = (
        "import sys; sys.modules.update(ray=None, mlflow=None);"
        "from rlplatform.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "export", "sine", "--json", "--onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == ["Making model.pt2.", "Making model.onnx."]
    answer = json.loads(done.stdout)
    assert (answer["run"], answer["out"]) == (run, str(Path("exports/sine").resolve()))
    assert answer["files"] == names("exports/sine")
    assert answer["checks"]["model.onnx"]["largest_difference"] < 1e-5
    assert snapshot(run) == before

    x = torch.randn(5, 1)
    assert torch.export.load("exports/sine/model.pt2").module()(x).equal(rlplatform.load(run)(x))


@pytest.mark.integration
def test_the_best_checkpoint_is_the_default():
    rlplatform.run(SINE)
    run, x = rlplatform.run(SINE, steps=50, lr=10.0), torch.randn(3, 1)
    for flags, which in (((), "best"), (("--checkpoint", "last"), "last")):
        files = export(run, *flags)
        assert files.module(x).equal(rlplatform.load(run, which)(x))
        assert (files.about["run"], files.about["checkpoint"]) == ("sine", which)
        assert (files.about["step"] == 50) == (which == "last")


@pytest.mark.integration
def test_a_model_of_your_own_may_nest_its_tensors_and_draw_noise():
    files = export(run := odd(), "--onnx")
    assert [x["name"] for x in files.about["inputs"]] == ["x", "more/word"]
    x, word = torch.randn(4, 1), torch.tensor([0, 1, 2, 0])
    expected = tuple(seeded(rlplatform.load(run), x, {"word": word}))
    assert_close(seeded(files.module, x, {"word": word}), expected)
    noise = seeded(lambda: torch.cat([torch.randn(4, 1), torch.randn(4, 3)], 1))
    assert_close(files.onnx({"x": x, "more/word": word, "noise": noise}), expected)


@pytest.mark.integration
def test_a_new_export_replaces_all_of_the_old_and_nothing_else(run):
    export(run, "--onnx", "--out", "robot")
    Path("robot/drive.py").write_text("mine")
    assert "onnx" not in export(run, "--out", "robot").about
    assert names("robot") == ["drive.py", "model.json", "model.pt2"]


@pytest.mark.integration
def test_a_failed_export_leaves_the_old_one(run, call, monkeypatch):
    export(run, "--out", "old")
    before = snapshot("old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for out in ("old", "new/er"):
            assert "No space left" in refused(call, run, "--out", out)
    monkeypatch.setattr(onnx_model, "from_bytes", lambda data: lambda x: [x["input"]])
    assert "model.onnx differs" in refused(call, run, "--out", "old", "--onnx")
    assert snapshot("old") == before and not Path("new").exists()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://bucket/model", "has to be a local folder"),
        ("", "has to be a local folder"),
        ("theirs", "model.json that is not from"),
        ("theirs/model.json/deeper", "is a file"),
        ("runs/sine/checkpoints/export", "belongs to a run"),
    ],
)
def test_a_wrong_folder_is_refused_before_any_work(out, message, run, call, monkeypatch):
    Path("theirs").mkdir()
    Path("theirs/model.json").write_text('{"format_version": 1}')
    before = snapshot(".")
    monkeypatch.delattr(program, "trace")
    assert message in refused(call, run, "--out", out)
    assert snapshot(".") == before


@pytest.mark.integration
@pytest.mark.parametrize(
    ("oddity", "words"),
    [
        ("branches", ["samples.py, line", "torch.where"]),
        ("len", ["x.shape[0] in place of len(x)"]),
        ("numpy", ["model.pt2 differs", "NumPy"]),
        ("uniform", ["torch.randn", "leave out --onnx"]),
        ("object", ["outputs include Normal", "only tensors"]),
        ("no example", ["an example of each argument"]),
    ],
)
def test_a_model_that_cannot_be_exported_is_explained(oddity, words, call):
    error = refused(call, odd(oddity), "--onnx")
    assert all(word in error for word in words), error
    assert not Path("exports").exists()


def test_what_is_missing_is_named(run, call, monkeypatch):
    Store.open("sweep").write_json(sweep.FILE, dict.fromkeys(sweep._KEYS) | {"best": None})
    assert "is a sweep" in refused(call, "sweep")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "needs onnxscript" in refused(call, run, "--onnx")
    shutil.rmtree(Path(run, "checkpoints"))
    assert "no checkpoint yet" in refused(call, run)
