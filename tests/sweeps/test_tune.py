"""What only a real Tune shows: where trials are placed, and what happens when a process dies."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import rlplatform
from rlplatform.runs import attempts, checkpoint_manager
from rlplatform.runtime import session
from rlplatform.storage.store import Store
from tests.forking import forked_workers
from tests.helpers import TINY, assert_identical, assert_same_run, rows, summary, wait_until
from tests.sweeps import pbt
from tests.sweeps.plain_loop import without_tune
from tests.sweeps.samples import BASE, advanced, ends, hill

pytestmark = pytest.mark.integration


@contextmanager
def holding_trials_until(function):
    """Trials wait in their next step until `function`, which runs in a thread, has returned."""

    def call_and_release():
        try:
            function()
        finally:
            Path("hold").unlink()

    Path("hold").touch()
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call_and_release)
        yield
        calling.result()


def pid_of(run):
    return attempts.records(Store.open(run))[-1]["process"]["pid"]


def test_two_trials_share_a_gpu_and_later_ones_reuse_their_processes(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 4, "GPU": 1}))
    for name, value in forked_workers().items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    sweep = hill(space={"x": [0.0, 0.3], "fault": ["", "raise"]}, budget={"gpus": 0.5})
    with (
        session.connected(rlplatform.Resources(), 1, "cpu"),
        holding_trials_until(lambda: wait_until(lambda: len(advanced()) == 2)),
    ):
        result = rlplatform.tune(sweep)
    lines = [line.split() for line in Path("advanced.txt").read_text().splitlines()]
    assert {gpu for *_, gpu in lines} == {"0"}
    assert len({name for name, *_ in lines[:2]}) == 2  # They ran side by side.
    assert [trial["error"] for trial in result.trials] == [None, "ZeroDivisionError: halfway"] * 2
    assert len({pid_of(trial["run"]) for trial in result.trials}) < 4


def test_trials_with_collector_actors_continue_from_what_pbt_copied(ray):
    recipient, donor = pbt.run_until_the_copy()
    shutil.copytree(donor["run"], "runs/copy")
    trials = {trial["name"]: trial for trial in rlplatform.tune(pbt.SWEEP, runtime="ray").trials}
    assert {trial["status"] for trial in trials.values()} == {"finished"}

    # The recipient ends as the donor would have, had it gone on with the recipient's parameters.
    copy = rlplatform.run(TINY, name="copy", **recipient["params"])
    ours, theirs = (checkpoint_manager.last(Store.open(run)) for run in (recipient["run"], copy))
    assert ours.step == theirs.step == trials[recipient["name"]]["step"]
    for name in ("policy", "agent"):
        assert_identical(ours.read(name), theirs.read(name))

    assert_same_run(donor["run"], rlplatform.run(TINY, **donor["params"]))
    last = [row["eval/return"] for row in rows(donor["run"]) if "eval/return" in row][1:][-3:]
    assert trials[donor["name"]]["score"] == pytest.approx(sum(last) / len(last))


def test_a_ddp_trial_gives_its_resources_up_when_it_is_killed_and_when_asha_stops_it(ray):
    """The two ranks take every CPU, so a segment can start only once the one before has let go."""

    def kill_the_second_trial():
        wait_until(lambda: ("c001-seed0", "0") in advanced())
        os.kill(pid_of("runs/hill/c001-seed0"), signal.SIGKILL)

    base = BASE | {"experiment": "tests.sweeps.samples:DistributedHill", "runtime": "ray"}
    sweep = hill(base=base, space={"x": [0.3, 1.0]}, scheduler="asha", asha={"grace": 4})
    with without_tune():  # The first trial only sets the score to beat, so it needs no ranks.
        rlplatform.tune(sweep, **{"budget.trials": 1})
    earlier = ray.util.placement_group_table()
    with holding_trials_until(kill_the_second_trial):
        result = rlplatform.tune(sweep, workers=2, threads=int(ray.cluster_resources()["CPU"] / 2))
    assert ends(result) == [("finished", 9), ("stopped", 4)]
    assert "lost a process" in Path("runs/hill/log.txt").read_text()
    assert summary(result.trials[1]["run"])["workers"] == 2
    groups = ray.util.placement_group_table()
    assert {groups[key]["state"] for key in groups.keys() - earlier.keys()} == {"REMOVED"}
