import shutil
from pathlib import Path

import pytest

import rlplatform
from tests.helpers import SINE


@pytest.fixture(scope="session")
def copy_of_run(tmp_path_factory):
    """Give a test its own copy of a run in `runs/`. Each distinct run is trained only once."""
    trained = {}

    def copy_of_run(config=SINE, name=None, **overrides):
        key = repr((config, overrides))
        if key not in trained:
            storage = tmp_path_factory.mktemp("runs")
            trained[key] = Path(rlplatform.run(config, storage=storage, **overrides))
        return shutil.copytree(trained[key], Path("runs", name or trained[key].name).absolute())

    return copy_of_run
