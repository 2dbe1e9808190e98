"""The diffusion planner."""

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform.algorithms.diffusion import process
from rlplatform.nn.diffusion import cosine_schedule
from tests.algorithms.classifier.samples import backbone
from tests.algorithms.diffusion.samples import own_videos, picture, train
from tests.export.samples import export, in_new_folder, seeded

pytestmark = pytest.mark.integration
RANDOM = {"sampler.deterministic": False, "sampler.steps": 2}
OWN = {"model.denoiser": "examples.denoiser:Attending"}
UNET = {"model.multipliers": [1, 2], "model.denoiser": "pdpp", "model.width": 64, "horizon": 2}


@pytest.mark.parametrize(
    ("settings", "draws"),
    [
        (RANDOM | UNET | {"sampler.method": "ddpm", "noise.levels": 4, "oracle": "task"}, 4),
        (RANDOM | OWN | {"sampler.steps": 1, "sampler.clamp": True, "oracle": "ends"}, 1),
    ],
    ids=["unet-ddpm", "own-ddim"],
)
def test_the_same_noise_gives_the_same_plans(settings, draws, monkeypatch):
    with monkeypatch.context() as patch:  # From zeros, a U-Net long has one plan for everything.
        patch.setattr(torch.nn.init, "zeros_", lambda x: torch.nn.init.normal_(x, std=0.1))
        run = train(**settings)
    files, planner = export(run, "--onnx", "--checkpoint", "last"), rlplatform.load(run, "last")
    assert (files.about["steps"], files.about["tasks"]) == (planner.steps, planner.tasks)
    assert files.about["caveats"] == run.caveats
    assert "oracle" in files.about["caveats"]
    shape = planner.horizon, len(planner.steps)
    assert files.about["onnx"]["noise_shape"] == [1, draws * np.prod(shape)]

    for batch in (1, 20):
        inputs = {
            x: torch.randn(batch, files.about["inputs"][0]["shape"][1]) for x in ("start", "goal")
        }
        inputs["task"] = torch.randint(len(planner.tasks), (batch,))
        expected = seeded(planner, *inputs.values())
        assert seeded(files.module, *inputs.values()).equal(expected)
        torch.manual_seed(7)
        inputs["noise"] = torch.cat(
            [torch.randn(batch, *shape).flatten(1) for _ in range(draws)], 1
        )
        assert files.onnx(inputs)[0].equal(expected)
    assert len(expected.unique(dim=0)) > 1
    files.assert_no_paths()

    inputs["goal"][3, 0] = torch.nan
    with pytest.raises(RuntimeError, match="not finite"):
        files.module(inputs["start"], inputs["goal"], inputs["task"])
    with pytest.raises(Exception, match="out of data bounds"):
        files.onnx(inputs)


@pytest.mark.parametrize("steps", [None, 1, 7], ids=["ddpm", "ddim-1", "ddim-7"])
def test_the_looped_samplers_are_the_papers(steps):
    alpha_bar, x = cosine_schedule(30), torch.randn(3, 2, 5)

    def denoise(x, level):
        return (3 * x + level).sin() / 4

    def normal():
        return torch.randn(x.shape)

    if steps:
        expected = process.ddim(denoise, x, alpha_bar, steps)
        schedule = process.ddim_steps(alpha_bar, steps)
    else:
        expected = seeded(process.ddpm, denoise, x, alpha_bar, normal)
        schedule = process.ddpm_steps(alpha_bar)
    torch.testing.assert_close(
        seeded(process.sample_in_loop, denoise, x, schedule, normal), expected
    )


@pytest.fixture(scope="module")
def from_videos(tmp_path_factory):
    """The export and the planner of a deterministic run on videos."""
    with in_new_folder(tmp_path_factory):
        own_videos()
        settings = {"model.backbone": backbone(), "model.image_size": 32, "sampler.steps": 2}
        settings |= {"dataset.path": "own/steps.csv", "steps": 200, "eval_every": 200}
        run = train(**settings, checkpoint_every=200, classifier_lr=0.01, lr=0.01)
        return export(run, "--onnx"), rlplatform.load(run)


def test_a_run_on_videos_plans_from_pictures(from_videos):
    files, _ = from_videos
    start, goal = (torch.from_numpy(picture(step))[None] for step in (5, 7))
    for plan in (files.module(start, goal), *files.onnx({"start": start, "goal": goal})):
        assert [files.about["steps"][step] for step in plan[0]] == ["heat", "butter", "eat"]


def test_a_deterministic_planner_takes_no_noise_and_gives_the_same_plans(from_videos):
    files, planner = from_videos
    assert files.about["onnx"]["noise_shape"] is None and not files.about["caveats"]
    start, goal = (torch.tensor(np.stack([picture(n % k) for n in range(20)])) for k in (8, 7))
    expected = planner(*(planner._encoder(x).repeat(1, 3) for x in (start, goal)))
    assert files.module(start, goal).equal(expected) and len(expected.unique(dim=0)) > 1
    assert files.onnx({"start": start, "goal": goal})[0].equal(expected)
    files.assert_no_paths()
