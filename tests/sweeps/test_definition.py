"""Reading and checking a sweep, all before Ray starts."""

import json
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.sweeps.checks import continued
from rlplatform.sweeps.definition import Definition, define
from rlplatform.sweeps.driver import dry_run, plan_sweep
from rlplatform.sweeps.space import Dimension
from tests.helpers import ROOT, TINY
from tests.sweeps.samples import BASE, hill

PICKY = BASE | {"experiment": "tests.sweeps.samples:PickyHill"}
RANGE = {"x": {"uniform": [0, 1]}}


def listed(sweep, **overrides):
    return dry_run(plan_sweep(sweep, overrides))[0].trials


@pytest.mark.parametrize("name", ["tdmpc", "classifier", "diffusion"])
def test_the_examples_pass_every_check_and_plan_four_trials_or_more(name):
    plan = plan_sweep(ROOT / f"experiments/sweeps/{name}.yaml", {"workers": 2})
    assert plan.state.max_configurations * plan.state.definition.trials_each >= 4
    assert plan.folder.root == str(Path("runs", name).absolute())


@pytest.mark.integration
def test_a_dry_run_lists_the_trials_and_neither_writes_nor_imports_ray():
    Path("a.yaml").write_text(json.dumps(hill(seeds=2, space={"x": [0, 1], "width": [3, 4]})))
    program = "import atexit, sys; from rlplatform.cli import main; "
    program += "atexit.register(lambda: print({'ray', 'mlflow'} & set(sys.modules))); main()"
    words = [sys.executable, "-c", program, "tune", "a.yaml", "--dry-run"]
    lines = subprocess.check_output(words, text=True).splitlines()
    assert lines[4].split() == ["c001-seed1", "pending", "1", "x=0", "width=4"]
    assert sum("pending" in line for line in lines) == 8 and lines[-1] == "set()"
    assert not Path("runs").exists()


def test_overrides_are_the_sweeps_own_or_the_bases_and_paths_start_beside_the_file():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text("preset: classifier-cnn\ndataset: {labels: l.csv}")
    Path("sub/s.yaml").write_text(
        "base: base.yaml\nset: {steps: 7, init_from: first}\nmetric: eval/auroc\nsearch: Random\n"
        "space:\n  lr: {Log-Uniform: {low: 1e-4, high: 1e-2}}\n  dataset: {success: [007, 1]}\n"
        "tasks:\n- dataset.path: a\n- {name: other, dataset: {path: b}}\nbudget: {time: 1h 30m}"
    )
    found = define("sub/s.yaml", {"seeds": 3, "budget.trials": 12, "steps": 9, "storage": "here"})
    config, sub = found.config, Path("sub").absolute()
    assert (config.name, config.seeds, config.budget.time) == ("s", 3, 5400)
    assert config.storage == str(Path("here").absolute())
    assert found.space["dataset.success"] == Dimension("grid", ["007", "1"])
    assert [task.name for task in found.tasks] == ["a", "other"]
    run = found.run_config({"lr": 1e-3}, task=1)
    assert (run.steps, run.lr, run.model.backbone) == (9, 1e-3, "cnn")
    paths = run.dataset.path, run.dataset.labels, run.init_from
    assert paths == tuple(str(sub / name) for name in ("b", "l.csv", "first"))
    assert Definition.from_record(json.loads(json.dumps(found.as_record()))) == found


