"""Tracking, against real MLflow stores and a real server."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import rlplatform
from examples.regression import Regression
from rlplatform.runs.tracking.mlflow_mirror import RunMirror
from rlplatform.runs.tracking.mlflow_store import MlflowStore, _legal
from rlplatform.storage.store import Store
from tests import helpers
from tests.helpers import COMMAND, SINE, TINY, checkpoints, free_port, rows, summary, wait_until
from tests.servers import answers, mlflow_server

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so tests copy this file."""
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowStore(f"sqlite:///{path}")
    return path


def sync(run, uri):
    """Do in this process what the mirror process does, and return the MLflow run's id."""
    mirror = RunMirror(Store.open(run), MlflowStore(uri))
    list(mirror.sync())
    return mirror.remote.id


def history(client, run, key):
    points = client.get_metric_history(summary(run)["mlflow_id"], key)
    return sorted((point.step, point.value) for point in points)


def logged(run, key):
    return [(row["step"], row[key]) for row in rows(run) if key in row]


def test_a_resumed_run_stays_one_mlflow_run_and_ui_serves_it(tmp_path, empty_database):
    settings = {"eval_video": True, "storage": "my runs"}
    first = rlplatform.run(TINY, steps=120, **settings)
    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'my runs')}"
    first_id = sync(first, uri)
    (checkpoints(first)[0] / "manifest.json").unlink()  # so that some steps are logged again
    result = rlplatform.run(TINY, lr=5e-4, tracking={"uri": None}, **settings)
    assert result.resumed_from < first.step
    assert [path.name for path in tmp_path.iterdir()] == ["my runs"]

    client = MlflowClient(uri)
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (run.info.run_id, run.info.run_name) == (summary(result)["mlflow_id"], "tiny")
    assert (run.info.run_id, run.info.status) == (first_id, "FINISHED")
    assert run.data.params["env.kwargs.radius"] == "0.4"
    assert int(run.data.params["parameters.total"]) == summary(result)["parameters"]["total"] > 0
    assert run.data.tags["current.lr"] == "0.0005"
    steps = [step for step, _ in history(client, result, "train/loss")]
    assert len(steps) == len(set(steps))
    assert history(client, result, "train/loss")[-2:] == logged(result, "train/loss")[-2:]
    media = {Path(each.path).name for each in client.list_artifacts(run.info.run_id, "media")}
    assert {"learning_curve.png", "step000000000-eval.mp4"} <= media

    untracked = rlplatform.run(SINE, storage="my runs")
    port = free_port()
    with helpers.started([*COMMAND, "ui", "my runs", "--port", port]) as ui:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{url}/health"))
        assert MlflowClient(url).get_run(run.info.run_id).info.run_name == "tiny"
        assert answers(f"{url}/get-artifact?path=media/learning_curve.png&run_id={run.info.run_id}")
        (added,) = MlflowClient(url).search_runs(["1"], "attributes.run_name = 'sine'")
        assert added.data.metrics["eval/loss"] == rows(untracked)[-1]["eval/loss"]
        family = psutil.Process(ui.pid).children(recursive=True)
        sockets = [each for process in family for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        ui.send_signal(signal.SIGTERM)
        assert ui.wait() == 143
        wait_until(lambda: not helpers.alive(family), seconds=20)


def test_a_server_that_is_down_stops_nothing_and_catches_up(
    tmp_path, monkeypatch, capsys, empty_database
):
    shutil.copy(empty_database, "server.db")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    early = rlplatform.run(SINE, name="early", tracking={"uri": url})
    assert early.status == "finished"
    assert "copy of this run in MLflow is incomplete" in capsys.readouterr().err

    advance, client = Regression.advance, MlflowClient(url)

    def has_step_20():
        found = client.search_runs([each.experiment_id for each in client.search_experiments()])
        return found and len(client.get_metric_history(found[0].info.run_id, "eval/loss")) == 3

    def advancing(self, target):  # The server comes up in the middle of this run.
        if self.step == 20:
            wait_until(lambda: "not taking updates" in Path("runs/sine/log.txt").read_text())
            stack.enter_context(mlflow_server(tmp_path, port))
            wait_until(has_step_20)
        return advance(self, target)

    monkeypatch.setattr(Regression, "advance", advancing)
    with ExitStack() as stack:
        late = rlplatform.run(SINE, tracking={"uri": url})
        rlplatform.run(SINE, name="early", tracking={"uri": url})
        for result in (early, late):
            assert history(client, result, "train/loss") == logged(result, "train/loss")
            assert client.list_artifacts(summary(result)["mlflow_id"], "media")


def test_runs_that_start_together_share_a_new_database(tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"
    runs = [rlplatform.run(SINE, name=name, steps=10) for name in "abc"]
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(sync, runs, [uri] * 3))) == 3
    assert sorted(run.info.run_name for run in MlflowClient(uri).search_runs(["1"])) == list("abc")


def test_copies_that_diverge_have_a_run_each_and_a_moved_one_keeps_its_own(
    tmp_path, empty_database
):
    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path)}"

    def mirrored(folder, **settings):
        storage, name = folder.split("/")
        result = rlplatform.run(SINE, storage=storage, name=name, **settings)
        points = MlflowClient(uri).get_metric_history(mlflow_id := sync(result, uri), "train/loss")
        assert sorted((each.step, each.value) for each in points) == logged(result, "train/loss")
        return mlflow_id

    first = mirrored("here/a", steps=10)
    shutil.copytree("here/a", "here/beside")
    shutil.copytree("here/a", "there/a")
    beside = mirrored("here/beside", lr=0.1)
    Path("here/a").rename("here/moved")
    assert mirrored("here/moved", steps=20) == first
    assert len({first, beside, mirrored("there/a", lr=0.2)}) == 3
    assert mirrored("here/beside", lr=0.1, steps=50) == beside


def test_tracking_can_be_off():
    assert summary(rlplatform.run(SINE))["mlflow_id"] is None
    assert [path.name for path in Path("runs").iterdir()] == ["sine"]


@pytest.mark.parametrize("name", ["eval/acc@5", "a//b/", "../up", "Δ (m/s²)", "a/./b", "x" * 300])
def test_any_metric_name_is_made_legal(name):
    from mlflow.utils.validation import _validate_metric

    assert _validate_metric(_legal(name), 0.0, 0, 0) is None
