"""Weights & Biases and TensorBoard, beside MLflow, read back from what their real clients wrote."""

import json
import shutil
import struct
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlplatform
from rlplatform import InputError
from rlplatform.experiment.request import resolve
from tests import helpers
from tests.helpers import COMMAND, SINE, TINY, rows, summary, wait_until
from tests.sweeps.plain_loop import without_tune
from tests.sweeps.samples import BASE, hill

pytestmark = pytest.mark.integration
ALL = {"tracking.uri": None, "tracking.wandb": "lab", "tracking.tensorboard": True}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_DIR", raising=False)


def records_in(file):
    """W&B's records lie in LevelDB's log format: blocks of 32 kB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 2**15 - at % 2**15) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(whole)
            whole = b""


def in_wandb(run):
    (file,) = Path(run).glob("wandb/offline-run-*/run-*.wandb")
    found = SimpleNamespace(rows=[], summary={}, config={}, files=file.parent / "files")

    def items(updates):
        return {"/".join(x.nested_key) or x.key: json.loads(x.value_json) for x in updates}

    for record in records_in(file):
        if record.HasField("run"):
            found.run = record.run
        elif record.HasField("history"):
            found.rows.append(items(record.history.item))
        found.summary |= items(record.summary.update)
        found.config |= items(record.config.update)
    return found


def wandb_rows(run):
    return [
        {"step": row["_step"]} | {k: x for k, x in row.items() if not k.startswith(("_", "media"))}
        for row in in_wandb(run).rows
    ]


def by_step(points):
    """Rows from (name, step, value), none of which may repeat a step."""
    found = defaultdict(dict)
    for name, step, value in points:
        assert name not in found[step]
        found[step][name] = value
    return [{"step": step} | found[step] for step in sorted(found)]


def in_tensorboard(run):
    assert len(list(Path(run, "tensorboard").iterdir())) == 1
    return EventAccumulator(f"{run}/tensorboard", purge_orphaned_data=False).Reload()


def tensorboard_rows(run):
    reader = in_tensorboard(run)
    names = reader.Tags()["scalars"]
    return by_step((name, x.step, x.value) for name in names for x in reader.Scalars(name))


def logged(run, kind=float):
    return [
        {k: x if k == "step" else kind(x) for k, x in row.items() if k != "phase"}
        for row in rows(run, timings=True)
    ]


def test_after_three_kills_each_tracker_holds_one_run_with_the_rows_of_the_folder():
    settings = BASE | ALL | {"name": "hill", "steps": 24, "checkpoint_every": 5, "eval_every": 5}
    Path("hill.yaml").write_text(json.dumps(settings | {"pause": 0.2}))
    run = Path("runs/hill")

    def has_row(step):
        return (run / "metrics.jsonl").exists() and f'"step": {step},' in (
            run / "metrics.jsonl"
        ).read_text()

    for step in (3, 7, 17):  # Each lies between two checkpoints, so some steps are made again.
        with helpers.started([*COMMAND, "run", "hill.yaml"]) as process:
            wait_until(lambda step=step: has_row(step))
            mirrors = psutil.Process(process.pid).children(recursive=True)
        wait_until(lambda mirrors=mirrors: not helpers.alive(mirrors))
    assert rlplatform.run("hill.yaml").resumed_from == 15

    assert [row["step"] for row in logged(run)] == list(range(25))
    assert wandb_rows(run) == logged(run)
    assert tensorboard_rows(run) == logged(run, np.float32)
    client = MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db")
    (copy,) = client.search_runs(["1"])
    points = (
        x for key in copy.data.metrics for x in client.get_metric_history(copy.info.run_id, key)
    )
    assert by_step((x.key, x.step, x.value) for x in points) == logged(run)
    ids = summary(run)
    assert (ids["mlflow_id"], ids["wandb_id"]) == (copy.info.run_id, in_wandb(run).run.run_id)


def test_sync_sends_a_finished_run_with_its_settings_videos_and_plots():
    run = rlplatform.run(TINY, steps=40, eval_video=True).run
    done = helpers.cli(
        "sync", run, "tracking.wandb=team/lab", "tracking.tensorboard=true", "--json"
    )
    assert list(json.loads(done.stdout)["trackers"]) == ["wandb", "tensorboard"]

    copy = in_wandb(run)
    assert (copy.run.entity, copy.run.project, copy.run.display_name) == ("team", "lab", "tiny")
    assert (copy.config["env"]["kwargs"], wandb_rows(run)) == ({"radius": 0.4}, logged(run))
    assert copy.summary["rlplatform/id"] == summary(run)["id"]
    assert sorted(x.suffix for x in copy.files.glob("media/**/*.*")) == [".mp4", ".mp4", ".png"]
    reader = in_tensorboard(run)
    assert [x.encoded_image_string[:3] for x in reader.Images("media/eval")] == [b"GIF"] * 2
    assert reader.Images("media/learning_curve")[0].width > 100
    text = reader.Tensors("config")[0].tensor_proto.string_val[0].decode()
    assert "radius: 0.4" in text and summary(run)["id"] in text


def test_a_sweeps_trials_are_grouped_and_each_knows_its_ids():
    with without_tune():
        sweep = Path(rlplatform.tune(hill(budget={"trials": 2}), steps=2, **ALL).sweep)
    trials, client = (
        sorted(sweep.glob("*/run.json")),
        MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db"),
    )
    assert len(trials) == 2
    for trial in (each.parent for each in trials):
        copy, ids = in_wandb(trial), summary(trial)
        assert (copy.run.run_group, copy.run.run_id) == (sweep.name, ids["wandb_id"])
        assert copy.summary["score"] == pytest.approx(tensorboard_rows(trial)[-1]["score"])
        assert client.get_run(ids["mlflow_id"]).data.tags["rlplatform.id"] == ids["id"]


def test_an_outage_of_one_tracker_stops_neither_training_nor_the_others(monkeypatch, call):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr("rlplatform.runs.tracking.handle.FINAL_SYNC_SECONDS", 8)
    result = rlplatform.run(SINE, **ALL | {"tracking.uri": "off"})
    assert result.status == "finished"
    assert "in Weights & Biases is incomplete" in Path(result, "log.txt").read_text()

    assert tensorboard_rows(result.run) == logged(result, np.float32)

    monkeypatch.setenv("WANDB_MODE", "offline")
    done = helpers.cli("sync", result.run)
    assert (done.returncode, "unsent, as WANDB_MODE is offline" in done.stdout) == (0, True)
    assert wandb_rows(result) == logged(result)


def test_tensorboard_follows_a_run_that_goes_back_and_takes_another_way(call):
    run = rlplatform.run(SINE, steps=20).run
    call("sync", run, "tracking.tensorboard=true")
    shutil.rmtree(helpers.checkpoints(run)[0])
    rlplatform.run(SINE, lr=0.5)
    call("sync", run, "tracking.tensorboard=true")
    assert tensorboard_rows(run) == logged(run, np.float32)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "has no tracker"),
        (["lr=1"], 2, "only the settings `tracking.*`"),
        (["tracking.uri=http://127.0.0.1:9"], 1, "MLflow at http://127.0.0.1:9 has not taken"),
    ],
)
def test_sync_says_what_went_wrong(words, status, message):
    done = helpers.cli("sync", rlplatform.run(SINE, steps=10).run, *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_a_missing_client_and_a_bad_project_are_refused_before_training(monkeypatch):
    for name in ("a/b/c", "what?", "true", "x" * 129):
        with pytest.raises(InputError, match="a project's name"):
            resolve(SINE, {"tracking.wandb": name})
    monkeypatch.setattr("rlplatform.runs.tracking.trackers.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '.\[wandb\]'"):
        rlplatform.run(SINE, **ALL)
    assert not Path("runs").exists()
