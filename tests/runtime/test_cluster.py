"""Against a head that `ray start` started in a project's folder."""

import os
import shutil

import pytest

from tests.cluster.nodes import cluster
from tests.helpers import ROOT, TINY, cli, free_port, summary


@pytest.fixture(scope="module")
def head():
    with cluster("--num-cpus=2") as nodes:
        shutil.copytree(ROOT / "experiments", nodes.folder / "experiments")
        yield nodes


def test_a_submitted_job_finishes_and_its_run_outlives_it(head):
    script = ["python", "experiments/tdmpc.py", "name=job", "steps=200", "eval_episodes=1"]
    with head.submit(*script, cwd=".", upload=False) as job:
        said = job.communicate()[0]
    assert (job.returncode, "Joining the Ray cluster" in said) == (0, True), said
    assert summary(head.folder / "runs/job")["status"] == "finished"


def test_more_workers_than_the_cluster_has_are_refused_at_once(head):
    done = cli("run", TINY, "runtime=ray", "workers=3", env=head.joining)
    assert done.returncode == 2
    assert "need 3 CPUs, and the Ray cluster has 2" in done.stderr


def test_an_address_where_nothing_listens_is_refused():
    environment = os.environ | {"RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    done = cli("run", TINY, "runtime=ray", env=environment)
    assert (done.returncode, "No Ray cluster answers" in done.stderr) == (2, True)
