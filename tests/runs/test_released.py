"""Runs that earlier releases wrote. They have to open, whole, in every later one."""

import shutil
from pathlib import Path

import rlplatform
from tests.helpers import rows, summary

RELEASED = Path(__file__).with_name("released")


def test_an_online_run_of_format_1_loads_and_goes_on(call):
    run = shutil.copytree(RELEASED / "online-tdmpc", Path("runs/old").absolute())
    policy = rlplatform.load(run, "last")
    assert policy(*policy.example_inputs())[0].shape == (2, 2)
    assert call("resume", run, "steps=260")[0] == 0
    assert (summary(run)["status"], rows(run)[0]["step"]) == ("finished", 0)
    assert rows(run)[-1]["total/updates"] == int(0.3 * summary(run)["step"] + 1e-6)