def test_a_grid_is_crossed_with_draws_and_no_configuration_comes_twice():
    params = [
        t["params"] for t in listed(hill(space=RANGE | {"width": [1, 2]}), **{"budget.trials": 6})
    ]
    assert sorted(each["width"] for each in params[:2]) == [1, 2]
    assert len({each["x"] for each in params}) == 6
    grid = {key: [1, 2, 3, 4] for key in ("x", "width", "scale")}
    for count, distinct in ((10, 10), (99, 64)):
        trials = listed(hill(space=grid, search="random", budget={"trials": count}))
        assert len({str(trial["params"]) for trial in trials}) == distinct
        assert all(len({trial["params"][key] for trial in trials}) > 2 for key in grid)
    small = {"x": {"choice": [0, 1]}, "width": {"integer": [1, 3]}}
    trials = listed(hill(space=small, budget={"trials": 50}))
    assert len({str(trial["params"]) for trial in trials}) == len(trials) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"xx": [1]}}, "space: Unknown setting 'xx'. Did you mean x"),
        ({"space": {"x": {"unifrom": [0, 1]}}}, "x is not understood. Did you mean uniform"),
        ({"space": {"x": 3}}, "One fixed value goes under `set`"),
        ({"space": {"x": [1, 1]}}, "has a value twice"),
        ({"space": {"x": [1, 11]}}, "space: x is 11: it should be less than or equal to 10"),
        ({"space": {"x": {"uniform": [-20, 0]}}, "budget": {"trials": 2}}, "x is -20.0"),
        ({"space": {"x": {"uniform": [1, 0]}}}, "in that order"),
        ({"space": {"x": {"log_uniform": [0, 1]}}}, "Start above 0"),
        ({"space": {"width": {"uniform": [1, 4]}}, "budget": {"trials": 2}}, "whole numbers"),
        ({"space": {"seed": [1, 2]}}, "`seeds: N` averages"),
        ({"space": RANGE}, "no end. Add budget.trials"),
        ({"space": RANGE, "search": "grid"}, "x is a range"),
        ({"space": {"x": list(range(9)), "width": range(1, 5000)}}, "over 10000 trials"),
        ({"steps": 5}, "no setting 'steps'.*under `set`"),
        ({"base": None}, "has no base"),
        ({"base": "tdmpc-pendulm"}, "Did you mean tdmpc-pendulum"),
        ({"budget": {"time": "soon"}}, "such as 90s"),
        ({"budget": {"trials": 2}, "seeds": 3}, "one configuration takes 3"),
        ({"budget": {"gpus": 0.5}}, "A trial needs 1 CPU.s. and 0.5 GPU"),
        ({"set": {"threads": 500}}, "threads is 500, and this machine"),
        ({"metric": "eval/heigth"}, "Did you mean eval/height"),
        ({"metric": "eval/weight"}, "set metric.mode"),
        ({"metric": "test/height"}, "spoils it"),
        ({"tasks": [{"x": 1}]}, "x is in both space and tasks"),
        ({"tasks": [{"scale": 1}, {"scale": 1}]}, "is there twice"),
        ({"tasks": [{"scale": 1}, {"scale": 2}], "scheduler": "asha"}, "Give each `range"),
        ({"tasks": [{"scale": 1, "range": [1, 0]}]}, "has the range"),
        ({"base": PICKY, "space": {"width": [9, 10]}}, "^width is 9|^width is 10"),
        ({"base": PICKY, "space": {"fault": ["", "unknown"]}}, "There is no such fault"),
        ({"base": PICKY, "space": {"fault": ["", "raise"]}, "set": {"width": 9}}, "^width is 9"),
        ({"base": PICKY, "tasks": [{"width": 1}, {"width": 9}]}, "^tasks: 9: width is 9"),
        ({"tasks": [{"scale": 1, "range": [0, 1]}, {"scale": 2}]}, "only some have a range"),
        ({"tasks": [{"seed": 1}]}, "tasks: seed cannot vary"),
        ({"tasks": "walk"}, "has to be a list"),
        ({"set": 3}, "Give `KEY: VALUE` lines"),
        ({"space": {"width": {"integer": [1, 2.5]}}}, "Give whole numbers"),
        ({"scheduler": "asha", "space": {"steps": [9, 18]}}, "Take steps out"),
        ({"scheduler": "pbt", "space": {"x": [1]}}, "two configurations or more"),
        ({"scheduler": "pbt", "confirm": {"top": 1}}, "Leave confirm out"),
        ({"trials": 2}, "Did you mean budget.trials"),
        ({"base": "tdmpc", "space": {"env.id": ["Pendulum-v1", "Nope-v0"]}}, "no environment"),
        ({"base": "tdmpc", "space": {"env.id": ["Nope-v0", "Pendulum-v1"]}}, "no environment"),
        ({"scheduler": "asha", "asha": {"grace": 9}}, "a run ends at 9"),
        ({"scheduler": "pbt", "space": {"width": [1, 2]}}, "width is not tunable"),
        ({"base": "diffusion", "space": {}, "set": {"dataset.validation": 0}}, "no evaluation"),
        ({"base": "tdmpc", "space": {}, "tasks": [{"env.id": "Nope-v0"}]}, "tasks: Nope-v0: env"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_remedy(change, message):
    with pytest.raises(InputError, match=message):
        listed(hill(**change))
    assert not Path("runs").exists()


def test_values_that_cannot_work_together_only_warn(caplog):
    sweep = {"base": TINY, "set": {"model.latent": 50}, "space": {"variant": ["fowm", "tdmpc2"]}}
    assert len(listed(sweep)) == 2
    assert "Some trials may fail, such as one with variant=tdmpc2" in caplog.text


def test_an_override_that_is_varied_or_lacks_its_section_is_refused():
    with pytest.raises(InputError, match=r"narrow its space with space.x="):
        define(hill(), {"x": 1})
    with pytest.raises(InputError, match=r"Did you mean budget\.trials"):
        define(hill(), {"trials": 1})
    assert [trial["params"] for trial in listed(hill(), **{"space.x": [2]})] == [{"x": 2}]


def test_a_repeat_may_change_the_budget_and_the_mechanics_but_not_what_is_compared():
    stored = plan_sweep(hill(), {}).state.definition
    for change in ({"budget.trials": 99}, {"workers": 2}, {"confirm.top": 2}, {"width": 1}):
        assert continued(define(hill(), change), stored).space == stored.space
    for change, message in [
        ({"space.x": [0.0, 0.3]}, "space.x was"),
        ({"space.width": [1]}, "space.width was None"),
        ({"seeds": 2}, "seeds was 1"),
        ({"steps": 10}, "steps was 9"),
        ({"noise": 1}, "noise was 0.0"),
        ({"metric.last": 2}, "metric.last was None"),
        ({"tasks": [{"scale": 2}]}, "tasks was"),
    ]:
        with pytest.raises(InputError, match=f"would become another: {message}"):
            continued(define(hill(), change), stored)
    retuned = Definition(**vars(stored) | {"base": BASE | {"noise": 0.5}})  # as an older preset had
    assert continued(define(hill(), {}), retuned).base["noise"] == 0.5


ENDS = st.lists(st.floats(1e-9, 1e9), min_size=2, max_size=2, unique=True).map(sorted)


@given(st.sampled_from(["uniform", "log_uniform", "integer", "choice"]), ENDS, st.integers())
def test_draws_and_perturbations_stay_in_range(kind, ends, seed):
    ends = [int(ends[0]), int(ends[1]) + 1] if kind == "integer" else ends
    dimension, random = Dimension(kind, ends), Random(seed)
    value = dimension.draw(random)
    for _ in range(20):
        assert ends[0] <= value <= ends[1] and type(value) is type(ends[0])
        value = dimension.perturb(value, random)


def test_draws_are_even_on_their_own_scale():
    random = Random(0)
    logs = [Dimension("log_uniform", [1e-4, 1]).draw(random) for _ in range(4000)]
    assert sum(value < 1e-3 for value in logs) == pytest.approx(1000, abs=90)
    wholes = [Dimension("integer", [1, 4]).draw(random) for _ in range(4000)]
    assert [wholes.count(n) for n in range(1, 5)] == pytest.approx([1000] * 4, abs=90)
