"""Joining a Ray that is already running. Clusters of several nodes are in tests/cluster."""

import pytest

from tests.helpers import TINY, cli, free_port


@pytest.mark.integration
def test_more_workers_than_the_cluster_has_are_refused_at_once(ray):
    cpus = int(ray.cluster_resources()["CPU"])
    done = cli("run", TINY, "runtime=ray", f"workers={cpus + 1}")
    assert (done.returncode, "Joining the Ray cluster" in done.stderr) == (2, True)
    assert f"need {cpus + 1} CPUs, and the Ray cluster has {cpus}" in done.stderr


@pytest.mark.parametrize(
    ("scheme", "message"), [("", "No Ray cluster answers"), ("ray://", "`ray job submit`")]
)
def test_an_address_that_cannot_be_joined_is_refused(scheme, message, call, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}127.0.0.1:{free_port()}")
    status, _, said = call("run", TINY, "runtime=ray")
    assert (status, message in said) == (2, True)
