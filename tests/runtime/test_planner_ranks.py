"""The procedure planner on a real Ray Train, with a user's own denoiser."""

import json
import signal
from pathlib import Path

import psutil
import pytest
import torch

import rlplatform
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.diffusion.samples import QUICK, STATES, predictions
from tests.helpers import COMMAND, alive, assert_same_run, has_checkpoint, rows, started, wait_until

SETTINGS = QUICK | {"preset": "diffusion", "experiment": "tests.runtime.ranked:WatchedPlanner"}
SETTINGS |= {"model.denoiser": "examples.denoiser:Attending", "model.kwargs": {"width": 16}}
SETTINGS |= {"noise.mask": "multi", "sampler.deterministic": False, "train_windows": 300}
SETTINGS |= {"lr": 1e-4, "classifier_lr": 1e-4, "batch_size": 15, "halve_every": 50}
SETTINGS |= {"steps": 120, "eval_every": 20, "keep_checkpoints": 99}
TWO = {"runtime": "ray", "workers": 2, "accumulate": 2}


def state(run, step, name):
    return next(
        each for each in checkpoint_manager.readable(Store.open(run)) if each.step == step
    ).read(name)


def test_two_ranks_match_one_and_a_killed_run_ends_bit_identical():
    one, two = (
        rlplatform.run(SETTINGS, name="one", steps=20),
        rlplatform.run(SETTINGS | TWO, name="two"),
    )
    assert {row["eval/apart"] for row in rows(two) if "eval/loss" in row} == {0}
    assert rows(two)[0] == rows(one)[0]
    assert rows(two)[4]["train/loss"] == pytest.approx(rows(one)[4]["train/loss"], rel=1e-5)
    for name in ("planner", "networks"):
        ours, theirs, first = state(two, 20, name), state(one, 20, name), state(one, 0, name)
        # A key's bias has no gradient but rounding, which Adam makes as large as any other.
        for key in (key for key in ours if not key.endswith("in_proj_bias")):
            torch.testing.assert_close(ours[key], theirs[key], atol=1e-5, rtol=0)
        assert max((theirs[key] - first[key]).abs().max() for key in first if "bias" in key) > 2e-4
    assert evaluate(two, {}).metrics.keys() == two.metrics.keys()

    Path("a.yaml").write_text(json.dumps(SETTINGS | TWO))
    with started([*COMMAND, "run", "a.yaml"]) as driver:
        wait_until(lambda: has_checkpoint("runs/plan", 30))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not alive(family))
    result = rlplatform.run("a.yaml")
    assert 30 <= result.resumed_from < 120 and result.metrics == two.metrics
    assert_same_run(result, two, STATES)
    assert predictions(result) == predictions(two)
    assert len(rlplatform.load(result).plans(torch.ones(32), torch.ones(32))[0].steps) == 3
