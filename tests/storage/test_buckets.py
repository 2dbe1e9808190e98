"""Runs and datasets in a real S3 server."""

import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import rlplatform
from examples.regression import Regression
from rlplatform.runs import checkpoint_manager
from rlplatform.runs.tracking.mlflow_mirror import StorageMirror
from rlplatform.runs.tracking.ui import database_folder
from rlplatform.storage.cache import cache_root
from rlplatform.storage.downloads import local_copy
from rlplatform.storage.store import Store
from tests import servers
from tests.algorithms.classifier import samples as classifier
from tests.data import files, layouts
from tests.helpers import (
    SINE,
    TINY,
    assert_identical,
    assert_same_run,
    free_port,
    record,
    rows,
    started,
    wait_until,
)

pytestmark = pytest.mark.integration
STATES = ("model", "optimizer")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.seaweed(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


def at_step(monkeypatch, actions):
    advance = Regression.advance

    def advancing(self, target):
        actions.pop(self.step, lambda: None)()
        return advance(self, target)

    monkeypatch.setattr(Regression, "advance", advancing)


def test_a_run_in_a_bucket_resumes_exactly_and_every_command_reads_it(s3, call):
    storage = "s3://lab/my runs"
    first = rlplatform.run(TINY, storage=f"{storage}/", steps=120, **{"tracking.uri": None})
    assert first.run == f"{storage}/tiny"
    status, answer, _ = call("resume", first.run, "steps=200", "--json")
    assert (status, json.loads(answer)["resumed_from"]) == (0, first.step)
    assert not list(Path().iterdir())
    fetched = s3.download(first.run, "fetched")
    twin = rlplatform.run(TINY, steps=120) and rlplatform.run(TINY)
    assert_same_run(fetched, twin)
    assert "Finished at step" in (fetched / "log.txt").read_text().split("Continuing")[1]
    assert len(checkpoint_manager.names(Store.open(first))) == len(
        checkpoint_manager.names(Store.open(twin))
    )

    assert [run["run"] for run in json.loads(call("ls", storage, "--json")[1])["runs"]] == [
        first.run
    ]
    assert call("eval", first.run)[1] == call("eval", twin.run)[1]
    assert call("compare", storage, "--out", "s3://lab/report")[0] == 0
    assert call("data", "record", first.run, "recorded", "--episodes", 1)[0] == 0
    assert rlplatform.run(TINY, name="next", init_from=first.run, steps=0).status == "finished"
    assert f"Did you mean {first.run}?" in call("resume", f"{storage}/tinu")[2]

    home = database_folder(bucket := Store.open(storage))  # which `rlplatform ui` serves
    StorageMirror(bucket, home).refresh()
    client = MlflowClient(f"sqlite:///{home.path('mlflow.db')}")
    (run,) = client.search_runs(["1"])
    assert run.data.metrics["eval/return"] == rows(twin)[-1]["eval/return"]
    curve = client.download_artifacts(run.info.run_id, "media/learning_curve.png", ".")
    assert Path(curve).read_bytes() == (fetched / "media/learning_curve.png").read_bytes()


def test_the_server_can_be_named_in_the_address(s3, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    options = f"?endpoint_override={s3.endpoint.removeprefix('http://')}&scheme=http"
    result = rlplatform.run(SINE, storage=f"s3://lab/named{options}")
    assert result.run == f"s3://lab/named/sine{options}"
    assert rlplatform.load(result)(torch.zeros(1, 1)).shape == (1, 1)


def test_a_bucket_that_cannot_be_used_is_refused_at_once(s3, monkeypatch, call):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another secret")
    status, _, said = call("run", TINY, "storage=s3://lab/refused")
    assert (status, "AWS credentials" in said, "another secret" in said) == (2, True, False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    for command in ("ls", "resume", "eval", "compare", "ui"):
        status, _, said = call(command, "s3://lab/refused")
        assert (status, said.startswith("error: Cannot use s3://lab/refused")) == (2, True)


def test_training_goes_on_while_the_bucket_answers_nothing(s3, monkeypatch):
    """Were it to wait for an upload, it would never come to the step that ends the outage."""
    twin, outage = rlplatform.run(SINE), s3.frozen()
    at_step(monkeypatch, {5: outage.__enter__, 35: lambda: outage.__exit__(None, None, None)})
    result = rlplatform.run(SINE, storage="s3://lab/frozen", **{"recovery.storage_seconds": 1})
    assert_same_run(s3.download(result.run, "fetched"), twin, STATES)


def test_uploads_are_retried_and_a_long_outage_keeps_the_last_checkpoint(s3, monkeypatch, capfd):
    twin, run = rlplatform.run(SINE), Store.open("s3://lab/outage/sine")
    settings = SINE | {"storage": "s3://lab/outage"}

    def go_down_after(step):
        wait_until(
            lambda: (
                next(checkpoint_manager.readable(run), None)
                and checkpoint_manager.last(run).step == step
            )
        )
        time.sleep(1)  # for the server to have it on its disk
        s3.stop()

    def come_back():
        wait_until(lambda: "Trying for 600 s" in capfd.readouterr().err)
        s3.start()

    at_step(monkeypatch, {5: lambda: go_down_after(0), 15: come_back})
    assert rlplatform.run(settings, steps=20).status == "finished"
    at_step(monkeypatch, {35: lambda: go_down_after(30)})
    with pytest.raises(OSError, match=r"has failed for 1 s.*last checkpoint there stands"):
        rlplatform.run(settings, **{"recovery.storage_seconds": 1})
    s3.start()
    assert rlplatform.run(settings).resumed_from == 30
    assert_same_run(s3.download(run.root, "fetched"), twin, STATES)


def test_a_dataset_is_downloaded_once_and_then_only_where_it_has_changed(s3, call):
    address = s3.upload(record("demos"), "data/demos")
    settings = {"offline_steps": 5, "steps": 0}
    here = rlplatform.run(TINY, name="here", **settings, **{"dataset.path": "demos"})
    there = rlplatform.run(TINY, name="there", **settings, **{"dataset.path": address})
    assert_same_run(here, there)
    status, _, said = call("data", "inspect", address)
    assert (status, "Downloading" in said) == (0, False)

    copy, bucket = local_copy(address), Store.open(address)
    before = {file: file.stat().st_ino for file in copy.rglob("*") if file.is_file()}
    bucket.write("meta/stats.json", b"{}")
    bucket.delete("meta/tasks.parquet")
    after = {file: file.stat().st_ino for file in local_copy(address).rglob("*") if file.is_file()}
    assert {file.name for file in before if before[file] != after.get(file)} == {
        "stats.json",
        "tasks.parquet",
    }
    assert local_copy(f"{address}/meta/stats.json").read_text() == "{}"
    assert "There is nothing at" in call("data", "inspect", "s3://lab/data/none")[2]


@pytest.mark.parametrize("write", [layouts.buffer, layouts.aloha])
def test_a_folder_of_zarr_or_of_aloha_is_read_as_it_is_here(s3, write):
    address = s3.upload(write("set"), f"data/{write.__name__}")
    assert replace(files.report(address), path="") == replace(files.report("set"), path="")


@pytest.mark.parametrize("format", ["lerobot", "minari"])
def test_only_the_chosen_episodes_are_downloaded(s3, call, monkeypatch, format):
    def episodes_here():
        paths = map(str, cache_root().glob("*/downloads/*/files/**/*.parquet"))
        return sorted(int(re.search(r"(\d)(/part-0)?\.parquet", path)[1]) for path in paths)

    def inspected(*settings):
        _, out, error = call("data", "inspect", address, *settings, "--json")
        if not out:
            return error
        found = json.loads(out)
        return list(found["lengths"]), [x for x in found["warnings"] if "one episode" not in x]

    if format == "lerobot":
        address = s3.upload(files.lerobot("set", "v2.1"), "data/some")
    else:
        address = s3.upload(files.minari("set", "parquet", lengths=[2, 2, 2]), "data/few")
    assert "has episodes 0-2" in inspected("dataset.episodes=7")
    assert (inspected("dataset.episodes=2"), episodes_here()) == ((["2"], []), [2])
    assert (inspected("dataset.exclude=0"), episodes_here()) == ((["1", "2"], []), [1, 2])
    assert f"a copy of {address}" in call("data", "cache")[1]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert inspected("dataset.episodes=1") == (["1"], [])
    assert "Cannot use" in inspected()  # A part of the dataset does not stand in for all of it.


def test_the_classifier_reads_folders_of_pictures_from_a_bucket(s3):
    here = classifier.train(**{"dataset.path": str(classifier.folders())})
    there = classifier.train(name="there", **{"dataset.path": s3.upload("set", "data/pictures")})
    assert there.metrics["eval/loss"] == here.metrics["eval/loss"]


def test_a_run_in_an_emulator_of_googles_storage_resumes_exactly(call):
    port = free_port()
    emulator = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1"]
    emulator += [f"--port={port}", "--in-memory", "--default-bucket=lab"]
    options = f"?endpoint_override=127.0.0.1:{port}&scheme=http&anonymous=true"
    with started(emulator, stderr=subprocess.DEVNULL):
        wait_until(lambda: servers.answers(f"http://127.0.0.1:{port}/"))
        first = rlplatform.run(SINE, storage=f"gs://lab/runs{options}", steps=20)
        assert call("resume", first.run, "steps=60")[0] == 0
        run, twin = Store.open(first), Store.open(rlplatform.run(SINE, steps=60))
        assert_identical(
            checkpoint_manager.last(run).read("model"), checkpoint_manager.last(twin).read("model")
        )
        assert len(checkpoint_manager.names(run)) == len(checkpoint_manager.names(twin))
        assert "finished" in call("ls", f"gs://lab/runs{options}")[1]
        assert (local_copy(run.path("metrics")).is_dir(), run.parent.names()) == (True, ["sine"])
