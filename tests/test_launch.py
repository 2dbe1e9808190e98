"""Starting, repeating and changing runs, mostly through the example of a user's experiment."""

import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

import rlplatform
from examples.regression import Regression
from rlplatform import InputError
from rlplatform.config import presets
from rlplatform.launch.spec import spec_for_resume
from tests.helpers import ROOT, SINE, TINY, assert_same_run, cli, rows, snapshot, summary

STATES = ("model", "optimizer")


@pytest.mark.learning
def test_the_example_experiment_learns_its_task():
    result = rlplatform.run(ROOT / "examples/regression.yaml", tracking={"uri": "off"})
    assert (result.status, result.step, result.resumed_from) == ("finished", 1000, None)
    assert result.metrics["eval/loss"] < 0.02  # The noise alone gives 0.01.
    x = torch.linspace(-2, 2, 9)[:, None]
    torch.testing.assert_close(rlplatform.load(result)(x), torch.sin(2 * x), atol=0.2, rtol=0)
    assert "Finished at step 1000" in Path(result, "log.txt").read_text()


def test_the_schedule_logs_evaluates_and_ends_off_the_grid():
    logged = rows(rlplatform.run(SINE, steps=23), timings=True)
    assert [row["step"] for row in logged] == [0, 5, 10, 15, 20, 23]
    assert [row["step"] for row in logged if "eval/loss" in row] == [0, 10, 20, 23]
    assert all(row["phase"] == "train" and row["seconds"] >= 0 for row in logged)


def test_with_no_name_each_call_is_a_new_run_and_the_seed_decides_it():
    one, two, other = (rlplatform.run(SINE, name=None, seed=seed) for seed in (0, 0, 1))
    assert one.run != two.run
    assert one.metrics == two.metrics != other.metrics


def test_a_finished_run_is_left_alone_unless_steps_grows():
    first = rlplatform.run(SINE, steps=20)
    before = snapshot(first)
    for steps in (20, 10):
        again = rlplatform.run(SINE, steps=steps)
        assert (again.status, again.step, again.metrics) == ("finished", 20, first.metrics)
    assert snapshot(first) == before
    assert rlplatform.run(SINE).resumed_from == 20
    assert_same_run(first, rlplatform.run(SINE, name="whole"), STATES)


def test_evaluating_more_often_does_not_change_training():
    often = rlplatform.load(rlplatform.run(SINE, name="a", eval_every=1), "last")
    seldom = rlplatform.load(rlplatform.run(SINE, name="b"), "last")
    assert torch.equal(often[0].weight, seldom[0].weight)


def test_the_callers_generators_and_threads_are_left_as_they_were():
    before = random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()
    rlplatform.load(rlplatform.run(SINE, threads=2))
    assert (random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()) == before


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"width": 9}, "width was 8 and is now 9"),
        ({"seed": 3}, {}, "seed was 3 and is now 0"),
    ],
)
def test_a_fixed_setting_cannot_change(first, second, message):
    result = rlplatform.run(SINE, **first)
    before = snapshot(result)
    with pytest.raises(InputError, match=message):
        rlplatform.run(SINE, steps=50, **second)
    with pytest.raises(InputError, match="experiment was"):
        rlplatform.run(TINY, name="sine")
    assert snapshot(result) == before


def test_a_tunable_setting_applies_and_is_recorded_with_its_step():
    rlplatform.run(SINE, steps=20)
    result = rlplatform.run(SINE, lr=0.1)
    assert summary(result)["changes"] == [{"step": 20, "key": "lr", "from": 3e-3, "to": 0.1}]
    assert rows(result)[-1] != rows(rlplatform.run(SINE, name="whole"))[-1]


def test_a_run_keeps_its_values_when_its_preset_is_retuned(monkeypatch):
    first = rlplatform.run(TINY, steps=40)
    layers = presets.layers
    retuned = {"horizon": 4, "lr": 0.5}
    monkeypatch.setattr(presets, "layers", lambda name: [*layers(name), retuned])
    assert rlplatform.run(TINY, steps=80).resumed_from == first.step
    assert summary(first)["changes"] == []


def test_a_run_that_never_trained_can_be_repeated_with_other_settings():
    broken = {"id": "tests.envs.samples:Counter", "kwargs": {"fault": "raise"}}
    settings = {"preset": "tdmpc", "name": "a", "runtime": "local", "tracking.uri": "off"}
    with pytest.raises(ZeroDivisionError):
        rlplatform.run(settings, env=broken)
    assert summary("runs/a")["status"] == "failed"
    assert "the motor is on fire" in summary("runs/a")["error"]
    assert rlplatform.run(settings, env={"id": broken["id"]}, steps=5).status == "finished"


