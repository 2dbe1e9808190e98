"""Whole sweeps in one process: the real dispatcher, state and segments, with no Tune."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.analysis.comparison import gather
from rlplatform.analysis.ranking import rank
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import checkpoint_manager
from rlplatform.runs.sweep import read
from rlplatform.storage.store import Store
from tests.helpers import rows, summary
from tests.sweeps import pbt
from tests.sweeps.plain_loop import run_in_turn, without_tune
from tests.sweeps.samples import BASE, advanced, ends, height, hill


@pytest.fixture(autouse=True)
def in_this_process():
    with without_tune():
        yield


def test_trials_are_ordinary_runs_and_a_repeat_reruns_nothing_and_a_budget_extends(call):
    sweep = hill(
        space={"x": {"uniform": [-1, 1]}}, budget={"trials": 3}, confirm={"top": 1, "seeds": 1}
    )
    result = rlplatform.tune(sweep, noise=0.01)
    assert ends(result) == [("finished", 9)] * 4 and result.status == "finished"
    best = max(result.trials[:3], key=lambda trial: trial["score"])
    assert result.best["params"] == best["params"] and result.best["run"] == best["run"]
    assert result.best["unbiased_score"] == result.trials[3]["score"] != best["score"]
    assert evaluate(best["run"], {}).metrics["eval/height"] == pytest.approx(best["score"])
    assert isinstance(rlplatform.load(best["run"]), torch.nn.Identity)
    assert rows(rlplatform.run(result.best["config"], name="again")) == rows(best["run"])

    before = advanced()
    assert rlplatform.tune(sweep, noise=0.01) == result and advanced() == before
    more = rlplatform.tune(sweep, noise=0.01, **{"budget.trials": 5})
    assert more.trials[:4] == result.trials and len(more.configurations) == 5
    assert len(advanced()) == len(set(advanced()))
    with pytest.raises(InputError, match=r"space\.x was"):
        rlplatform.tune(sweep, noise=0.01, **{"space.x": [0]})
    assert call("resume", best["run"], "steps=12")[0] == 0
    assert "is a sweep. Give one of its trials" in call("eval", "hill")[2]
    assert f"sweep, {len(more.trials)}/{len(more.trials)} trials" in call("ls")[1]
    assert len(json.loads(call("ls", "runs/hill", "--json")[1])["runs"]) == len(more.trials)
    Path("runs/hill/sweep.json").write_text("{")
    assert rlplatform.tune(sweep, noise=0.01, **{"budget.trials": 5}) == more


def test_trials_that_raise_or_diverge_are_recorded_and_the_sweep_goes_on(call):
    result = rlplatform.tune(hill(space={"fault": ["raise", "nan", ""]}))
    assert [trial["status"] for trial in result.trials] == ["failed"] * 2 + ["finished"]
    causes = ("ZeroDivisionError: halfway", "diverged: eval/height")
    for trial, cause in zip(result.trials, causes, strict=False):
        assert cause in trial["error"] and trial["score"] is None
    assert result.best["params"] == {"fault": ""}
    assert "Traceback" in Path(result.trials[0]["run"], "log.txt").read_text()
    Path("a.yaml").write_text(json.dumps(hill(name="none", space={"fault": ["raise"]})))
    status, out, _ = call("tune", "a.yaml", "--json")
    assert (status, json.loads(out)["best"], json.loads(out)["status"]) == (1, None, "failed")


def test_a_trial_fails_after_three_deaths_with_no_checkpoint_between_them():
    def run_jobs(source, *ignored):
        """The first trial always dies at once. The second dies once after each of its segments."""
        for name, job in iter(source.next, None):
            started.append(name)
            result = job() if name == "c001-seed0" else None
            source.record(name, None if started.count(name) % 2 else result)

    started = []
    sweep = hill(space={"x": [0.0, 0.3]}, scheduler="asha", asha={"grace": 1, "factor": 2})
    with without_tune(run_jobs):
        dead, survivor = rlplatform.tune(sweep).trials
    assert (dead["status"], dead["score"], started.count(dead["name"])) == ("failed", None, 3)
    assert "process died" in dead["error"]
    assert (survivor["status"], started.count(survivor["name"])) == ("finished", 10)


def test_a_failed_trial_counts_once_it_is_resumed_as_it_was_and_compare_matches_tasks(call):
    tasks = [{"scale": 1}, {"name": "large", "scale": 2}]
    sweep = hill(space={"x": [0.3]}, tasks=tasks, set={"fault": "while marked"})
    Path("mark").touch()
    failed = [trial["run"] for trial in rlplatform.tune(sweep).trials]
    Path("mark").unlink()
    call("resume", failed[0]), call("resume", failed[1], "x=0")
    assert [trial["status"] for trial in rlplatform.tune(sweep).trials] == ["finished", "failed"]

    tasks = [{"name": "one", "scale": 1, "noise": 0}, {"scale": 2, "width": 2}]
    rlplatform.tune(
        hill(name="other", space={"x": [1.0]}, tasks=tasks, set={"fault": "while marked"})
    )
    comparison = gather(list(map(str, Path("runs").iterdir())), None, None, None, [])
    assert len(comparison.tasks) == 2 and rank(comparison).methods[0].settings["x"] != 0


def test_a_request_to_stop_reaches_the_trial_through_the_sweeps_folder():
    def run_jobs(source, *ignored):
        name, job = source.next()
        signal.raise_signal(signal.SIGTERM)
        source.tick()
        source.record(name, job())
        assert source.next() is None

    with without_tune(run_jobs), pytest.raises(SystemExit, match="143"):
        rlplatform.tune(hill())
    record = read(Store.open("runs/hill"))
    assert (record["status"], record["trials"][0]["status"]) == ("stopped", "pending")
    assert not advanced()


def test_the_time_budget_saves_what_is_under_way_and_a_larger_one_goes_on():
    sweep = hill(space={"x": [0.0, 0.3]}, budget={"time": 0.2})
    result = rlplatform.tune(sweep, pause=0.5)
    assert {trial["status"] for trial in result.trials} == {"pending"} and not result.best
    assert rlplatform.tune(sweep, pause=0.5) == result
    result = rlplatform.tune(sweep, **{"budget.time": "1h"})
    assert ends(result) == [("finished", 9)] * 2 and len(advanced()) == 18


def test_a_sweep_whose_first_write_was_cut_short_is_not_damaged(call, monkeypatch):
    def cut_short(descriptor):
        if any(Path("runs/hill/.owner/copies").glob("*")):  # Its temporary file is there.
            assert call("ls")[0] == 0 and read(Store.open("runs/hill")) is None
            raise GeneratorExit

    sweep = hill(space={"x": [0.3]})
    with monkeypatch.context() as patch, pytest.raises(GeneratorExit):
        patch.setattr("os.fsync", cut_short)
        rlplatform.tune(sweep)
    assert ends(rlplatform.tune(sweep)) == [("finished", 9)]


def test_a_sweep_can_be_redefined_until_a_trial_starts_and_needs_its_trials_from_then_on():
    with without_tune(lambda source, *ignored: source.next()):
        rlplatform.tune(hill())
    sweep = hill(space={"x": [2.0]})
    (trial,) = rlplatform.tune(sweep).trials
    assert (trial["params"], trial["status"]) == ({"x": 2.0}, "finished")
    shutil.rmtree(trial["run"])
    with pytest.raises(InputError, match="are gone"):
        rlplatform.tune(sweep)


def test_asha_stops_the_worse_trials_at_its_milestone_even_after_a_restart():
    base = BASE | {"experiment": "tests.sweeps.samples:DistributedHill", "runtime": "ray"}
    sweep = hill(base=base, space={"x": [0.3, 0.0, 1.0]}, scheduler="asha", asha={"grace": 4})
    with without_tune(partial(run_in_turn, limit=1)):
        assert ends(rlplatform.tune(sweep)) == [("pending", 4)]
    assert ends(rlplatform.tune(sweep)) == [("finished", 9), ("stopped", 4), ("stopped", 4)]
    assert len(advanced()) == 9 + 4 + 4


def test_pbt_copies_a_better_trials_weights_and_changes_its_parameters():
    sweep = hill(space={"x": {"uniform": [-3, 3]}}, scheduler="pbt", pbt={"every": 5})
    result = rlplatform.tune(sweep, **{"budget.trials": 3, "keep_checkpoints": 99})
    weights = {t["name"]: [row["eval/weight"] for row in rows(t["run"])] for t in result.trials}
    worst, _, best = sorted(result.trials, key=lambda trial: weights[trial["name"]][5])
    ours, theirs = weights[worst["name"]], weights[best["name"]]
    copied, tuned = summary(worst["run"])["changes"]
    assert (copied["step"], copied["to"]) == (5, best["name"])
    assert (tuned["key"], tuned["to"]) == ("x", worst["params"]["x"])
    assert tuned["to"] not in (tuned["from"], best["params"]["x"])
    assert ours[5] < theirs[5] and ours[9] == pytest.approx(theirs[5] + 4 * height(tuned["to"]))
    assert worst["score"] == pytest.approx(ours[9] / 9)


@pytest.mark.integration
def test_pbt_copies_tdmpcs_weights_and_replay_from_the_better_trial():
    def contents(checkpoint):
        shards = [checkpoint.read_shard(key) for *_, key in checkpoint.read("replay")["shards"]]
        assert shards
        return {"weights": checkpoint.read("policy")["weights"], "rows": shards}

    recipient, donor = pbt.run_until_the_copy()
    copy, replaced, *_ = checkpoint_manager.readable(Store.open(recipient["run"]))
    source = checkpoint_manager.last(Store.open(donor["run"]))
    assert recipient["score"] == donor["score"]
    assert copy.step == source.step == donor["step"]
    for part, expected in contents(source).items():
        torch.testing.assert_close(contents(copy)[part], expected, rtol=0, atol=0)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(contents(replaced)[part], expected, rtol=0, atol=0)
