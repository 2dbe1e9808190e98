import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rlplatform
from tests.helpers import ROOT


@pytest.mark.integration
def test_the_wheel_has_everything_that_a_run_needs(tmp_path):
    shutil.copytree(ROOT / "rlplatform", "source/rlplatform")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source"]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("installed")

    program = (
        "import rlplatform; print(rlplatform.__file__);"
        "rlplatform.run('tdmpc-pendulum', runtime='local', steps=0, name='a', eval_episodes=1,"
        "eval_video=False, tracking={'uri': 'off'})"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    where = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert where.startswith(str(tmp_path / "installed"))
    assert Path("runs/a/run.json").exists()


def test_the_public_names_are_the_documented_ones():
    page = (ROOT / "docs/reference/python.md").read_text()
    for name in rlplatform.__all__:
        assert getattr(rlplatform, name).__name__ == name
        assert f"`{name}" in page or f"rlplatform.{name}" in page
