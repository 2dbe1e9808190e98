import json
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from rlplatform.core import devices
from rlplatform.doctor import command, gpu, software
from rlplatform.doctor.storage import storage
from tests.helpers import PATIENCE, ROOT, wait_until


def checks(*names):
    return {name: (f"tests.doctor.checks:{name}", "Mend it.") for name in names}


@pytest.mark.integration
def test_this_machine_passes_every_check_and_nothing_is_left(call, monkeypatch):
    monkeypatch.setattr(command, "PATIENCE", PATIENCE)
    status, output, _ = call("doctor", "--json")
    answer = json.loads(output)
    assert (status, answer["ok"]) == (0, True), output
    assert {each["name"] for each in answer["checks"]} == set(command.CHECKS)
    assert not list(Path().iterdir())


@pytest.mark.integration
def test_a_check_that_raises_or_crashes_keeps_its_findings_and_spares_the_others():
    answer, text, status = command.doctor("here", checks("raises", "crashes", "notes"))
    assert [(each["status"], each["message"]) for each in answer["checks"]] == [
        ("ok", "It began."),
        ("problem", "KeyError: 'lost'"),
        ("ok", "It began."),
        ("problem", "The check crashed (Killed). Its last output was: The driver is angry."),
        ("note", "It was given here."),
    ]
    assert (status, text.count("Mend it."), "2 problem(s)" in text) == (1, 2, True)
    assert command.doctor("here", checks("notes"))[2] == 0


@pytest.mark.integration
def test_a_check_that_hangs_is_reported_and_ended():
    with ExitStack() as stack:
        check = command._Check(stack, *checks("hangs")["hangs"], "runs")
        wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())
        began, late = check.findings(deadline=time.monotonic())
    assert (began.status, late.status, "had not ended" in late.message) == ("ok", "problem", True)
    assert not psutil.pid_exists(int(Path("hanging").read_text()))


def test_a_wrong_version_is_a_problem_and_an_absent_extra_is_a_note():
    requirements = ["numpy>=1", "torch<1", "no-such-package", "absent; python_version < '3'"]
    requirements += ["numpy; extra == 'mujoco'", "absent; extra == 'pusht'"]
    requirements += ["absent; python_version < '3' and extra == 'dmcontrol'"]
    requirements += [f"numpy; extra == '{extra}'" for extra in ("envpool", "umi", "wandb")]
    requirements += ["einops>=99; extra == 'onnx'"]
    found = [(each.status, each.message) for each in software.compare(requirements)]
    assert found[:2] == [
        ("note", "The extra `dmcontrol` needs an older Python."),
        ("note", "The extra `pusht` is not installed."),
    ]
    needed = [(status, message.split()[2]) for status, message in found[2:]]
    assert needed == [("problem", x) for x in ("torch<1,", "no-such-package,", "einops>=99,")]


def test_it_looks_for_every_extra_that_can_share_an_environment():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {*software._EXTRAS, "metaworld", "dev"} == set(project["optional-dependencies"])


def test_an_extra_that_is_newer_than_the_installation_is_not_blamed_on_python():
    older = [f"numpy; extra == '{extra}'" for extra in software._EXTRAS if extra != "envpool"]
    (finding,) = software.compare(older)
    assert finding.message == "rlplatform was installed before it had the extra `envpool`."


@pytest.mark.parametrize(("name", "cause"), [("/no/g++", "no C++"), ("false", "does not work")])
def test_a_compiler_that_is_absent_or_broken_is_a_note(name, cause, monkeypatch):
    monkeypatch.setenv("CXX", name)
    (found,) = software.compiler("runs")
    assert found.status == "note" and cause in found.message and "apt install" in found.remedy


def test_storage_that_cannot_be_written_is_named():
    Path("file").touch()
    runs, cache = storage("file/runs")
    assert runs.status == "problem" and "file/runs" in runs.message
    assert cache.status != "problem"
    assert next(storage("s3:/bucket")).status == "problem"


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")
def test_a_driver_off_the_library_path_or_too_old_is_named(monkeypatch, tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int *version) { *version = 12040; return 0; }'
    build = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", "libdriver.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    monkeypatch.setattr(gpu, "LIBRARY", "libdriver.so.1")
    assert "Install NVIDIA's driver." in gpu.driver("13.0").remedy
    monkeypatch.setattr(gpu, "LIBRARY_FOLDERS", [str(tmp_path)])
    assert gpu.driver("13.0").remedy == f"Add {tmp_path} to LD_LIBRARY_PATH."

    monkeypatch.setattr(gpu, "LIBRARY", str(tmp_path / "libdriver.so.1"))
    status, message, remedy = gpu.driver("13.0")
    assert (status, "up to 12.4" in message, "driver 580" in remedy) == ("problem", True, True)
    assert gpu.driver("12.6").status == "ok"


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_card_that_torch_cannot_use_is_a_problem(monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: True)
    assert [each.status for each in gpu.gpu("runs")] == ["problem"]


def test_the_operations_for_a_gpu_are_right_on_the_cpu():
    assert gpu.operations(torch.device("cpu")).status == "ok"
