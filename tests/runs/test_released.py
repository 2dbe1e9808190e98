"""Runs that earlier releases wrote. They have to open, whole, in every later one."""

import csv
import hashlib
import json
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import rlplatform
from rlplatform.runs import checkpoint_manager, folder
from rlplatform.runs.checkpoint import read_checked, verify
from rlplatform.storage.store import Store
from tests.helpers import checkpoints, rows, snapshot, summary

RELEASED = Path(__file__).with_name("released")
# Each run's last step, and a larger budget.
RUNS = {
    "online-tdmpc": (201, 260),
    "offline-tdmpc": (88, 100),
    "tdmpc2": (101, 130),
    "classifier": (20, 25),
    "diffusion": (20, 25),
    "sac": (80, 120),
    "ppo": (128, 192),
    "regression": (40, 50),
    "bmpc": (119, 150),
    "tasks-tdmpc": (128, 160),
    "imitation": (20, 25),
}
DATASETS = {"offline-tdmpc": "states", "classifier": "camera", "imitation": "states"}
SENSITIVE = (
    "tdmpc2",
    "bmpc",
)  # At these sizes they amplify rounding, most of all in gradients' norms.
TRIALS = ["sweep/c000-seed0", "sweep/c001-seed0", "sweep/c002-seed0"]
NEWER = 99


@pytest.fixture(autouse=True)
def runs(in_an_empty_folder):
    """A copy of them all, as ./runs."""
    return shutil.copytree(RELEASED, Path("runs").absolute())


@pytest.fixture
def answer(call):
    def answer(*arguments):
        status, out, err = call(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return answer


def wave(*shape, phase=0):
    return torch.arange(torch.Size(shape).numel()).add(phase).sin().view(shape)


def output(name, model):
    """What a fixture's model makes of fixed inputs."""
    if name == "tasks-tdmpc":
        model, inputs = model.for_task("Pendulum-v1"), [wave(4, 3)]
    elif "mpc" in name or name == "imitation":
        prefix = "observation." if name == "imitation" else ""  # It knows only its dataset.
        keys = (prefix + key for key in ("goal", "position", "velocity"))
        inputs = [{key: wave(4, 2, phase=i) / 2 for i, key in enumerate(keys)}]
    elif name == "classifier":
        inputs = [{"observation.images.pixels": (127 + 127 * wave(4, 16, 16, 3)).byte()}]
    elif name == "diffusion":
        inputs = [wave(8, 96), wave(8, 96, phase=1)]
    elif name == "ppo":
        inputs = [30 * wave(16, 4)]  # Wide enough for it to choose either action.
    else:
        inputs = [wave(8, 3 if name == "sac" else 1)]
    torch.manual_seed(0)
    with torch.no_grad():
        result = model(*inputs)
    return result[0] if isinstance(result, tuple) else result


def assert_nearly(row, expected, name):
    """The tolerance is for processors other than the one that made the fixtures."""
    row = {k: x for k, x in row.items() if not k.startswith("diagnostics/")}  # Most had none.
    near = partial(pytest.approx, rel=1e-3, abs=1e-4)
    if name.startswith(SENSITIVE):
        near = partial(pytest.approx, rel=0.03)
        expected = {k: x for k, x in expected.items() if k == "train/loss" or type(x) is not float}
        row = {key: row[key] for key in expected}
    assert row == {key: near(x) if isinstance(x, float) else x for key, x in expected.items()}


def committed_rows(run):
    """From the segments, as the oldest fixture has no metrics.jsonl."""
    segments = checkpoint_manager.last(Store.open(run)).manifest["metrics"]
    lines = [line for each in segments for line in (run / each).read_text().splitlines()]
    return [json.loads(line) for line in lines]


def test_ls_lists_them_all(answer):
    listed = {run["name"]: run for run in answer("ls")["runs"]}
    assert {name: run["status"] for name, run in listed.items()} == dict.fromkeys(
        [*RUNS, "sweep"], "finished"
    )
    assert {name: listed[name]["step"] for name in RUNS} == {n: s for n, (s, _) in RUNS.items()}
    assert listed["sweep"]["trials"] == {"finished": 2, "stopped": 1}
    assert [f"sweep/{run['name']}" for run in answer("ls", "runs/sweep")["runs"]] == TRIALS


@pytest.mark.parametrize("name", [*RUNS, *TRIALS])
def test_every_checkpoint_verifies(runs, name):
    run = Store.open(runs / name)
    readable = list(checkpoint_manager.readable(run))
    assert len(readable) == len(checkpoint_manager.names(run)) > 0
    for checkpoint in readable:
        # The oldest fixture has the replay shards of its last checkpoint only.
        verify(checkpoint, shards=name != "online-tdmpc" or checkpoint is readable[0])
        for path, checksum in checkpoint.manifest["metrics"].items():
            assert read_checked(run, path, checksum)


@pytest.mark.parametrize("checkpoint", ["best", "last"])
@pytest.mark.parametrize("name", [*RUNS, *TRIALS])
def test_a_model_gives_the_outputs_that_it_gave_then(runs, name, checkpoint):
    recorded = json.loads((runs / "outputs.json").read_text())[name][checkpoint]
    found = output(name, rlplatform.load(runs / name, checkpoint))
    expected = torch.tensor(recorded, dtype=found.dtype)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["resume", "run"])
