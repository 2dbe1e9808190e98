"""Sweeps on a real Ray Tune. They share one Ray, which declares two CPUs and one pretend GPU."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.launch.evaluation import evaluate
from rlplatform.runs import attempts, checkpoint_manager
from rlplatform.runs.sweep import read
from rlplatform.runtime import session
from rlplatform.storage.store import Store
from tests.algorithms.diffusion.samples import QUICK
from tests.helpers import TINY, assert_same_run, has_checkpoint, rows, summary, wait_until
from tests.sweeps.samples import advanced, height, hill


@pytest.fixture(scope="module", autouse=True)
def ray():
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 1}))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        stack.enter_context(session.connected(rlplatform.Resources(), 1, "cpu"))
        import ray

        yield ray


def ends(result):
    return [(trial["status"], trial["step"]) for trial in result.trials]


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


def test_trials_that_raise_diverge_or_die_are_recorded_and_the_sweep_goes_on(call):
    result = rlplatform.tune(hill(space={"fault": ["raise", "nan", "die", "die once"]}))
    assert [trial["status"] for trial in result.trials] == ["failed"] * 3 + ["finished"]
    causes = ("ZeroDivisionError: halfway", "diverged: eval/height", "process died")
    for trial, cause in zip(result.trials, causes, strict=False):
        assert cause in trial["error"] and trial["score"] is None
    assert result.best["params"] == {"fault": "die once"}
    assert "Traceback" in Path(result.trials[0]["run"], "log.txt").read_text()
    Path("a.yaml").write_text(json.dumps(hill(name="none", space={"fault": ["raise"]})))
    status, out, _ = call("tune", "a.yaml", "--json")
    assert (status, json.loads(out)["best"], json.loads(out)["status"]) == (1, None, "failed")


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
    answer = json.loads(call("compare", *Path("runs").iterdir(), "--json")[1])
    assert len(answer["tasks"]) == 2 and answer["methods"][0]["settings"]["x"] != 0


def test_the_time_budget_saves_what_is_under_way_and_a_larger_one_goes_on():
    sweep = hill(space={"x": [0.0, 0.3]}, budget={"time": 3})
    result = rlplatform.tune(sweep, pause=1)
    assert {trial["status"] for trial in result.trials} == {"pending"} and not result.best
    assert rlplatform.tune(sweep, pause=1) == result
    result = rlplatform.tune(sweep, **{"budget.time": "1h"})
    assert ends(result) == [("finished", 9)] * 2 and len(advanced()) == 18


def test_a_sweep_whose_first_write_was_cut_short_is_not_damaged(call, monkeypatch):
    def cut_short(path):
        if "/copies/" in path:
            assert call("ls")[0] == 0 and read(Store.open("runs/hill")) is None
            raise SystemExit

    sweep = hill(space={"x": [0.3]})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("rlplatform.storage.store._flush_to_disk", cut_short)
        rlplatform.tune(sweep)
    assert ends(rlplatform.tune(sweep)) == [("finished", 9)]


def test_two_trials_share_a_gpu(ray):
    def hold_until_both_run():
        try:
            wait_until(lambda: Path("advanced.txt").exists() and len(advanced()) == 2)
        finally:
            Path("hold").unlink()

    Path("hold").touch()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold_until_both_run)
        rlplatform.tune(hill(space={"x": [0.0, 0.3]}, budget={"gpus": 0.5}))
    lines = [line.split() for line in Path("advanced.txt").read_text().splitlines()]
    assert {gpu for *_, gpu in lines} == {"0"}
    assert len({name for name, *_ in lines[:2]}) == 2  # They ran side by side.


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


def test_pbt_moves_tdmpcs_replay_between_trials_that_have_collector_actors(ray):
    sweep = {"base": TINY, "space": {"lr": {"log_uniform": [1e-5, 1e-2]}}, "scheduler": "pbt"}
    result = rlplatform.tune(
        sweep, name="td", runtime="ray", **{"budget.trials": 2, "pbt.every": 100}
    )
    assert [trial["status"] for trial in result.trials] == ["finished"] * 2
    (taker,) = (trial for trial in result.trials if summary(trial["run"])["changes"])
    (giver,) = (trial for trial in result.trials if trial is not taker)
    assert checkpoint_manager.last(Store.open(taker["run"])).step == taker["step"]
    assert rlplatform.load(taker["run"]).action_repeat
    assert_same_run(giver["run"], rlplatform.run(TINY, **giver["params"]))
    last = [row["eval/return"] for row in rows(giver["run"]) if "eval/return" in row][1:][-3:]
    assert giver["score"] == pytest.approx(sum(last) / len(last))


def test_asha_stops_a_ddp_trial_early_and_the_next_gets_its_resources(ray):
    """Two ranks take both CPUs, so a leg can start only if the one before has let go, even one
    whose own process is killed."""

    def kill_the_first_leg():
        wait_until(lambda: has_checkpoint("runs/ddp/c000-seed0", 0))
        os.kill(attempts.records(Store.open("runs/ddp/c000-seed0"))[-1]["process"]["pid"], 9)

    base = QUICK | {"preset": "diffusion", "runtime": "ray", "workers": 2, "steps": 200}
    sweep = {"name": "ddp", "base": base, "space": {"lr": [1e-3, 1e-9, 1e-8]}, "scheduler": "asha"}
    sweep |= {"asha": {"grace": 100}, "metric": {"name": "eval/loss", "mode": "min"}}
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_the_first_leg)
        result = rlplatform.tune(sweep, eval_every=100, checkpoint_every=100)
        killing.result()
    assert ends(result) == [("finished", 200), ("stopped", 100), ("stopped", 100)]
    assert "lost a process" in Path("runs/ddp/log.txt").read_text()
    assert {summary(trial["run"])["workers"] for trial in result.trials} == {2}
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
