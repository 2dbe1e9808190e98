import gc
import logging
import os
import sys
from functools import partial

import pytest
import torch
from hypothesis import settings

from rlplatform.cli import main
from rlplatform.nn import onednn
from rlplatform.runs.curves import learning_curve
from tests.helpers import ROOT
from tests.shared_ray import SharedRay

SLOW = ("tests/cluster", "tests/runtime", "tests/sweeps", "tests/export", "tests/algorithms")
RAY_FILES = set()  # the test files that use Ray, which run before the others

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


SHARED_RAY = SharedRay()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLPLATFORM_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(sys, "path", list(sys.path))
    SHARED_RAY.use_cache(cache)


@pytest.fixture(autouse=True, scope="session")
def one_learning_curve():
    """Drawing one takes a tenth of a short run or more, so runs in this process share a picture.

    `runs/test_curves.py` tests the drawing, and a run in another process draws its own.
    """
    picture = learning_curve([], "eval/return", "shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlplatform.launch.driver.learning_curve", lambda *arguments: picture)
        yield


@pytest.fixture(scope="session")
def ray():
    """A real Ray with 8 CPUs, started once and shared. Fixtures of any scope can ask for it.

    During a test that asks for it, this process is connected, and commands that the test starts
    join it through RAY_ADDRESS. During any other test, there is no Ray to be seen.
    """
    import ray

    return ray


def pytest_runtest_setup(item):
    """Runs before the test's fixtures, whatever their scope."""
    if item.path not in RAY_FILES:
        SHARED_RAY.close()  # Its users have all been handed out, and an idle Ray costs CPU time.
    elif "ray" not in item.fixturenames:
        SHARED_RAY.disconnect()
    elif is_quick(item):
        refuse_ray()
    else:
        SHARED_RAY.connect()


def pytest_sessionfinish():
    SHARED_RAY.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Quick tests, and the fixtures that they set up, can neither start a Ray nor join one."""
    with pytest.MonkeyPatch.context() as patch:
        if is_quick(item):
            patch.setattr("rlplatform.runtime.session.EmbeddedRay", refuse_ray)
            patch.setattr("rlplatform.runtime.session._init", refuse_ray)
        return (yield)


def is_quick(item):
    return not any(map(item.get_closest_marker, ["integration", "learning"]))


def refuse_ray(*arguments):
    pytest.fail("This test needs Ray. Mark it with pytest.mark.integration.")


@pytest.fixture
def call(capfd):
    """The command, in this process: its status, standard output and standard error."""

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, *capfd.readouterr()

    return call


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The slowest folders go first, so that no core is left alone with one at the end."""
    RAY_FILES.update(item.path for item in items if "ray" in item.fixturenames)
    RAY_FILES.update(item.path for item in items if item.nodeid.startswith(SLOW[:2]))
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in SLOW])
    items.sort(key=lambda item: item.path not in RAY_FILES)
    gc.collect()
    gc.freeze()  # Or each full collection walks through all of torch.


@pytest.fixture
def onednn_products(monkeypatch):
    """The shapes that oneDNN multiplies, as it is made to on any processor and at any size."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("This build of torch has no oneDNN.")
    shapes, linear = [], onednn.linear
    monkeypatch.setattr(
        onednn, "linear", lambda x, *rest: shapes.append(x.shape) or linear(x, *rest)
    )
    monkeypatch.setattr(onednn, "_outruns_mkl", lambda: True)
    monkeypatch.setattr(onednn, "NARROWEST", 1)
    monkeypatch.setattr(onednn, "SMALLEST", 1)
    return shapes


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="build every graph's kernels: slow")


@pytest.fixture
def graphs(request, monkeypatch, caplog):
    """The graphs that reach the compiler. Building kernels is left out, unless `--inductor`."""
    from torch._dynamo import lookup_backend

    inner = lookup_backend("inductor" if request.config.getoption("--inductor") else "eager")
    found = []

    def backend(graph, inputs, options):
        found.append(graph)
        return inner(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield found
    assert "torch.compile failed" not in "".join(r.getMessage() for r in caplog.get_records("call"))