@pytest.mark.integration
def test_changed_code_gets_a_warning_and_modules_come_from_the_current_folder():
    shutil.copy(ROOT / "examples/regression.py", "mine.py")
    shutil.copy(ROOT / "examples/regression.yaml", "mine.yaml")
    words = ["run", "mine.yaml", "experiment=mine:Regression", "name=a", "tracking.uri=off"]
    assert cli(*words, "steps=10").returncode == 0
    Path("mine.py").write_text(Path("mine.py").read_text().replace("0.1 *", "0.25 *"))
    assert "code has changed since this run last trained: mine." in cli(*words, "steps=20").stderr


def test_a_moved_run_goes_on_where_it_is_now():
    shutil.move(rlplatform.run(SINE, steps=20), "moved")
    assert rlplatform.run(SINE, storage=".", name="moved").resumed_from == 20


def test_a_folder_of_other_files_is_not_taken_over():
    Path("runs/sine").mkdir(parents=True)
    Path("runs/sine/thesis.tex").write_text("")
    with pytest.raises(InputError, match="exists and is not a run"):
        rlplatform.run(SINE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:63"}, "device is cuda:63, but torch"),
        ({"init_from": "nowhere"}, "init_from: There is no run"),
        ({"storage": "/dev/null/runs"}, "storage: /dev/null is not a folder"),
        ({"storage": "ftp://host/runs"}, "ftp:// storage is not supported"),
        ({"storage": "runtime_resources/working_dir_files/x/runs"}, "absolute path"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rlplatform.run(SINE, **settings)
    assert not list(tmp_path.iterdir())


def test_init_from_starts_from_the_other_runs_best_weights():
    source = rlplatform.run(SINE)
    result = rlplatform.run(SINE, name="child", init_from=source, steps=0)
    assert result.metrics == source.metrics
    shutil.rmtree(source)
    assert rlplatform.run(SINE, name="child", init_from=source, steps=5).resumed_from == 0


def test_nan_is_never_the_best_and_is_stored_as_null(monkeypatch):
    scores = iter([math.nan, 2.0, 1.0, math.nan, 3.0])
    monkeypatch.setattr(Regression, "evaluate", lambda self, seed: {"eval/loss": next(scores)})
    monkeypatch.setattr(Regression, "finish", lambda self, best: {"test/step": best.step})
    result = rlplatform.run(SINE)
    assert result.metrics == {"eval/loss": 1.0, "test/step": 20}
    assert rows(result)[0]["eval/loss"] is None


@pytest.mark.parametrize(
    ("method", "answer", "error", "message"),
    [
        ("advance", (0, {}), RuntimeError, "from step 0 to step 0"),
        ("advance", 5, TypeError, r"\(step, metrics\)"),
        ("advance", (1, {"loss": torch.zeros(2)}), TypeError, "single numbers"),
        ("evaluate", {"loss": 1.0}, InputError, "metric is 'eval/loss'"),
    ],
)
def test_a_broken_experiment_is_told_what_is_wrong(monkeypatch, method, answer, error, message):
    monkeypatch.setattr(Regression, method, lambda self, argument: answer)
    with pytest.raises(error, match=message):
        rlplatform.run(SINE)


class Net(BaseModel):
    width: int = 8
    depth: int = 2


class Own(Regression):
    class Config(Regression.Config):
        steps: int = 10
        data: str = rlplatform.setting("data.csv", "A path with a default.", path=True)
        net: Net = Net(width=256)


class BadDefault(Regression):
    class Config(Regression.Config):
        start: str = rlplatform.setting(None, "Its default is not of its type.")


def test_a_users_defaults_hold_through_overrides_and_resume():
    settings = {key: value for key, value in SINE.items() if key != "steps"}
    result = rlplatform.run(settings, experiment=Own, net={"depth": 3})
    spec = spec_for_resume(result, {"steps": 20})
    assert (result.step, spec.config.steps) == (10, 20)
    assert (spec.config.net.width, spec.config.data) == (256, str(Path("data.csv").absolute()))


def test_a_default_that_could_not_be_read_back_is_refused_at_the_start():
    with pytest.raises(InputError, match="start is None"):
        rlplatform.run(SINE, experiment=BadDefault)


def test_a_project_can_move_with_the_run_that_another_started_from():
    rlplatform.run(SINE)
    rlplatform.run(SINE, name="child", init_from="runs/sine", steps=5)
    shutil.move("runs", "moved")
    settings = {"name": "child", "storage": "moved", "steps": 10}
    assert rlplatform.run(SINE, init_from="moved/sine", **settings).resumed_from == 5
    with pytest.raises(InputError, match="init_from was"):
        rlplatform.run(SINE, init_from="moved/other", **settings)


def test_a_finished_run_says_which_change_it_did_not_apply(capsys):
    rlplatform.run(SINE)
    rlplatform.run(SINE, lr=0.5)
    assert "Not applied: lr was 0.003 and is now 0.5" in capsys.readouterr().err


def test_a_run_is_found_by_name_beside_a_folder_of_that_name():
    rlplatform.run(SINE)
    Path("sine").mkdir()
    assert isinstance(rlplatform.load("sine"), torch.nn.Module)
    with pytest.raises(InputError, match=r"Did you mean .*runs/sine\?"):
        rlplatform.load("sinee")
