"""A tiny use of every library, for `make test-newest` and `make test-lowest`.

The other tiers do not collect this file, since they test the same things in more depth.
"""

import json
from pathlib import Path

import pytest
import torch

import rlplatform
from tests.algorithms.classifier.samples import backbone
from tests.data import files, layouts
from tests.helpers import PATIENCE, ROOT, TINY
from tests.sweeps.samples import hill

pytestmark = pytest.mark.integration
RELEASED = ROOT / "tests/runs/released"
CAMERA = f"dataset.path={RELEASED / 'recordings/camera'}"
SMALL = "env.max_episode_steps=20", "warmup_steps=20", "eval_episodes=1", "planner.iterations=1"
SHALLOW = "horizon=1", "model.layer_norm=false"  # A smaller graph is exported sooner.
LOOPED = "sampler.method=ddpm", "noise.levels=3"  # Older releases of torch cannot export a loop.
MIMIC = "runtime=local", "model.backbone=cnn", "model.sampling_steps=1", "model.mlp.blocks=1"
# Each experiment's config and settings, and the steps that it takes before and after a resume.
CASES = {
    "tdmpc on ray": ("tdmpc-pendulum", (*SMALL, *SHALLOW), 40, 80),
    "tdmpc2": (RELEASED / "tdmpc2.yaml", SHALLOW, 40, 80),
    "fowm from videos": (
        RELEASED / "offline-tdmpc.yaml",
        (CAMERA, "env.camera=16", *SHALLOW),
        0,
        20,
    ),
    "classifier": (RELEASED / "classifier.yaml", ("sample_pictures=2",), 5, 10),
    "pretrained classifier": (RELEASED / "classifier.yaml", ("model.backbone=./backbone",), 5, 10),
    "diffusion on ray": (RELEASED / "diffusion.yaml", ("runtime=ray", *LOOPED), 5, 10),
    "imitation": ("imitation", (CAMERA, *MIMIC), 2, 4),
    "sac": (RELEASED / "sac.yaml", (), 60, 120),
    "ppo": (RELEASED / "ppo.yaml", (), 64, 128),
}
TO_ONNX = ("tdmpc on ray", "classifier", "imitation", "diffusion on ray")


@pytest.fixture
def answer(call):
    def answer(*arguments):
        status, output, errors = call(*arguments, "--json")
        assert status == 0, output + errors
        # The tests' Ray stays connected after a command, and goes on printing its workers' lines.
        return json.loads(next(line for line in output.splitlines() if line.startswith("{")))

    return answer


def test_this_machine_is_in_order(answer, monkeypatch):
    monkeypatch.setattr("rlplatform.doctor.command.PATIENCE", PATIENCE)
    assert answer("doctor")["ok"]


@pytest.mark.parametrize("case", CASES)
def test_each_experiment_trains_resumes_and_exports(case, answer, ray):
    config, settings, first, second = CASES[case]
    if "pretrained" in case:
        backbone()
    stopped = answer("run", config, "name=it", *settings, f"steps={first}")
    sooner = ["runtime=local", "tracking.uri=off"] if case.endswith("on ray") else []
    resumed = answer("resume", "runs/it", f"steps={second}", *sooner)
    assert (resumed["status"], resumed["resumed_from"]) == ("finished", stopped["step"])
    assert resumed["step"] > stopped["step"]
    assert all(x.isfinite().all() for x in rlplatform.load("runs/it").parameters())

    flags = ["--onnx"] if case in TO_ONNX else []
    checks = answer("export", "runs/it", "--out", "robot", *flags)["checks"]
    assert checks["model.pt2"]["agreed"] > 0 and ("model.onnx" in checks) == (case in TO_ONNX)
    assert torch.export.load("robot/model.pt2").graph.nodes
    if config == "tdmpc-pendulum":
        assert list(Path("runs/it/media").glob("*.mp4")) and Path("runs/mlflow.db").exists()


def test_datasets_are_read_and_recorded(answer):
    examples = answer("data", "inspect", ROOT / "examples/reach_demos")
    assert examples["cameras"] and examples["episodes"] >= 30
    assert answer("data", "inspect", files.lerobot("pictures", camera="png"))["frames"] == 18
    assert answer("data", "inspect", files.minari("minari"))["episodes"] == 11
    assert answer("data", "inspect", layouts.robomimic("lift.hdf5"))["masks"]["valid"] == [2]
    assert answer("data", "inspect", layouts.zipped(layouts.jpeg_xl("umi")))["cameras"] == ["img"]
    answer("data", "record", "random", "recorded", "env.camera=16", "--config", TINY)
    assert answer("data", "inspect", "recorded")["cameras"]


def test_a_sweep_is_run_and_compared(answer, ray):
    sweep = hill(space={"x": {"uniform": [0, 1]}}, search="optuna", budget={"trials": 2})
    assert [trial["status"] for trial in rlplatform.tune(sweep).trials] == ["finished"] * 2
    answer("compare", "runs/hill", "--out", "comparison")
    assert list(Path("comparison").glob("*.html"))


def test_a_run_of_an_earlier_release_is_loaded():
    for name in ("offline-tdmpc", "tdmpc2", "classifier", "diffusion", "sac", "ppo"):
        assert list(rlplatform.load(RELEASED / name).parameters())