@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("sac", "ppo")])
def test_a_run_goes_on_to_the_losses_that_the_release_reaches(runs, answer, name, how):
    recorded = json.loads((runs / "continued.json").read_text())[name]
    # Otherwise, another processor's rounding would lead them into other episodes.
    changes = ["planner.enabled=false"] if name in SENSITIVE else []
    assert_it_goes_on_and_keeps_its_rows(runs, answer, name, how, changes)
    found = [row for row in rows(runs / name) if row["step"] > RUNS[name][0]]
    for row, expected in zip(found, recorded, strict=True):
        assert_nearly(row, expected, name)
    assert "train/loss" in recorded[-1]


@pytest.mark.integration
@pytest.mark.parametrize(("name", "how"), [("sac", "resume"), ("ppo", "run")])
def test_a_baseline_goes_on(runs, answer, ray, name, how):
    assert_it_goes_on_and_keeps_its_rows(runs, answer, name, how)


def assert_it_goes_on_and_keeps_its_rows(runs, answer, name, how, changes=()):
    run, (step, steps) = runs / name, RUNS[name]
    before = committed_rows(run)
    command = ["run", f"{run}.yaml"] if how == "run" else ["resume", run]
    if how == "resume" and name in DATASETS:
        command.append(f"dataset.path={runs}/recordings/{DATASETS[name]}")
    if how == "run":
        assert answer(*command)["step"] == step  # The very same command finds it finished.
    result = answer(*command, f"steps={steps}", *changes)
    assert (result["run"], result["status"], result["resumed_from"]) == (str(run), "finished", step)
    after = rows(run, timings=True)
    assert after[: len(before)] == before
    assert before[0]["step"] == 0 and after[-1]["step"] == result["step"] >= steps
    assert [each["key"] for each in summary(run)["changes"]] == [x.split("=")[0] for x in changes]
    if name == "online-tdmpc":
        assert after[-1]["total/updates"] == int(0.3 * result["step"] + 1e-6)


@pytest.mark.integration
def test_a_run_goes_on_alike_with_the_fast_paths(runs, answer, graphs):
    shutil.copytree(runs / "online-tdmpc", runs / "fast")
    answer("resume", "online-tdmpc", "steps=210")
    answer("resume", "fast", "steps=210", "compile=true")
    fast, plain = (rows(runs / name)[-1] | {"phase": 0} for name in ("fast", "online-tdmpc"))
    assert fast == pytest.approx(plain, rel=1e-3)
    assert len(graphs) == 3  # the update, and plans with and without exploration


@pytest.mark.integration
def test_a_sweep_goes_on_with_a_larger_budget(runs, answer, ray):
    stored = json.loads((runs / "sweep/sweep.json").read_text())
    old = {name: snapshot(runs / name / "checkpoints") for name in TRIALS}
    same = answer("tune", "runs/sweep.yaml")
    assert [trial["score"] for trial in same["trials"]] == [t["score"] for t in stored["trials"]]
    assert same["best"]["run"] == str(runs / TRIALS[2])
    more = answer("tune", "runs/sweep.yaml", "budget.trials=5")
    assert (more["status"], more["trials"][:3]) == ("finished", same["trials"])
    assert len({trial["params"]["lr"] for trial in more["trials"]}) == 5
    assert all(trial["status"] in ("finished", "stopped") for trial in more["trials"])
    assert json.loads((runs / "sweep/sweep.json").read_text())["rungs"][:3] == stored["rungs"]
    assert old == {name: snapshot(runs / name / "checkpoints") for name in TRIALS}


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["online-tdmpc", "offline-tdmpc", "sac", "ppo"], 4),
        (["classifier"], 1),
        (["diffusion"], 1),
        (["imitation"], 1),
        (["regression", "sweep"], 3),  # without the trial that ASHA stopped
    ],
)
def test_compare_reads_them(runs, answer, names, count):
    answer("compare", *(runs / name for name in names))
    compared = list(csv.DictReader(Path("comparison/runs.csv").read_text().splitlines()))
    assert len(compared) == count
    assert all(math.isfinite(float(run["score"])) for run in compared)
    assert Path("comparison/report.html").exists()


