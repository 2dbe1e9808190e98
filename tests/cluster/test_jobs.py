"""Jobs on a head with no CPUs and a worker node, which share only S3 and an MLflow server."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import rlplatform
from rlplatform.config.text import read_file
from rlplatform.core.seeding import derive_seed
from rlplatform.runs import attempts, checkpoint_manager
from rlplatform.runs.metrics import read_rows
from rlplatform.storage.store import Store
from tests import servers
from tests.algorithms.classifier import samples as classifier
from tests.cluster.nodes import RAY, cluster, end
from tests.forking import forked_python
from tests.helpers import (
    PATIENCE,
    ROOT,
    TINY,
    assert_same_run,
    has_checkpoint,
    record,
    snapshot,
    summary,
    wait_until,
)

pytestmark = pytest.mark.integration
ARM = """
import os, time
from examples.reach import Reach

class Arm(Reach):
    def reset(self, *, seed, options=None):
        self.episode, self.count = seed, 0
        return super().reset(seed=seed)

    def step(self, action):
        self.count += 1
        with open(os.environ["STEPS"], "a") as steps:
            print(self.episode, self.count, file=steps)
        time.sleep(0.02)
        return super().step(action)
"""
INTERVAL = 200


class Lab:
    def __init__(self, s3, tracker, nodes):
        self.s3, self.tracker, self.nodes = s3, tracker, nodes
        self.worker = nodes.add("first", CPU=3)
        self.project = nodes.private / "project"  # which no worker can see
        self.project.mkdir()
        (self.project / "my_arm.py").write_text(ARM)
        shutil.copy(TINY, self.project)

    def submit(self, *words):
        words += ("storage=s3://lab/runs", f"tracking.uri={self.tracker}", "runtime=ray")
        command = *forked_python(), RAY.with_name("rlplatform")
        return self.nodes.submit(*command, *words, "device=auto", cwd=self.project)

    def complete(self, verb, settings):
        (self.project / "job.yaml").write_text(json.dumps(settings))
        with self.submit(verb, "job.yaml") as job:
            said = job.communicate(timeout=PATIENCE)[0]
        assert job.returncode == 0, said
        return self.fetched(settings["name"], said)

    def fetched(self, name, said):
        """No credential is in what was stored, printed or tracked."""
        folder = self.s3.download(f"s3://lab/runs/{name}", f"fetched/{name}")
        tracked = self.tracked(name)
        assert tracked.info.status == "FINISHED"
        for text in (said.encode(), str(tracked).encode(), *snapshot(folder).values()):
            assert servers.SECRET.encode() not in text and servers.KEY.encode() not in text
        return folder

    def tracked(self, name):
        (run,) = MlflowClient(self.tracker).search_runs(["1"], f"attributes.run_name = '{name}'")
        return run


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    (steps := tmp_path_factory.mktemp("steps") / "steps.txt").touch()
    with (
        servers.seaweed(tmp_path_factory.mktemp("s3")) as s3,
        servers.mlflow_server(tmp_path_factory.mktemp("mlflow")) as tracker,
        cluster(
            "--num-cpus=0", variables=s3.environment | {"STEPS": str(steps)}, dashboard=True
        ) as nodes,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        yield Lab(s3, tracker, nodes)


def test_tdmpc_outlives_its_node_and_ends_as_if_nothing_had_happened(lab):
    demos = lab.s3.upload(record("demos"), "data/demos")
    settings = {"dataset.path": demos, "offline_steps": 10, "steps": 500, "workers": 2}
    settings |= {"checkpoint_every": INTERVAL, "eval_every": 2 * INTERVAL}
    words = [f"{key}={value}" for key, value in settings.items()]
    run, episodes = (
        Store.open("s3://lab/runs/tiny"),
        {derive_seed(0, "episode", n) for n in range(99)},
    )

    def collected():
        steps = Path(lab.nodes.environment["STEPS"]).read_text().splitlines()
        return [step for step in steps if int(step.split()[0]) in episodes]

    with lab.submit("run", "tiny.yaml", "env.id=my_arm:Arm", *words) as job:
        wait_until(lambda: has_checkpoint(run.root, INTERVAL) or job.poll() is not None)
        wait_until(lambda: len(collected()) > 1.5 * INTERVAL)
        end(lab.worker)
        wait_until(lambda: "Waiting for nodes with 3 × 1 CPU" in run.read("log.txt").decode())
        saved = checkpoint_manager.last(run).step
        lab.worker = lab.nodes.add("second", CPU=3)
        said = job.communicate(timeout=PATIENCE)[0]
    assert job.returncode == 0, said
    assert f"started again from step {saved}" in said
    assert len(collected()) - len(set(collected())) <= INTERVAL <= saved
    assert [each["status"] for each in attempts.records(run)] == ["failed", "finished"]

    twin = rlplatform.run(TINY, name="twin", **settings)
    assert_same_run(lab.fetched("tiny", said), twin)
    returns = MlflowClient(lab.tracker).get_metric_history(
        lab.tracked("tiny").info.run_id, "eval/return"
    )
    assert sorted((each.step, each.value) for each in returns) == [
        (row["step"], row["eval/return"]) for row in read_rows(run) if "eval/return" in row
    ]


def test_the_classifier_trains_on_two_ranks_from_data_in_the_working_directory(lab):
    classifier.dataset(lab.project / "set")
    settings = classifier.QUICK | {"preset": "classifier-cnn", "workers": 2}
    folder = lab.complete("run", settings)
    assert rlplatform.load("s3://lab/runs/judge").threshold == rlplatform.load(folder).threshold
    assert MlflowClient(lab.tracker).list_artifacts(lab.tracked("judge").info.run_id, "media")


def test_a_script_is_submitted_with_no_upload_and_its_run_outlives_the_job(lab):
    shutil.copytree(ROOT / "experiments", lab.nodes.folder / "experiments")
    script = ["python", "experiments/tdmpc.py", "name=job", "steps=0", "eval_episodes=1"]
    script += ["env.max_episode_steps=5", "eval_video=false", "tracking.uri=off"]
    with lab.nodes.submit(*script, cwd=".", upload=False) as job:
        said = job.communicate(timeout=PATIENCE)[0]
    assert (job.returncode, "Joining the Ray cluster" in said) == (0, True), said
    assert summary(lab.nodes.folder / "runs/job")["status"] == "finished"


def test_a_sweep_completes_and_can_be_compared_where_it_is(lab, call):
    base = read_file(Path(TINY)) | {"steps": 60, "env": {"id": "my_arm:Arm"}, "warmup_steps": 0}
    base["env"]["max_episode_steps"] = 20
    del base["name"]
    folder = lab.complete("tune", {"name": "rates", "base": base, "space": {"lr": [1e-3, 3e-3]}})
    trials = json.loads((folder / "sweep.json").read_text())["trials"]
    assert {trial["status"] for trial in trials} == {"finished"}
    status, answer, _ = call("compare", "s3://lab/runs/rates", "--json")
    assert (status, len(json.loads(answer)["methods"])) == (0, 2)
