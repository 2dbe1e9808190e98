import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import rlplatform
from rlplatform.algorithms.classifier.model import Classifier, Head, Network
from rlplatform.core.spaces import Input
from rlplatform.export import check, onnx_model, program
from rlplatform.export.overrides import MatmulResize
from rlplatform.export.signature import call_of
from rlplatform.nn.backbones import SmallCNN
from tests.algorithms.classifier.samples import backbone, dataset, folders, train
from tests.export.samples import export, in_new_folder


def assert_same(files, model, frames):
    expected = model(frames), model.is_success(frames)
    assert_close(files.module(frames), expected, rtol=0, atol=1e-6)
    found = files.onnx({f"frames/{name}": x for name, x in frames.items()})
    assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The export and the model of a run that learned three colours, whose backbone is now gone."""
    with in_new_folder(tmp_path_factory):
        folders(classes=("success", "trying", "dropped"))
        run = train(steps=40, eval_every=40, lr=0.01, **{"model.backbone": backbone()})
        shutil.rmtree("backbone")
        files, model = export(run, "--onnx"), rlplatform.load(run)
        shutil.rmtree(run)
    return files, model


@pytest.mark.integration
def test_the_description_has_the_classes_and_the_threshold(resnet):
    files, model = resnet
    assert files.about["classes"] == list(model.classes) and len(model.classes) == 3
    assert (files.about["success_class"], files.about["threshold"]) == ("success", model.threshold)
    assert files.about["inputs"][0]["free_axes"] == [0, 1, 2]


@pytest.mark.integration
@pytest.mark.parametrize("sides", [(32, 32), (100, 37), (11, 20)])
def test_three_classes_and_the_threshold_hold_at_any_resolution(resnet, sides):
    files, model = resnet
    pictures = torch.randint(60, (3, *sides, 3), generator=torch.Generator(), dtype=torch.uint8)
    pictures += 150 * torch.eye(3, dtype=torch.uint8)[:, None, None]
    assert_same(files, model, {model.cameras[0]: pictures})
    assert_same(files, model, {model.cameras[0]: pictures[:1]})
    assert files.module({model.cameras[0]: pictures})[1].tolist() == [True, False, False]


@pytest.mark.integration
def test_a_transformer_backbone_is_inside_the_files():
    dataset()
    run = train(steps=2, **{"model.backbone": backbone("dinov2"), "model.image_size": 48})
    shutil.rmtree("backbone")
    files, model = export(run, "--onnx"), rlplatform.load(run)
    shutil.rmtree(run)
    frames = torch.randint(256, (2, 48, 64, 3), dtype=torch.uint8)
    assert_same(files, model, dict.fromkeys(model.cameras, frames))


@pytest.mark.integration
def test_of_two_cameras_the_cropped_one_keeps_its_resolution():
    cameras = [
        Input((name,), "image", (30, 40, 3), "uint8", "h w c", 0, 255, crop, (20, 24))
        for name, crop in (("front", None), ("wrist", (2, 4, 25, 30)))
    ]
    network = Network(SmallCNN(), Head(2 * 64 * 17, 8, 2)).requires_grad_(False)
    model = Classifier(network, cameras, ["no", "yes"], 1, 0.0).eval()
    with torch.no_grad():
        call = call_of(model, None)
        module = program.from_bytes(program.to_bytes(model, call))
        onnx = onnx_model.to_bytes(model, call, 0, list(call.outputs))
        assert check.check_onnx(onnx, call, 0)["largest_difference"] < 1e-3
    shapes = {"wrist": (1, 30, 40, 3), "front": (1, 50, 50, 3)}
    frames = {name: torch.randint(256, shape, dtype=torch.uint8) for name, shape in shapes.items()}
    assert_close(module(frames)[0], model(frames))
    with pytest.raises((AssertionError, RuntimeError), match="wrist"):
        module(dict.fromkeys(frames, frames["front"]))


@pytest.mark.parametrize("before", [(480, 640), (31, 17), (24, 20), (8, 9)])
def test_resizing_for_onnx_is_antialiased_as_in_torch(before):
    x = 255 * torch.rand(1, 2, *before)
    expected = F.interpolate(x, (24, 20), mode="bilinear", antialias=True)
    with MatmulResize():
        found = F.interpolate(x, (24, 20), mode="bilinear", antialias=True)
    np.testing.assert_allclose(found, expected, atol=2e-3)