@pytest.mark.parametrize(
    ("name", "episodes", "frames"), [("states", 4, 80), ("camera", 6, 120), ("robot", 2, 20)]
)
def test_a_recording_opens(runs, answer, name, episodes, frames):
    found = answer("data", "inspect", runs / "recordings" / name)
    assert (found["episodes"], found["frames"]) == (episodes, frames)


def test_a_runs_id_in_a_tracker_is_read(runs):
    """Every tracker's note has one format, and only a server's id is shown."""
    (runs / "bmpc/tracking/tensorboard.json").rename(runs / "bmpc/tracking/wandb.json")
    assert folder.summarise(Store.open(runs / "bmpc"))["wandb_id"] == "tensorboard"


def make_newer(file):
    record = json.loads(file.read_text()) | {"format_version": NEWER}
    if record.pop("checksum", None):
        record["checksum"] = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps(record))
    return file


def assert_refused(call, runs, file, commands):
    before = snapshot(runs)
    for command in commands:
        status, _, err = call(*command)
        assert status == 2, (command, err)
        assert file.name in err and f"format version {NEWER}" in err, (command, err)
        assert "Upgrade rlplatform" in err and "Traceback" not in err, (command, err)
        assert snapshot(runs) == before, command


def assert_listed_as_newer(answer, name):
    listed = {run["name"]: run for run in answer("ls")["runs"]}
    assert f"format version {NEWER}" in listed.pop(name)["error"]
    assert [run["status"] for run in listed.values()] == ["finished"] * len(RUNS)


@pytest.mark.parametrize("kind", ["run.json", "attempt", "manifest"])
def test_a_newer_run_is_refused_and_left_alone(runs, call, answer, kind):
    run = runs / "offline-tdmpc"
    files = {
        "run.json": run / "run.json",
        "attempt": next(run.glob("attempts/*.json")),
        "manifest": checkpoints(run)[0] / "manifest.json",
    }
    file = make_newer(files[kind])
    dataset = f"dataset.path={runs}/recordings/states"
    commands = [
        ["run", f"{run}.yaml"],
        ["run", f"{run}.yaml", "steps=100"],
        ["run", f"{run}.yaml", "name=child", f"init_from={run}"],
        ["resume", run, "steps=100", dataset],
        ["eval", run],
        ["compare", run],
        ["data", "record", run, runs / "new"],
    ]
    assert_refused(call, runs, file, commands)
    assert_listed_as_newer(answer, run.name)
    for checkpoint in ("best", "last"):
        with pytest.raises(rlplatform.InputError, match=f"format version {NEWER}"):
            rlplatform.load(run, checkpoint)


@pytest.mark.parametrize("pattern", ["run.json", "attempts/*.json", "checkpoints/*step20/*.json"])
def test_predict_refuses_a_newer_run(runs, call, pattern):
    file = make_newer(next((runs / "classifier").glob(pattern)))
    assert_refused(call, runs, file, [["predict", "classifier", runs / "recordings/camera"]])


def test_a_newer_sweep_is_refused_and_left_alone(runs, call, answer):
    file = make_newer(runs / "sweep/sweep.json")
    commands = [
        ["tune", "runs/sweep.yaml"],
        ["tune", "runs/sweep.yaml", "budget.trials=5"],
        ["compare", "runs/sweep"],
        ["resume", "runs/sweep"],
    ]
    assert_refused(call, runs, file, commands)
    assert_listed_as_newer(answer, "sweep")


def test_a_newer_recording_is_refused_and_left_alone(runs, call):
    states, camera = (runs / "recordings" / name for name in ("states", "camera"))
    make_newer(camera / "meta/rlplatform.json")
    commands = [
        ["data", "inspect", states],
        ["run", "runs/offline-tdmpc.yaml", "name=new"],
        ["resume", "offline-tdmpc", "steps=100", f"dataset.path={states}"],
        ["run", "runs/classifier.yaml", "name=new"],
        ["predict", "classifier", camera],
    ]
    assert_refused(call, runs, make_newer(states / "meta/rlplatform.json"), commands)
