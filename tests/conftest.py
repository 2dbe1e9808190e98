import gc
import logging
import os
import sys
from functools import partial

import pytest
import torch
from hypothesis import settings

from rlplatform.cli import main
from tests.helpers import ROOT

SLOW = ("tests/cluster", "tests/runtime", "tests/sweeps", "tests/export", "tests/algorithms")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(200_000)
# Pytest gives a handler to a logger that keeps to itself, and torch then prints every graph to it.
logging.getLogger("torch.__trace").propagate = True

# Tests reach only this machine, whatever the shell that started them is set up for.
for name in list(os.environ):
    if name.startswith(("RAY_ADDRESS", "RAY_AUTH", "MLFLOW_TRACKING", "AWS_")):
        del os.environ[name]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "*"}
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests/startup"]))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLPLATFORM_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def quick_tests_start_no_ray(request, monkeypatch):
    def refuse(*arguments):
        pytest.fail("This test needs Ray. Mark it with pytest.mark.integration.")

    if not any(map(request.node.get_closest_marker, ["integration", "learning"])):
        monkeypatch.setattr("rlplatform.runtime.session._start", refuse)
        monkeypatch.setattr("rlplatform.runtime.session._join", refuse)


@pytest.fixture
def call(capfd):
    """The command, in this process: its status, standard output and standard error."""

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, *capfd.readouterr()

    return call


def pytest_collection_modifyitems(items):
    """The slow files go first, so that no core is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))
    gc.collect()
    gc.freeze()  # Or each full collection walks through all of torch.


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="build every graph's kernels: slow")


@pytest.fixture
def graphs(request, monkeypatch, caplog):
    """The graphs that reach the compiler. Building kernels is left out, unless `--inductor`."""
    from torch._dynamo import lookup_backend

    inner = lookup_backend("inductor" if request.config.getoption("--inductor") else "eager")
    found = []

    def backend(graph, inputs):
        found.append(graph)
        return inner(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield found
    assert "torch.compile failed" not in "".join(r.getMessage() for r in caplog.get_records("call"))
