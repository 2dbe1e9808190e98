"""Experiments whose predictors have one oddity each, and the files as a user opens them."""

import json
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import rlplatform
from examples.regression import Regression, Settings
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


class Files:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.about = json.loads((self.folder / "model.json").read_text())
        self.module = torch.export.load(self.folder / "model.pt2").module()

    def onnx(self, inputs):
        import onnxruntime

        session = onnxruntime.InferenceSession(self.folder / "model.onnx")
        names = [each["name"] for each in self.about["outputs"]]
        found = session.run(names, {name: np.asarray(x) for name, x in inputs.items()})
        return tuple(map(torch.from_numpy, found))

    def assert_no_paths(self):
        with zipfile.ZipFile(self.folder / "model.pt2") as archive:
            contents = [archive.read(name) for name in archive.namelist()]
        contents += [(self.folder / name).read_bytes() for name in ("model.json", "model.onnx")]
        for place in (ROOT, sys.prefix, Path.cwd()):
            assert not any(f"{place}/".encode() in content for content in contents)

    def noise(self, batch):
        return torch.randn(batch, self.about["onnx"]["noise_shape"][1])


def seeded(function, *arguments):
    torch.manual_seed(7)
    with torch.no_grad():
        return function(*arguments)
