"""A sweep's decisions, with each segment replaced by a formula."""

import json
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import luck
from rlplatform.runs.metrics import score
from rlplatform.sweeps.definition import define
from rlplatform.sweeps.state import SegmentResult, SweepState
from tests.sweeps.samples import height, hill

RANGE = {"x": {"uniform": [-1, 1]}}


def state_of(milestones=(), record=None, **settings):
    return SweepState(
        define(hill(**{"metric.mode": "max"} | settings), {}), list(milestones), record
    )


def end_segment(state, trial, value=lambda x, trial: height(x)):
    pause, found = state.next_milestone(trial), value(x_of(state, trial.configuration), trial)
    end = "failed" if found is None else "paused" if pause else "finished"
    state.record(trial, SegmentResult(end, pause or 9, found))


def complete(state, *value):
    while trial := state.next():
        end_segment(state, trial, *value)
    return state


def x_of(state, number):
    return state.configurations[number].params["x"]


def test_in_rl_the_last_evaluations_count_and_not_the_luckiest():
    rows = [{"step": step, "r": value} for step, value in enumerate([50, 1, 99, 2, 3, 4])]
    assert [score(rows, "r", "max", last) for last in (3, 9, None)] == [3, 21.8, 99]
    assert (score(rows, "r", "min", None), score(rows[:1], "r", "max", 3)) == (1, 50)
    assert score(rows[:2], "r", "max", None) == 1  # The untrained model's is not its score.
    assert score([*rows, {"step": 9, "r": None}], "r", "max", None) is None


def test_a_configuration_is_scored_over_its_seeds_so_one_lucky_run_does_not_win():
    def value(x, trial):
        return height(x) + 0.2 * (x == 0 and trial.seed == 0) + 9 * (x == 1 and trial.seed == 3)

    state = complete(state_of(seeds=3), value)
    assert x_of(state, state.winner()) == 0.3 and len(state.trials) == 9
    assert state.scores("search")[0] == pytest.approx(0.91 + 0.2 / 3)
    assert complete(state_of(seeds=4), value).winner() == 2
    assert complete(state_of(seeds=4, aggregate="iqm"), value).winner() == 1
    assert complete(state_of(**{"metric.mode": "min"})).winner() == 2


@pytest.mark.parametrize("ranges", [({}, {}), ({"range": [0, 1]}, {"range": [0, 1000]})])
def test_tasks_are_normalised_so_that_the_largest_does_not_decide(ranges):
    table = {0.0: (0, 1000), 0.3: (0.9, 800), 1.0: (1, 0)}
    tasks = [{"scale": scale} | ends for scale, ends in zip((1, 2), ranges, strict=True)]
    state = complete(state_of(tasks=tasks), lambda x, trial: table[x][trial.task])
    assert state.scores("search") == pytest.approx({0: 0.5, 1: 0.85, 2: 0.5})


def test_a_failure_loses_its_configuration_and_the_sweep_goes_on():
    state = complete(state_of(seeds=2), lambda x, t: None if (x, t.seed) == (0.3, 1) else height(x))
    assert [state.status(n) for n in range(3)] == ["finished", "failed", "finished"]
    assert state.winner() == 0


def test_confirmation_picks_on_fresh_seeds_and_reports_on_others_that_pick_nothing():
    def value(x, trial):
        return height(x) + 0.2 * (x == 0 and trial.stage == "search") - 5 * (trial.stage == "final")

    state = complete(state_of(confirm={"top": 2, "seeds": 3}), value)
    assert (state.ranked()[0], state.winner(), state.scores("final")) == (0, 1, {1: -4})
    seeds = [trial.seed for trial in state.trials if trial.configuration == 1]
    assert seeds == [0, 1000, 1001, 1002, 2000, 2001, 2002] and len(state.trials) == 12


def test_a_winner_that_fails_on_fresh_seeds_gives_way_to_the_next():
    def value(x, trial):
        return None if (x, trial.stage) == (0.3, "final") else height(x)

    state = complete(state_of(confirm={"top": 1, "seeds": 1}), value)
    assert (state.winner(), state.scores("final")) == (0, {0: height(0)})


@pytest.mark.learning  # It measures how well 300 whole sweeps choose.
def test_at_equal_budget_seeds_and_confirmation_pick_better_and_report_without_bias():
    plain, *_, careful = (luck.measure(plan, 150) for plan in list(luck.PLANS.values())[::3])
    assert careful["regret"][0] < 0.7 * plain["regret"][0]
    assert plain["bias"][0] > 0.4 and abs(careful["bias"][0]) < 3 * careful["bias"][1] < 0.05


