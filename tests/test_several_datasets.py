"""Whole runs and commands that are given a list of datasets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.classifier.sampling import BalancedSampler
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import evaluate
from rlplatform.rl.inputs import open_task
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.sweeps.driver import dry_run, plan_sweep
from tests.algorithms.classifier import samples
from tests.data import files
from tests.helpers import LIGHT, assert_same_run, rows

OFFLINE = LIGHT | {"env": {}, "steps": 0, "log_every": 4, "eval_every": 4}


@pytest.fixture
def two():
    files.lerobot("old", camera=None), files.lerobot("new", camera=None, lengths=(4, 9))


@pytest.mark.parametrize("words", [["old", "new"], ["[old, new: 2]"]])
def test_inspect_sees_them_as_one(two, call, words):
    status, out, log = call("data", "inspect", *words, "dataset.exclude=0", "--json")
    assert (status, json.loads(out)["lengths"]) == (0, {"1": 7, "2": 6, "3": 4, "4": 9})
    assert "new is episodes 3-4: 13 frames of weight" in log


@pytest.mark.parametrize("seed", range(5))
def test_the_classifier_draws_by_weight_within_balanced_classes(seed):
    generator = np.random.default_rng(seed)
    label = generator.permutation(np.arange(20) < generator.integers(3, 10)).astype(int)
    weight, train = generator.uniform(0.1, 5, 20), np.arange(2, 20)
    chosen, _ = BalancedSampler(label, train, train[:0], 0, seed, weight).draw(0, 8000)
    mass = weight * np.isin(np.arange(20), train)
    expected = mass / np.bincount(label, mass)[label] / 2
    assert np.bincount(chosen, minlength=20) / 8000 == pytest.approx(expected, abs=0.02)


def test_weights_count_between_tasks_too(two):
    files.lerobot("third", camera=None, lengths=(5,))
    tasks = [
        {"name": "a", "dataset.path": ["old", {"new": 2}]},
        {"name": "b", "dataset.path": {"third": 10}},
    ]
    settings = {"env.tasks": tasks, "offline_steps": 4, "dataset.holdout": 0}
    with open_task(resolve(OFFLINE, settings).config, StartInfo("train", None)) as inputs:
        row = MixedReplay(inputs.dataset, True, 40, 2, 1, 1).sample(0, 1, 8000, 8000)["row"]
    shares = np.histogram(row, [-42, -21, -6, 0])[0] / 8000
    assert shares == pytest.approx(np.array([18, 2 * 13, 10 * 5]) / 94, abs=0.02)


@pytest.mark.integration
def test_an_agent_continues_exactly_after_a_move_and_notes_a_new_weight(two, caplog):
    def train(name, steps, path):
        return rlplatform.run(OFFLINE, name=name, offline_steps=steps, **{"dataset.path": path})

    whole, even = train("whole", 8, ["old", {"new": 5}]), train("even", 8, ["old", "new"])
    assert rows(whole) != rows(even)
    paused = train("paused", 4, ["old", {"new": 5}])
    shutil.move("new", "moved")
    with pytest.raises(InputError, match="has the fingerprint"):
        train("paused", 8, ["old"])
    train("paused", 8, ["old", {"moved": 5}])
    assert_same_run(paused.run, whole.run)
    assert "eval/loss" in evaluate(paused.run, {}).metrics
    train("paused", 12, ["old", {"moved": 2}])
    assert "dataset.path.2.weight was 5.0 and is now 2.0" in Path(paused.run, "log.txt").read_text()


@pytest.mark.integration
def test_a_classifier_learns_from_a_list_at_any_rates_and_resumes_from_its_folder(call):
    samples.dataset("old", 4), samples.dataset("new", 6)
    files.edit_json(Path("new/meta/info.json"), fps=28)
    weighted = {"dataset.path": ["old", {"new": 9}]}
    whole = samples.train(name="whole", **weighted)
    assert rows(whole) != rows(samples.train(name="even", **{"dataset.path": ["old", "new"]}))
    status, _, log = call("resume", whole.run, "steps=25")
    assert (status, rows(whole)[-1]["step"]) == (0, 25), log
    assert call("eval", whole.run)[0] == 0


def test_a_sweep_may_vary_the_list_and_opens_each_option(two):
    def planned(*options):
        sweep = {"name": "mix", "base": OFFLINE | {"offline_steps": 4}}
        sweep["metric"] = {"name": "eval/loss", "mode": "min"}
        return dry_run(plan_sweep(sweep | {"space": {"dataset.path": list(options)}}, {}))[0]

    old, new = (str(Path(name).absolute()) for name in ("old", "new"))
    paths = [each["params"]["dataset.path"] for each in planned("old", ["old", {"new": 3}]).trials]
    assert paths == [old, [old, {"path": new, "weight": 3}]]
    with pytest.raises(InputError, match=r"There is no dataset at .*gone"):
        planned("old", ["old", "gone"])
