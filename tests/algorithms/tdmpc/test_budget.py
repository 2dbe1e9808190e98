"""`planner.budget_ms`, on a clock that charges 1 ms for an action and 0.1 ms for a sample."""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.tdmpc import budget
from rlplatform.algorithms.tdmpc.config import PlannerConfig
from tests.helpers import TINY, assert_same_run

LARGE = {"planner.iterations": 4, "planner.samples": 64, "planner.policy_samples": 16}
LARGE |= {"eval_episodes": 1, "steps": 0}


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(slowness=1, name="first", timed=0)

    def time_action(policy):
        planner, machine.timed = policy.config.planner, machine.timed + 1
        return machine.slowness * (1 + 0.1 * planner.enabled * planner.iterations * planner.samples)

    monkeypatch.setattr(budget, "_time_action", time_action)
    monkeypatch.setattr(budget.machine, "processor", lambda: machine.name)
    return machine


def size(policy):
    planner = policy.config.planner
    return planner.enabled and (planner.iterations, planner.samples, planner.policy_samples)


@pytest.mark.parametrize(
    ("milliseconds", "expected"),
    [(1000, (4, 64, 16)), (17, (3, 21, 5)), (4, (1, 8, 4)), (3, False)],
)
def test_the_largest_plan_that_fits_is_chosen(milliseconds, expected, machine):
    run = rlplatform.run(TINY, **LARGE)
    assert size(rlplatform.load(run, planner={"budget_ms": milliseconds})) == expected


@pytest.mark.parametrize("busy_at", [2, 3, 5])
def test_one_busy_moment_does_not_end_the_search(busy_at, machine, monkeypatch):
    run, usual = rlplatform.run(TINY, **LARGE), budget._time_action
    monkeypatch.setattr(
        budget, "_time_action", lambda x: usual(x) + 99 * (machine.timed == busy_at)
    )
    assert size(rlplatform.load(run, planner={"budget_ms": 17})) == (3, 21, 5)


@given(st.integers(1, 100), st.integers(1, 2000), st.integers(0, 100), st.integers(1, 100))
def test_each_size_is_valid_and_the_last_is_the_planners_own(rounds, samples, own, elites):
    elites = min(elites, samples + own)
    planner = PlannerConfig(iterations=rounds, samples=samples, policy_samples=own, elites=elites)
    sizes = budget.sizes(planner)
    assert planner._shrunk(*sizes[-1]) == planner
    assert all(a * b <= c * d for (a, b), (c, d) in pairwise(sizes))
    for each in sizes:
        PlannerConfig(**planner._shrunk(*each).model_dump())


@pytest.mark.integration
def test_a_run_records_its_choice_and_keeps_it_on_a_slower_machine(machine):
    settings = LARGE | {"planner.budget_ms": 17, "steps": 80, "eval_every": 40}
    whole = rlplatform.run(TINY, name="whole", **settings)
    fitted = yaml.safe_load(Path(whole, "config.yaml").read_text())["planner"]["fitted"]
    assert (fitted["iterations"], fitted["samples"]) == (3, 21)
    rlplatform.run(TINY, **settings | {"steps": 40})
    machine.slowness, machine.name, machine.timed = 3, "second", 0
    assert_same_run(rlplatform.run(TINY, **settings), whole)
    assert_same_run(rlplatform.run(Path(whole, "config.yaml"), name="copy"), whole)
    assert not machine.timed


def test_a_loaded_policy_is_measured_again_only_on_another_processor(machine):
    run = rlplatform.run(TINY, **LARGE, **{"planner.budget_ms": 17})
    machine.slowness = 3
    assert size(rlplatform.load(run)) == (3, 21, 5)
    machine.name = "second"
    assert size(rlplatform.load(run)) == (1, 16, 4)


def test_it_is_measured_again_when_the_planner_changes(machine):
    run = rlplatform.run(TINY, **LARGE, **{"planner.budget_ms": 1000})
    assert size(rlplatform.load(run, planner={"samples": 512})) == (4, 512, 16)


def test_a_new_budget_is_measured_and_recorded_as_a_change(machine):
    rlplatform.run(TINY, **LARGE, **{"planner.budget_ms": 17})
    run = rlplatform.run(TINY, **LARGE | {"planner.budget_ms": 4, "steps": 20})
    assert size(rlplatform.load(run, "last")) == (1, 8, 4)
    newest = json.loads(max(Path(run, "attempts").glob("*.json")).read_text())
    assert {"step": 0, "key": "planner.fitted.samples", "from": 21, "to": 8} in newest["changes"]


def test_eval_says_what_it_chose_and_warns_if_nothing_fits(call):
    run = rlplatform.run(TINY, **LARGE).run
    assert (
        "allows planner.iterations=4 planner.samples=64"
        in call("eval", run, "planner.budget_ms=1e6")[2]
    )
    assert "Even the policy alone takes" in call("eval", run, "planner.budget_ms=1e-6")[2]


def test_load_refuses_a_setting_that_the_weights_depend_on():
    with pytest.raises(InputError, match=r"model\.hidden was 16 and is now 8"):
        rlplatform.load(rlplatform.run(TINY, **LARGE), model={"hidden": 8})
