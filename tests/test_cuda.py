"""Whole runs on a CUDA device, against the same runs on the CPU. They skip without one."""

import pytest
import torch

import rlplatform
from tests.algorithms.classifier.samples import backbone
from tests.helpers import ROOT, TINY, rows, summary

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
RELEASED = ROOT / "tests/runs/released"
QUIET = {"runtime": "local", "tracking.uri": "off", "log_every": 5, "eval_every": 10}
# The agents first learn from a dataset, so that both devices are given the same batches.
OFFLINE = {"dataset.path": str(RELEASED / "recordings/states"), "offline_steps": 10}
CAMERA = OFFLINE | {"dataset.path": str(RELEASED / "recordings/camera"), "env.camera": 16}
REACH = {"env.id": "examples.reach:Reach-v0", "env.max_episode_steps": 20}
TASKS = [
    {"id": REACH["env.id"], "dataset.path": OFFLINE["dataset.path"]},
    {"id": "tests.rl.task_samples:Slide", "kwargs.actions": 3},
]
TASK_DATA = {"env.kwargs": {}, "dataset.holdout": 0.3, "round_length": 1}
CLASSIFIER, DIFFUSION = RELEASED / "classifier.yaml", RELEASED / "diffusion.yaml"
UNET = {"model.width": 32, "model.multipliers": [1, 2]}
MIMIC = {"dataset.path": CAMERA["dataset.path"], "model.backbone": "cnn"}
CASES = {
    "fowm": (TINY, CAMERA | {"model.frames": 2, "dataset.holdout": 0.3}),
    "original": (TINY, OFFLINE | {"variant": "original", "collector_device": "learner"}),
    "tdmpc2": (TINY, OFFLINE | {"variant": "tdmpc2", "model.termination": True}),
    "compiled": (TINY, OFFLINE | {"compile": True, "collector_device": "learner"}),
    "extra loss": (TINY, OFFLINE | {"experiment": "examples.extra_loss:DecoderTDMPC"}),
    "bmpc": (TINY, {"variant": "bmpc", "model.termination": "auto", "diagnostics": True}),
    "tasks": (TINY, {"variant": "tdmpc2", "env.tasks": TASKS, "offline_steps": 10, **TASK_DATA}),
    "td3": (
        ROOT / "examples/td3.yaml",
        OFFLINE | REACH | {"target_noise": 0, "eval_video": False, "warmup_steps": 0},
    ),
    "cnn": (CLASSIFIER, {"sample_pictures": 2, "latency": True}),
    "frozen backbone": (CLASSIFIER, {"model.backbone": backbone}),
    "tuned backbone": (CLASSIFIER, {"model.backbone": backbone, "model.fine_tune": True}),
    "flow": ("imitation", MIMIC | {"model.backbone": backbone}),
    "act": ("imitation", MIMIC | {"model.head": "act"}),
    "diffusion policy": (
        "imitation",
        MIMIC | {"model.head": "diffusion", "model.denoiser": "unet"},
    ),
    "mlp planner": (DIFFUSION, {}),
    "pdpp": (DIFFUSION, UNET | {"model.denoiser": "pdpp"}),
    "actiondiffusion": (DIFFUSION, UNET | {"model.denoiser": "actiondiffusion"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_learns_as_on_the_cpu_and_continues_on_either_device(case):
    config, settings = CASES[case]
    settings = QUIET | {key: x() if callable(x) else x for key, x in settings.items()}
    plain = {key: x for key, x in settings.items() if key != "compile"}
    on_cpu = rlplatform.run(config, name="cpu", device="cpu", steps=20, **plain)
    on_gpu = rlplatform.run(config, name="gpu", device="cuda", steps=20, **settings)
    expected, found = (next(r for r in rows(run) if "train/loss" in r) for run in (on_cpu, on_gpu))
    assert found["train/loss"] == pytest.approx(expected["train/loss"], rel=0.02)

    for name, device, chosen in (("gpu", "cuda", settings), ("cpu", "cuda", plain)):
        assert rlplatform.run(config, name=name, device=device, steps=70, **chosen).resumed_from
    result = rlplatform.run(config, name="gpu", device="cpu", steps=100, **plain)
    assert summary(result)["status"] == "finished" and rows(result)[-1]["train/loss"] > 0
    assert all(p.is_cpu and p.isfinite().all() for p in rlplatform.load(result).parameters())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
@pytest.mark.parametrize("config", [TINY, CLASSIFIER, DIFFUSION, RELEASED / "sac.yaml"])
def test_each_experiment_runs_on_a_numbered_gpu_on_ray(config):
    assert rlplatform.run(config, runtime="ray", device="cuda:1").status == "finished"
