"""Checkpoints that are damaged, half written or no longer needed."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.storage.store import Store
from tests.helpers import SINE, TINY, assert_same_run, checkpoints, rows, snapshot, summary

STATES = ("model", "optimizer")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink])
@pytest.mark.parametrize("file", ["manifest.json", "optimizer.safetensors"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, file, capsys, copy_of_run):
    whole = copy_of_run(name="whole")
    damage(checkpoints(copy_of_run(steps=30))[0] / file)
    result = rlplatform.run(SINE)
    assert result.resumed_from == 20
    assert "warning: Checkpoint" in capsys.readouterr().err
    assert_same_run(result, whole, STATES)


@pytest.mark.integration
def test_a_damaged_replay_shard_falls_back_and_a_finished_run_is_repaired(copy_of_run):
    whole, result = copy_of_run(TINY, name="whole"), copy_of_run(TINY)
    flip_a_bit(max(Path(result, "replay").iterdir()))
    assert rlplatform.run(TINY).resumed_from < summary(whole)["step"]
    assert_same_run(result, whole)


@pytest.mark.parametrize("remove", [False, True])
def test_a_run_with_no_good_checkpoint_is_refused_and_left_as_it_is(remove, copy_of_run):
    result = copy_of_run()
    for folder in checkpoints(result):
        shutil.rmtree(folder) if remove else truncate(folder / "model.safetensors")
    before = snapshot(result)
    with pytest.raises(InputError, match="Restore"):
        rlplatform.run(SINE, steps=50)
    assert snapshot(result) == before


def test_derived_files_are_rebuilt_and_a_lost_segment_loses_no_row(copy_of_run):
    whole, result = copy_of_run(name="whole"), copy_of_run(steps=20)
    min(Path(result, "metrics").iterdir()).unlink()
    rlplatform.run(SINE, steps=30)
    for view in ("metrics.jsonl", "run.json", "config.yaml"):
        Path(result, view).unlink()
    rlplatform.run(SINE)
    assert_same_run(result, whole, STATES)
    assert summary(result)["status"] == "finished"


def test_the_best_and_the_last_few_are_kept():
    result = rlplatform.run(SINE, steps=10, keep_checkpoints=2)
    rlplatform.run(SINE, steps=60, keep_checkpoints=2, lr=1000)  # It only gets worse from here.
    assert [path.name.split("step")[1] for path in checkpoints(result)] == ["60", "50", "10"]
    assert summary(result)["metrics"] == result.metrics
    best, last = rlplatform.load(result), rlplatform.load(result, checkpoint="last")
    assert best(torch.zeros(1, 1)).abs() < 2 < last(torch.zeros(1, 1)).abs()


def test_a_newer_format_is_refused(copy_of_run):
    result = copy_of_run()
    Path(result, "run.json").write_text(json.dumps(summary(result) | {"format_version": 2}))
    for action in (lambda: rlplatform.load(result), lambda: rlplatform.run(SINE)):
        with pytest.raises(InputError, match=r"version 2.*Upgrade"):
            action()


class Killed(BaseException):
    pass


@pytest.mark.integration
def test_dying_at_any_write_or_delete_loses_nothing(monkeypatch):
    """From the nth change to the folder on, nothing more reaches it, as after SIGKILL."""
    settings = SINE | {"steps": 30, "log_every": 10, "keep_checkpoints": 2}
    whole, allowed = rlplatform.run(settings, name="whole"), [0]

    def dying(method):
        def wrapper(*arguments):
            allowed[0] -= 1
            if allowed[0] < 0:
                raise Killed
            method(*arguments)

        return wrapper

    # The attempt's process is this one, which is still alive.
    monkeypatch.setattr("rlplatform.runs.attempts.refuse_if_live", lambda run, record: None)
    monkeypatch.setattr("rlplatform.runs.attempts.HEARTBEAT_SECONDS", 1e6)
    for count in range(1000):
        allowed[0] = count
        try:
            with monkeypatch.context() as patches:
                for name in ("write", "delete"):
                    patches.setattr(Store, name, dying(getattr(Store, name)))
                rlplatform.run(settings, name=f"n{count}")
            break
        except Killed:
            result = rlplatform.run(settings, name=f"n{count}")
        assert_same_run(result, whole, STATES)
        assert result.metrics == whole.metrics
    assert 30 < count < 999
    assert [row["step"] for row in rows(whole)] == [0, 10, 20, 30]
