"""Data-parallel runs on a real Ray Train."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import rlplatform
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.classifier.samples import QUICK, dataset
from tests.helpers import (
    COMMAND,
    alive,
    assert_identical,
    has_checkpoint,
    rows,
    started,
    wait_until,
)

# Seven episodes of eleven frames are validated: an odd number, in two batches.
SETTINGS = QUICK | {"preset": "classifier-cnn", "experiment": "tests.runtime.ranked:Watched"}
SETTINGS |= {"dataset.validation": 0.5, "lr": 1e-4, "model.dropout": 0, "batch_size": 7}
SETTINGS |= {"steps": 200, "eval_every": 20, "keep_checkpoints": 99}
TWO = {"runtime": "ray", "workers": 2}


def weights(run, step):
    found = next(each for each in checkpoint_manager.readable(Store.open(run)) if each.step == step)
    return found.read("model")["weights"]


def furthest(one, other):
    return max(float((one[key] - other[key]).abs().max()) for key in one)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The settings, a run of one rank, and a run of two."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("RLPLATFORM_CACHE", str(folder / "cache"))
        settings = SETTINGS | {"dataset.path": str(dataset(folder / "set", 14))}
        one = rlplatform.run(settings, name="one", steps=20)
        return settings, one, rlplatform.run(settings | TWO, name="two")


def test_two_ranks_hold_equal_weights_and_match_one(runs):
    _, one, two = runs
    assert {(row["eval/ranks"], row["eval/apart"]) for row in rows(two) if "eval/loss" in row} == {
        (2, 0)
    }
    assert furthest(weights(one, 20), weights(two, 20)) < 1e-5
    assert furthest(weights(one, 20), weights(one, 0)) > 1e-3
    assert rows(two)[1]["train/draws_apart"] > 0
    assert rows(two)[0] == rows(one)[0] | {"eval/ranks": 2}
    assert evaluate(two, {}).metrics == two.metrics | {"eval/ranks": 1}


def test_without_synchronised_gradients_they_do_not_and_an_error_is_not_retried(runs):
    settings, one, _ = runs
    with pytest.raises(ZeroDivisionError, match="in the second rank"):
        rlplatform.run(settings | TWO, name="unsynchronised")
    assert rows("runs/unsynchronised")[-1]["eval/apart"] > 1e-3
    assert furthest(weights(one, 20), weights("runs/unsynchronised", 20)) > 1e-4
    assert "started again" not in Path("runs/unsynchronised/log.txt").read_text()


def test_a_killed_worker_a_killed_driver_and_ctrl_c_all_end_bit_identical(runs):
    settings, _, whole = runs
    Path("a.yaml").write_text(json.dumps(settings | TWO))
    command = [*COMMAND, "run", "a.yaml", "--json"]
    with started(command) as driver:
        wait_until(lambda: has_checkpoint("runs/judge", 20))
        os.kill(int(Path("rank1.pid").read_text()), signal.SIGKILL)
        wait_until(lambda: "started again" in Path("runs/judge/log.txt").read_text())
        last = checkpoint_manager.last(Store.open("runs/judge")).step
        wait_until(lambda: has_checkpoint("runs/judge", last + 20))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    wait_until(lambda: not alive(family))
    last = checkpoint_manager.last(Store.open("runs/judge")).step
    with started(command) as driver:
        wait_until(lambda: has_checkpoint("runs/judge", last + 10))
        os.killpg(driver.pid, signal.SIGINT)
        stopped = json.loads(driver.communicate()[0])
    assert (driver.returncode, stopped["status"]) == (130, "stopped")
    ours, theirs = (checkpoint_manager.last(Store.open(run)) for run in ("runs/judge", whole))
    assert 0 < stopped["resumed_from"] < ours.step < theirs.step
    assert rows("runs/judge") == rows(whole)[: len(rows("runs/judge"))]
    step = ours.step // 10 * 10
    assert_identical(weights("runs/judge", step), weights(whole, step))

    # What two ranks saved goes on in one.
    result = rlplatform.run(settings, steps=step + 20)
    assert result.resumed_from == ours.step
    assert furthest(weights(result, step + 20), weights(whole, step + 20)) < 1e-4
