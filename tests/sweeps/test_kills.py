"""Killing and interrupting the command, with MLflow on. Only some of the starts need Tune."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from rlplatform.runs import sweep
from rlplatform.storage.store import Store
from tests.forking import forked_python
from tests.helpers import COMMAND, alive, rows, started, wait_until
from tests.sweeps.plain_loop import without_tune
from tests.sweeps.samples import BASE, advanced, height, hill, luck

pytestmark = pytest.mark.integration

TRACKED = {key: value for key, value in BASE.items() if key != "tracking.uri"}
SWEEP = hill(base=TRACKED | {"noise": 0.1, "pause": 0.1}, space={"x": {"uniform": [-1, 1]}})
SWEEP |= {"metric": {"last": 1}, "budget": {"trials": 10, "concurrency": 1}}
ARGUMENTS = ["tune", "a.yaml", "--json"]
ON_TUNE = [*COMMAND, *ARGUMENTS]


def on_a_plain_loop():
    return [*forked_python(), "-m", "tests.sweeps.plain_loop", *ARGUMENTS]


def trials():
    return (sweep.read(Store.open("runs/hill")) or {"trials": []})["trials"]


def ended():
    return {trial["name"] for trial in trials() if trial["status"] in ("finished", "stopped")}


def statuses_in_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("rlplatform").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = [
        run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    assert len(children) == len(runs) - 1
    return parent.info.status, sorted((run.info.run_name, run.info.status) for run in children)


def kill_after(count, command):
    """Kill the command once that many more trials have ended, and another is under way."""
    goal = len(ended()) + count
    with started(command) as driver:
        wait_until(lambda: len(ended()) >= goal)
        steps = len(advanced())
        wait_until(lambda: len(advanced()) > steps)
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    return family


def finish(call):
    with without_tune():
        return json.loads(call(*ARGUMENTS, "pause=0")[1])


def test_three_kills_end_as_an_uninterrupted_sweep_would_with_one_child_for_each_trial(call):
    Path("a.yaml").write_text(json.dumps(SWEEP | {"seeds": 2}))
    planned = json.loads(call(*ARGUMENTS, "--dry-run")[1])["trials"]
    with started(on_a_plain_loop()) as driver:  # The first kill comes as the first trial starts.
        wait_until(trials)
        driver.kill()
    kill_after(2, on_a_plain_loop())  # Each start finds the last one's mirror still at work.
    family = kill_after(2, ON_TUNE)  # This one starts a Ray of its own, which has to die with it.
    wait_until(lambda: not alive(family))
    parent, children = statuses_in_mlflow()
    assert parent == "KILLED" and {status for _, status in children} == {"FINISHED", "KILLED"}
    assert "running" not in call("ls")[1]

    done, before = ended(), len(advanced())
    result = finish(call)
    assert not done & {name for name, _ in advanced()[before:]}
    assert len(advanced()) <= 10 * 9 + 3  # A kill loses at most one step.
    for trial, plan in zip(result["trials"], planned, strict=True):
        x, expected = trial["params"]["x"], {key: plan[key] for key in ("name", "params", "seed")}
        assert expected.items() < trial.items() and trial["status"] == "finished"
        assert trial["score"] == pytest.approx(height(x) + 0.1 * luck(x, trial["seed"]), abs=1e-12)
        assert [row["step"] for row in rows(trial["run"])] == list(range(10))
    assert statuses_in_mlflow() == ("FINISHED", [(each["name"], "FINISHED") for each in planned])


def test_with_optuna_and_asha_a_kill_and_ctrl_c_lose_and_rerun_no_trial(call, ray):
    Path("a.yaml").write_text(json.dumps(SWEEP | {"search": "optuna", "scheduler": "asha"}))
    kill_after(2, on_a_plain_loop())
    kept, before = [trial for trial in trials() if trial["name"] in ended()], len(advanced())
    with started([*ON_TUNE, "pause=2", "budget.concurrency=2"]) as driver:
        wait_until(lambda: len(advanced()) > before + 2)
        Path("hold").touch()  # Or the sweep could end before the second command has started.
        assert "is being trained by process" in call(*ARGUMENTS)[2]
        os.killpg(driver.pid, signal.SIGINT)
        Path("hold").unlink()
        assert json.loads(driver.communicate()[0])["status"] == "stopped"
    assert driver.returncode == 130
    result = finish(call)
    assert all(trial in trials() for trial in kept) and len(result["trials"]) == 10
    assert not {trial["name"] for trial in kept} & {name for name, _ in advanced()[before:]}
    words = {"finished": "FINISHED", "stopped": "KILLED"}
    expected = [(trial["name"], words[trial["status"]]) for trial in result["trials"]]
    assert statuses_in_mlflow() == ("FINISHED", expected) and len(set(dict(expected).values())) == 2
