"""Helpers that export a run and open its files, and predictors that have one oddity each."""

import io
import json
import os
import sys
import tempfile
import zipfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import rlplatform
from examples.regression import Regression, Settings
from rlplatform.cli import main
from tests.helpers import ROOT, SINE


class Answer(NamedTuple):
    value: torch.Tensor
    word: torch.Tensor


class Odd(nn.Module):
    def __init__(self, inner, oddity):
        super().__init__()
        self.inner, self.oddity = inner, oddity

    def forward(self, x, more):
        y = self.inner(x)
        match self.oddity:
            case "branches":
                return y if y.sum() > 0 else -y
            case "len":
                return y.reshape(len(x), 1)
            case "numpy":
                return y + np.random.default_rng().normal()
            case "uniform":
                return y + torch.rand_like(y)
            case "object":
                return torch.distributions.Normal(y, 1, validate_args=False)
        word = nn.functional.one_hot(more["word"], 3)
        return Answer(y + torch.randn_like(y), word + torch.randn(x.shape[0], 3))


class OddSettings(Settings):
    oddity: str = rlplatform.setting("", "What the predictor does.")


class OddRegression(Regression):
    Config = OddSettings

    @classmethod
    def predictor(cls, config, checkpoint):
        model, _ = super().predictor(config, checkpoint)
        examples = (torch.zeros(1, 1), {"word": torch.tensor([2])})
        return Odd(model, config.oddity), () if config.oddity == "no example" else examples


def odd(oddity=""):
    experiment = f"{__name__}:OddRegression"
    return rlplatform.run(SINE, experiment=experiment, oddity=oddity, steps=1).run


@contextmanager
def in_new_folder(tmp_path_factory):
    """Give a module's fixture what every test has: an empty folder and cache of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("module"))
        patch.setenv("RLPLATFORM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def export(run, *flags):
    """Run the command, which must print nothing but its progress, even from C++ code."""
    with tempfile.TemporaryFile("a+") as errors, redirect_stdout(io.StringIO()) as out:
        original = os.dup(2)
        os.dup2(errors.fileno(), 2)
        try:
            with redirect_stderr(errors), pytest.raises(SystemExit) as exit:
                main(["export", os.fspath(run), "--json", *flags])
        finally:
            os.dup2(original, 2)
            os.close(original)
        errors.seek(0)
        lines = errors.readlines()
    assert exit.value.code == 0 and all(x.startswith("Making model.") for x in lines), lines
    return Files(json.loads(out.getvalue())["out"])


class Files:
    """An export, opened as a user opens it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.about = json.loads((self.folder / "model.json").read_text())
        self._working_folder = Path.cwd()

    @cached_property
    def module(self):
        return torch.export.load(self.folder / "model.pt2").module()

    @cached_property
    def _session(self):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.folder / "model.onnx", options)

    def onnx(self, inputs):
        names = [each["name"] for each in self.about["outputs"]]
        found = self._session.run(names, {name: np.asarray(x) for name, x in inputs.items()})
        return tuple(map(torch.from_numpy, found))

    def assert_no_paths(self):
        with zipfile.ZipFile(self.folder / "model.pt2") as archive:
            contents = [archive.read(name) for name in archive.namelist()]
        contents += [(self.folder / name).read_bytes() for name in ("model.json", "model.onnx")]
        for place in (ROOT, sys.prefix, self._working_folder):
            assert not any(f"{place}/".encode() in content for content in contents)

    def noise(self, batch):
        return torch.randn(batch, self.about["onnx"]["noise_shape"][1])


def seeded(function, *arguments):
    torch.manual_seed(7)
    with torch.no_grad():
        return function(*arguments)