def test_optuna_sees_the_aggregate_closes_in_and_keeps_away_from_failures():
    def value(x, trial):
        return None if x < -0.5 else height(x) + 5 * x * (1 if trial.seed else -1)

    state = complete(state_of(space=RANGE, search="optuna", seeds=2, budget={"trials": 80}), value)
    tried = [x_of(state, number) for number in range(40)]
    assert fmean(abs(x - 0.3) for x in tried[20:]) < 0.25 < fmean(abs(x - 0.3) for x in tried[:8])
    assert x_of(state, state.winner()) == pytest.approx(0.3, abs=0.05)


def test_asha_judges_a_configuration_on_all_its_seeds_and_stops_them_together():
    space = {"x": [0.0, 1.0, 0.3, 0.25]}
    state = state_of([1, 3], space=space, seeds=2, scheduler="asha", asha={"factor": 2})
    complete(state, lambda x, t: height(x) + 9 * x * (1 if t.seed else -1) - (x == 0.25) * t.passed)
    ends = [(trial.status, trial.step) for trial in state.trials]
    assert (
        ends[::2]
        == ends[1::2]
        == [("finished", 9), ("stopped", 1), ("finished", 9), ("stopped", 3)]
    )


@pytest.mark.integration
@given(st.integers(2, 4), st.lists(st.integers(0, 5), min_size=48, max_size=48))
def test_asha_decides_as_tunes_own_scheduler_does(factor, values):
    from ray.tune.schedulers import ASHAScheduler

    space = {"x": list(range(12))}
    state = state_of([1, 2, 3], space=space, scheduler="asha", asha={"factor": factor})
    theirs = ASHAScheduler("time", "score", "max", factor**3 + 1, 1, factor)
    while trial := state.next():
        rung, member = trial.passed, SimpleNamespace(trial_id=trial.name)
        end_segment(state, trial, lambda x, trial: values.pop())
        if rung == 0:
            theirs.on_trial_add(None, member)
        if rung < 3:
            result = {"time": factor**rung, "score": trial.score}
            stops = theirs.on_trial_result(None, member, result) == theirs.STOP
            assert (trial.status == "stopped") == stops


def test_pbt_replaces_the_worst_seed_by_seed_and_only_when_all_have_arrived():
    state = state_of([3, 6], space=RANGE, seeds=2, scheduler="pbt", budget={"trials": 8})
    trials = [state.next() for _ in range(8)]
    before = [x_of(state, number) for number in range(4)]
    for trial in trials:
        assert state.next() is None
        end_segment(state, trial)
    assert state.next() is trials[0]
    worst, *_, best = sorted(range(4), key=lambda number: height(before[number]))
    copies = {trial.name: trial.donor for trial in trials if trial.donor}
    assert copies == {f"c00{worst}-seed{seed}": f"c00{best}-seed{seed}" for seed in (0, 1)}
    assert [x_of(state, n) in before for n in range(4)] == [n != worst for n in range(4)]


SWEEPS = [{}, {"search": "optuna", "scheduler": "asha"}, {"scheduler": "pbt"}]
SWEEPS += [{"confirm": {"top": 2, "seeds": 1}}]


@settings(max_examples=40)
@given(st.sampled_from(SWEEPS), st.randoms(use_true_random=False), st.integers(1, 4))
def test_restored_at_any_moment_it_neither_loses_nor_repeats_a_segment(sweep, random, slots):
    sweep = sweep | {"space": RANGE, "seeds": 2, "budget": {"trials": 10}}
    milestones = [1, 3] if "scheduler" in sweep else []
    state, running, done = state_of(milestones, **sweep), [], []
    while True:
        while len(running) < slots and (trial := state.next()):
            running.append(trial)
        if not running:
            break
        end_segment(state, trial := running.pop(random.randrange(len(running))))
        done.append((trial.name, trial.passed))
        if random.random() < 0.3:
            record = json.loads(json.dumps(state.as_record()).replace('"running"', '"pending"'))
            state, running = state_of(milestones, record, **sweep), []
    assert len(done) == len(set(done)) == sum(trial.passed for trial in state.trials)
    assert {trial.status for trial in state.trials} <= {"finished", "stopped"}
    assert len(state.configurations) == 5 and state.winner() is not None
    if "search" not in sweep:  # Optuna and ASHA depend on the order in which segments end.
        assert state.as_record() == complete(state_of(milestones, **sweep)).as_record()
