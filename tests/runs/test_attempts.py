import json
import shutil
import threading
import time
from pathlib import Path

import pytest

import rlplatform
from examples.regression import Regression
from rlplatform import InputError
from rlplatform.runs import attempts
from rlplatform.storage.store import Store
from tests.helpers import SINE, checkpoints, snapshot


def leave_running(run, **process):
    (path,) = Path(run, "attempts").glob("*.json")
    record = json.loads(path.read_text())
    record["process"] |= process
    path.write_text(json.dumps(record | {"status": "running", "started": time.time()}))
    return path.with_suffix(".heartbeat")


def test_a_run_on_another_host_is_refused_while_its_heartbeat_goes_on(copy_of_run):
    heartbeat = leave_running(copy_of_run(), machine="other", host="gpu-box")
    beat = threading.Timer(0.5, lambda: heartbeat.write_text(json.dumps({"time": time.time()})))
    beat.start()
    with pytest.raises(InputError, match=r"being trained by process \d+ on gpu-box"):
        rlplatform.run(SINE, steps=50)
    beat.join()


def test_a_run_on_another_host_is_taken_over_when_its_heartbeat_is_old(monkeypatch, copy_of_run):
    monkeypatch.setattr(attempts, "STALE_SECONDS", 0.5)
    leave_running(copy_of_run(), machine="other")
    assert rlplatform.run(SINE, steps=50).resumed_from == 40


def test_a_process_that_reuses_the_pid_is_not_the_owner(copy_of_run):
    run = Store.open(copy_of_run())
    record = attempts.records(run)[-1] | {"status": "running"}
    assert attempts.is_live(run, record)
    assert not attempts.is_live(run, record | {"started": 1000.0})


def test_of_claims_made_together_one_wins(tmp_path):
    run, won, start = Store.open(tmp_path), [], threading.Barrier(6)

    def claim():
        start.wait()
        try:
            won.append(attempts.Attempt(run, [], {}))
        except attempts.Superseded:
            return

    threads = [threading.Thread(target=claim) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    owners = []
    for attempt in won:
        try:
            attempts.require_ownership(run, attempt.id)
            owners.append(attempt)
        except attempts.Superseded:
            pass
        attempt.end("stopped")
    assert len(owners) == 1


def test_a_superseded_attempt_stops_and_touches_only_its_own_record(monkeypatch):
    advance, seen = Regression.advance, {}

    def overtaken(self, target):
        if self.step == 12:
            Path("runs/sine/attempts/0002-abcdef.json").write_text("{}")
            seen.update(snapshot("runs/sine"))
        return advance(self, target)

    monkeypatch.setattr(Regression, "advance", overtaken)
    with pytest.raises(InputError, match="Another process has claimed"):
        rlplatform.run(SINE)
    changed = [path for path, data in snapshot("runs/sine").items() if seen.get(path) != data]
    assert [path.name[:4] for path in changed] == ["0001"]
    assert checkpoints("runs/sine")[0].name.endswith("step10")


def test_two_runs_copied_into_one_folder_are_refused_and_both_kept(call, copy_of_run):
    copy_of_run(), rlplatform.run(SINE, storage="laptop", seed=5)
    shutil.copytree("laptop", "runs", dirs_exist_ok=True)
    before = snapshot("runs")
    status, _, said = call("resume", "runs/sine", "steps=60")
    assert status == 2 and "holds two different runs" in said
    assert snapshot("runs") == before
    assert "is a run. Give the folder" in call("ls", "laptop/sine")[2]
