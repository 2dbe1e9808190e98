"""An exported imitation policy keeps its own history and chunks, as the loaded one does."""

import json

import pytest
import torch
from torch.testing import assert_close

import rlplatform
from tests.algorithms.classifier.samples import backbone
from tests.algorithms.imitation.samples import SMALL_HEADS, dataset, observation, train, two_tasks
from tests.data import files
from tests.export.samples import export, seeded

pytestmark = pytest.mark.integration


def follow(exported, policy, **more):
    """Both files act as `policy` does, through three chunks."""
    ours = theirs = onnx = torch.zeros(exported.about["state_shape"])
    names = [x["name"].removeprefix("observation/") for x in exported.about["inputs"]]
    for step in range(5):
        seen = {k: torch.tensor(x)[None] for k, x in observation(step).items() if k in names}
        expected, ours = seeded(policy, seen, ours)
        action, theirs = seeded(exported.module, seen, theirs, *more.values())
        inputs = {f"observation/{key}": x for key, x in seen.items()} | more
        if policy.noise_size:
            inputs["noise"] = seeded(exported.noise, 1)
        other, onnx = exported.onnx(inputs | {"state": onnx})
        assert_close(action, expected)
        assert_close(other, expected, atol=1e-4, rtol=0)


def test_a_policy_on_a_frozen_backbone_names_its_joints_and_rests_between_chunks():
    info = dataset(camera="binary") / "meta/info.json"
    features = json.loads(info.read_text())["features"]
    features["action"]["names"] = ["shoulder", "gripper"]
    files.edit_json(info, features=features)
    settings = {"model.backbone": backbone(), "dataset.relative_to": "state[0:1]"}
    run = train(settings, {"dataset.angles": "action[1:2]", "model.sampling_steps": 1})
    exported = export(run, "--onnx")
    follow(exported, rlplatform.load(run))
    exported.assert_no_paths()
    assert exported.about["joints"] == ["shoulder", "gripper"]
    assert exported.about["state_joints"] == {
        "observation.state": ["observation.state[0]", "observation.state[1]"]
    }

    seen = {key: torch.tensor(x)[None] for key, x in observation().items()}
    state, convolves = torch.zeros(exported.about["state_shape"]), []
    for _ in range(3):
        with torch.no_grad(), torch.profiler.profile() as profile:
            _, state = exported.module(seen, state)
        convolves.append(any("conv" in event.name for event in profile.events()))
    assert convolves == [True, False, True]


def test_one_export_takes_the_task_as_a_number():
    two_tasks()
    run = train({"model.ensemble": 0.01, "model.history": 1, "model.sampling_steps": 1})
    exported = export(run, "--onnx")
    assert exported.about["tasks"] == ["go left", "go/right"]
    follow(exported, rlplatform.load(run).for_task("go/right"), task=torch.tensor([1]))


@pytest.mark.parametrize("head", ["act", "diffusion"])
def test_the_papers_networks_export(head):
    dataset(camera="binary")
    settings = {"model.head": head, "model.denoiser": "unet", "model.sampling_steps": 100}
    run = train(settings, {f"model.{key}": x for key, x in SMALL_HEADS.items()}, steps=2)
    follow(export(run, "--onnx"), rlplatform.load(run))
