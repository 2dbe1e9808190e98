"""Tracking, against real MLflow stores and a real server."""

import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import rlplatform
from rlplatform.runs.mirror import _legal
from tests import helpers
from tests.helpers import COMMAND, SINE, TINY, checkpoints, free_port, rows, summary, wait_until


def history(client, run, key):
    points = client.get_metric_history(summary(run)["mlflow_id"], key)
    return sorted((point.step, point.value) for point in points)


def logged(run, key):
    return [(row["step"], row[key]) for row in rows(run) if key in row]


def answers(url):
    with suppress(OSError):
        return urllib.request.urlopen(url, timeout=5).status == 200


def test_a_resumed_run_stays_one_mlflow_run_and_ui_serves_it(tmp_path):
    settings = {"tracking": {"uri": None}, "eval_video": True, "storage": "my runs"}
    first = rlplatform.run(TINY, steps=120, **settings)
    (checkpoints(first)[0] / "manifest.json").unlink()  # so that some steps are logged again
    result = rlplatform.run(TINY, lr=5e-4, **settings)
    assert result.resumed_from < first.step
    assert [path.name for path in tmp_path.iterdir()] == ["my runs"]

    client = MlflowClient(f"sqlite:///{tmp_path}/my runs/mlflow.db")
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (run.info.run_id, run.info.run_name) == (summary(result)["mlflow_id"], "tiny")
    assert run.info.status == "FINISHED"
    assert run.data.params["env.kwargs.radius"] == "0.4"
    assert int(run.data.params["parameters.total"]) == summary(result)["parameters"]["total"] > 0
    assert run.data.tags["current.lr"] == "0.0005"
    steps = [step for step, _ in history(client, result, "train/loss")]
    assert len(steps) == len(set(steps))
    assert history(client, result, "train/loss")[-2:] == logged(result, "train/loss")[-2:]
    media = {Path(each.path).name for each in client.list_artifacts(run.info.run_id, "media")}
    assert {"learning_curve.png", "step000000000-eval.mp4"} <= media

    port = free_port()
    with helpers.started([*COMMAND, "ui", "my runs", "--port", port]) as ui:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{url}/health"))
        assert MlflowClient(url).get_run(run.info.run_id).info.run_name == "tiny"
        assert answers(f"{url}/get-artifact?path=media/learning_curve.png&run_id={run.info.run_id}")
        family = psutil.Process(ui.pid).children(recursive=True)
        sockets = [each for process in family for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        ui.send_signal(signal.SIGTERM)
        assert ui.wait() == 143
        wait_until(lambda: not helpers.alive(family), seconds=20)


def test_a_server_that_is_down_stops_nothing_and_catches_up_later(tmp_path, capsys):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    result = rlplatform.run(SINE, tracking={"uri": url})
    assert result.status == "finished"
    assert "MLflow's copy of this run is incomplete" in capsys.readouterr().err

    server = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--port", port]
    server += ["--backend-store-uri", f"sqlite:///{tmp_path}/server.db"]
    with helpers.started(["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", *server]):
        wait_until(lambda: answers(f"{url}/health"))
        rlplatform.run(SINE, tracking={"uri": url})
        client = MlflowClient(url)
        assert history(client, result, "train/loss") == logged(result, "train/loss")
        assert client.list_artifacts(summary(result)["mlflow_id"], "media")


def test_runs_that_start_together_share_a_new_database(tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"
    runs = [rlplatform.run(SINE, name=name) for name in "abc"]
    mirror = [sys.executable, "-m", "rlplatform.runs.mirroring"]
    processes = [
        subprocess.Popen([*mirror, run.run, summary(run)["attempt"], uri], stdin=subprocess.DEVNULL)
        for run in runs
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sorted(run.info.run_name for run in MlflowClient(uri).search_runs(["1"])) == list("abc")


def test_tracking_can_be_off():
    assert summary(rlplatform.run(SINE))["mlflow_id"] is None
    assert [path.name for path in Path("runs").iterdir()] == ["sine"]


@pytest.mark.parametrize("name", ["eval/acc@5", "a//b/", "../up", "Δ (m/s²)", "a/./b", "x" * 300])
def test_any_metric_name_is_made_legal(name):
    from mlflow.utils.validation import _validate_metric

    assert _validate_metric(_legal(name), 0.0, 0, 0) is None
