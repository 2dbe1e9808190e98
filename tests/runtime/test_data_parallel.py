"""Data-parallel runs: their arithmetic on plain gloo, and their failures on a real Ray Train."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

import rlplatform
from rlplatform.core.stopping import Stop
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.runtime.local_context import LocalContext
from rlplatform.runtime.placement import place
from rlplatform.storage.store import Store
from tests.algorithms.classifier import samples as classifier
from tests.algorithms.diffusion import samples as diffusion
from tests.algorithms.imitation import samples as imitation
from tests.helpers import (
    COMMAND,
    alive,
    assert_identical,
    assert_same_run,
    has_checkpoint,
    rows,
    started,
    wait_until,
)
from tests.runtime.gloo import on_gloo, run_ranks
from tests.runtime.ranked import train_a_line

pytestmark = pytest.mark.integration
TWO = {"runtime": "ray", "workers": 2}

# Seven episodes of eleven frames are validated: an odd number, in two batches.
CLASSIFIER = classifier.QUICK | {"preset": "classifier-cnn", "name": "ranks"}
CLASSIFIER |= {"experiment": "tests.runtime.ranked:WatchedClassifier"}
CLASSIFIER |= {"dataset.validation": 0.5, "lr": 1e-4, "model.dropout": 0, "batch_size": 7}
CLASSIFIER |= {"steps": 200, "eval_every": 20, "keep_checkpoints": 99}

PLANNER = diffusion.QUICK | {"preset": "diffusion"}
PLANNER |= {"experiment": "tests.runtime.ranked:WatchedPlanner"}
PLANNER |= {"model.denoiser": "examples.denoiser:Attending", "model.kwargs": {"width": 16}}
PLANNER |= {"noise.mask": "multi", "sampler.deterministic": False, "train_windows": 300}
PLANNER |= {"lr": 1e-4, "classifier_lr": 1e-4, "batch_size": 15, "halve_every": 32}
PLANNER |= {"steps": 50, "eval_every": 20, "keep_checkpoints": 99}


def state(run, step, name):
    saved = {each.step: each for each in checkpoint_manager.readable(Store.open(run))}
    return saved[step].read(name)


def weights(run, step):
    return state(run, step, "model")["weights"]


def largest_difference(one, other):
    return max(float((one[key] - other[key]).abs().max()) for key in one)


def evaluations(run, name):
    return [row[name] for row in rows(run) if "eval/loss" in row]


def test_the_trainer_makes_the_same_updates_on_three_ranks_as_on_one():
    ((model, losses, mapped),) = train_a_line(LocalContext(torch.device("cpu"), Stop()), None)
    placement = place(resolve("diffusion", {"workers": 3, "device": "cpu"}).config, None)
    ranks = run_ranks(train_a_line, placement, None)
    assert len(ranks) == 3
    for rank in ranks:
        assert_identical(rank[0], ranks[0][0])
        torch.testing.assert_close(rank[0], model)
        assert rank[1:] == (pytest.approx(losses, rel=1e-5), mapped)


def test_two_planner_ranks_match_one_and_resume_bit_identically():
    one = rlplatform.run(PLANNER, name="one", steps=20)
    with on_gloo():
        two = rlplatform.run(PLANNER | TWO, name="two", accumulate=2)
        Path("die-once").touch()
        killed = rlplatform.run(PLANNER | TWO, name="killed", accumulate=2)
    assert set(evaluations(two, "eval/rank_difference")) == {0}
    assert rows(two)[0] == rows(one)[0]
    assert rows(two)[4]["train/loss"] == pytest.approx(rows(one)[4]["train/loss"], rel=1e-5)
    for name in ("planner", "networks"):
        ours, theirs, first = state(two, 20, name), state(one, 20, name), state(one, 0, name)
        # The gradient of a key's bias is only rounding error, which Adam scales up like any other.
        for key in (key for key in ours if not key.endswith("in_proj_bias")):
            torch.testing.assert_close(ours[key], theirs[key], atol=1e-5, rtol=0)
        assert max((theirs[key] - first[key]).abs().max() for key in first if "bias" in key) > 2e-4
    assert evaluate(two, {}).metrics.keys() == two.metrics.keys()

    assert "started again from step 30" in Path(killed, "log.txt").read_text()
    assert killed.metrics == two.metrics
    assert_same_run(killed, two, diffusion.STATES)
    assert diffusion.predictions(killed) == diffusion.predictions(two)
    assert len(rlplatform.load(killed).plans(torch.ones(32), torch.ones(32))[0].steps) == 3


def test_two_imitation_ranks_match_one_and_resume_bit_identically():
    imitation.detours(policy="random", **{"env.camera": 16, "env.max_episode_steps": 9})
    settings = imitation.DETOUR | {"env.camera": 16, "env.max_episode_steps": 3, "lr": 1e-4}
    settings |= {"experiment": "tests.runtime.ranked:WatchedImitation", "eval_episodes": 27}
    settings |= {"dataset.holdout": 0.5, "keep_checkpoints": 99}
    one = imitation.train(settings, name="one")
    with on_gloo():
        two = imitation.train(settings | TWO, name="two")
        Path("die-once").touch()
        killed = imitation.train(settings | TWO, name="killed")
    assert {row.get("eval/rank_difference", 0) for row in rows(two)} == {0}
    assert rows(two)[0] == rows(one)[0]
    for key in ("train/loss", "eval/action_error"):
        assert rows(two)[-1][key] == pytest.approx(rows(one)[-1][key], rel=1e-4)
    for name in imitation.STATES:
        ours, theirs, first = state(two, 8, name), state(one, 8, name), state(one, 0, name)
        # A softmax ignores its scores' bias, whose gradient is therefore only rounding error.
        ours = {key: x for key, x in ours.items() if not key.endswith("scores.bias")}
        assert largest_difference(ours, theirs) < 1e-5 < 0.1 * largest_difference(ours, first)
    assert "started again from step 4" in Path(killed, "log.txt").read_text()
    assert_same_run(killed, two, imitation.STATES)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The classifier's settings, a run of one rank, and a run of two."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch, on_gloo():
        patch.chdir(folder)
        patch.setenv("RLPLATFORM_CACHE", str(folder / "cache"))
        settings = CLASSIFIER | {"dataset.path": str(classifier.dataset(folder / "set", 14))}
        one = rlplatform.run(settings, name="one", steps=20)
        return settings, one, rlplatform.run(settings | TWO, name="two")


def test_two_classifier_ranks_hold_equal_weights_and_match_one(runs):
    _, one, two = runs
    assert set(evaluations(two, "eval/ranks")) == {2}
    assert set(evaluations(two, "eval/rank_difference")) == {0}
    assert largest_difference(weights(one, 20), weights(two, 20)) < 1e-5
    assert largest_difference(weights(one, 20), weights(one, 0)) > 1e-3
    assert rows(two)[1]["train/draw_difference"] > 0
    assert rows(two)[0] == rows(one)[0] | {"eval/ranks": 2}
    assert evaluate(two, {}).metrics == two.metrics | {"eval/ranks": 1}


def test_without_synchronised_gradients_they_do_not(runs):
    settings, one, _ = runs
    with on_gloo():
        result = rlplatform.run(settings | TWO, name="unsynchronised", steps=20)
    assert rows(result)[-1]["eval/rank_difference"] > 1e-3
    assert largest_difference(weights(one, 20), weights(result, 20)) > 1e-4


def test_an_error_in_one_rank_reaches_the_caller_and_is_not_retried(runs, ray):
    with pytest.raises(ZeroDivisionError, match="in the second rank") as raised:
        rlplatform.run(runs[0] | TWO, name="broken")
    assert raised.value.__notes__[-1].startswith("In rank 1:")
    assert "started again" not in Path("runs/broken/log.txt").read_text()


def test_a_killed_rank_a_killed_driver_and_ctrl_c_all_end_bit_identical(runs, ray):
    (settings, _, whole), run = runs, "runs/ranks"

    def ranks():
        return [psutil.Process(int(Path(f"rank{rank}.pid").read_text())) for rank in (0, 1)]

    def wait_for_another_checkpoint():
        last = checkpoint_manager.last(Store.open(run)).step
        wait_until(lambda: has_checkpoint(run, last + 10))

    Path("a.yaml").write_text(json.dumps(settings | TWO))
    command = [*COMMAND, "run", "a.yaml", "--json"]
    with started(command) as driver:
        wait_until(lambda: has_checkpoint(run, 10))
        ranks()[1].kill()
        wait_until(lambda: "started again" in Path(run, "log.txt").read_text())
        wait_for_another_checkpoint()
        orphans = ranks()
        driver.kill()
    wait_until(lambda: not alive(orphans))
    with started(command) as driver:
        wait_for_another_checkpoint()
        os.killpg(driver.pid, signal.SIGINT)
        stopped = json.loads(driver.communicate()[0])
    assert (driver.returncode, stopped["status"]) == (130, "stopped")
    ours, theirs = (checkpoint_manager.last(Store.open(each)) for each in (run, whole))
    assert 0 < stopped["resumed_from"] < ours.step < theirs.step
    assert rows(run) == rows(whole)[: len(rows(run))]
    step = ours.step // 10 * 10
    assert_identical(weights(run, step), weights(whole, step))

    # One rank can continue what two ranks saved.
    result = rlplatform.run(settings, steps=step + 20)
    assert result.resumed_from == ours.step
    assert largest_difference(weights(result, step + 20), weights(whole, step + 20)) < 1e-4
