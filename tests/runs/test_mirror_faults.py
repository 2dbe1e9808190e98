"""Tracking goes on after people delete or rename things in MLflow, and after its process dies."""

from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import rlplatform
from examples.regression import Regression
from rlplatform.runs.tracking import mlflow_mirror, process
from rlplatform.runs.tracking.mlflow_store import MlflowStore
from rlplatform.storage.store import Store
from tests.helpers import SINE, rows, summary, wait_until
from tests.sweeps.plain_loop import without_tune
from tests.sweeps.samples import hill

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    MlflowStore(uri := f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")
    return uri


def runs_in(client, name):
    experiment = client.get_experiment_by_name(name)
    return client.search_runs([experiment.experiment_id]) if experiment else []


def assert_whole_in(client, name, result):
    (run,) = runs_in(client, name)
    assert (run.info.run_id, run.info.status) == (summary(result)["mlflow_id"], "FINISHED")
    points = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted(each.step for each in points) == [row["step"] for row in rows(result)[1:]]


def at_steps(monkeypatch, actions):
    advance = Regression.advance

    def advancing(self, target):
        actions.get(self.step, lambda: None)()
        return advance(self, target)

    monkeypatch.setattr(Regression, "advance", advancing)


def test_a_run_is_copied_again_after_it_or_its_experiment_is_deleted(uri, monkeypatch):
    client = MlflowClient(uri)

    def copy():
        wait_until(lambda: runs_in(client, "lab"))
        return runs_in(client, "lab")[0].info

    def delete_the_run():
        client.delete_run(copy().run_id)

    def delete_the_experiment():
        client.delete_experiment(copy().experiment_id)

    at_steps(monkeypatch, {10: delete_the_run, 30: delete_the_experiment})
    result = rlplatform.run(SINE, tracking={"uri": uri, "experiment": "lab"})
    assert_whole_in(client, "lab-2", result)
    said = Path(result, "log.txt").read_text()
    assert "copy of sine was deleted" in said and "so this goes in lab-2" in said
    assert client.get_experiment_by_name("lab").lifecycle_stage == "deleted"


def test_a_mirror_that_dies_is_reported_and_replaced_at_the_end(uri, monkeypatch):
    def kill_the_mirror():
        children = psutil.Process().children()
        (mirror,) = (each for each in children if process.__name__ in each.cmdline())
        mirror.kill()
        wait_until(lambda: "has died" in Path("runs/sine/log.txt").read_text())

    at_steps(monkeypatch, {10: kill_the_mirror})
    result = rlplatform.run(SINE, tracking={"uri": uri, "experiment": "killed"})
    assert_whole_in(MlflowClient(uri), "killed", result)


def test_a_sweep_stays_together_in_an_experiment_that_is_renamed(uri):
    client = MlflowClient(uri)
    for trials in (1, 2):
        with without_tune():
            folder = rlplatform.tune(hill(budget={"trials": trials}), steps=1).sweep
        mirror = mlflow_mirror.SweepMirror(Store.open(folder), MlflowStore(uri))
        list(mirror.sync())
        client.rename_experiment(mirror.remote.experiment_id, "renamed")
    assert len(runs_in(client, "renamed")) == 3 and not runs_in(client, "rlplatform")
