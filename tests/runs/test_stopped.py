"""Runs that a release stopped halfway. They have to end where that release ended without a stop.

On the processor that made them, they do so bit for bit. The tolerance is for other processors.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlplatform
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import rows
from tests.runs.test_released import assert_nearly

STOPPED, RELEASED = Path(__file__).with_name("stopped"), Path(__file__).with_name("released")
NAMES = sorted(path.stem for path in STOPPED.glob("*.safetensors"))


def test_they_were_stopped_with_updates_and_priorities_outstanding():
    learners = [
        checkpoint_manager.last(Store.open(STOPPED / name)).read("progress")["learner"]
        for name in NAMES
        if "-" in name
    ]
    assert len(learners) == 6 and all(each["unsent"] for each in learners)
    assert any(each["recent"] for each in learners) and any(each["owed"] > 1 for each in learners)


@pytest.mark.parametrize("name", NAMES)
def test_it_continues_to_the_weights_of_an_uninterrupted_run(call, name):
    run, settings = shutil.copytree(STOPPED / name, f"runs/{name}"), []
    if name.endswith("-dataset") or name == "classifier":
        recording = "camera" if name == "classifier" else "states"
        settings = [f"dataset.path={RELEASED}/recordings/{recording}"]
    status, _, error = call("resume", run, *settings)
    assert status == 0, error
    found = rlplatform.load(run, "last").state_dict()
    expected = load_file(STOPPED / f"{name}.safetensors")
    # Other instruction sets moved TD-MPC2's weights by up to 0.014, and the rest by under 0.001.
    torch.testing.assert_close(
        dict(found), expected, atol=0.05 if "tdmpc2" in name else 1e-3, rtol=0
    )
    last_row = json.loads((STOPPED / "last_rows.json").read_text())[name]
    assert_nearly(rows(run)[-1], last_row, name)
