"""A process that was presumed dead, and goes on writing after another has taken its run over."""

from contextlib import suppress
from pathlib import Path

import pytest

import rlplatform
from rlplatform.runs import attempts, checkpoint_manager, sweep
from rlplatform.runs.checkpoint import verify
from rlplatform.runs.metrics import read_rows
from rlplatform.storage.store import Store
from tests.helpers import TINY, assert_same_run, has_checkpoint, rows

SETTINGS = {"steps": 240, "keep_checkpoints": 2, "utd": 0.1, "replay.capacity": 32}
SETTINGS |= {"planner.enabled": False, "eval_every": 1000, "eval_episodes": 0}


@pytest.mark.integration
def test_a_process_paused_before_any_write_or_delete_damages_nothing(monkeypatch, copy_of_run):
    """During the pause another process takes over and finishes. Then the first one goes on."""
    monkeypatch.setattr(attempts, "is_live", lambda run, record: False)
    monkeypatch.setattr(attempts, "HEARTBEAT_SECONDS", 1e6)
    start = SETTINGS | {"steps": 80}  # Every run continues a copy of this one.
    copy_of_run(TINY, name="whole", **start)
    whole, pending, kinds = rlplatform.run(TINY, name="whole", **SETTINGS), {}, []

    def watched(method):
        def wrapper(store, name, *data):
            kind = method.__name__, name.split("/")[0], name.endswith("manifest.json")
            is_new = pending and kind not in kinds and name != "log.txt"
            if is_new and has_checkpoint(store.root, 110):
                kinds.append(kind)
                rlplatform.run(TINY, name=pending.pop("name"), **SETTINGS)
            method(store, name, *data)

        return wrapper

    for name in ("write", "append", "delete"):
        monkeypatch.setattr(Store, name, watched(getattr(Store, name)))
    while True:
        copy_of_run(TINY, name=(name := f"n{len(kinds)}"), **start)
        pending["name"] = name
        with suppress(attempts.Superseded):
            rlplatform.run(TINY, name=name, **SETTINGS)
        if pending:
            break
        run = Store.open(f"runs/{name}")
        verify(checkpoint_manager.last(run), shards=True)
        assert checkpoint_manager.best(run).step == checkpoint_manager.best(Store.open(whole)).step
        assert [row["step"] for row in read_rows(run)] == [row["step"] for row in rows(whole)]
        assert rlplatform.run(TINY, name=name, **SETTINGS).metrics == whole.metrics
        assert_same_run(run.root, whole)
    assert {("delete", "replay", False), ("write", "checkpoints", True)} < set(kinds)


def test_a_late_upload_of_the_metrics_hides_no_row():
    result = rlplatform.run(TINY, **SETTINGS)
    whole, view = read_rows(Store.open(result)), Path(result, "metrics.jsonl")
    view.write_text("".join(view.read_text().splitlines(keepends=True)[:2]))
    assert read_rows(Store.open(result)) == whole
    rlplatform.run(TINY, **SETTINGS)
    assert rows(result, timings=True) == whole


def test_a_late_upload_of_a_sweeps_record_undoes_no_decision():
    folder, record = Store.open("sweep"), dict.fromkeys(sweep._KEYS, "finished")
    owner = sweep.owner(folder)
    (first := attempts.Attempt(owner, [], {"config": {}})).end("stopped")
    sweep.write(folder, first.id, record | {"trials": "few"})
    late = folder.read(sweep.FILE)
    (second := attempts.Attempt(owner, [first.id], {"config": {}})).end("finished")
    sweep.write(folder, second.id, record | {"trials": "all"})
    folder.write(sweep.FILE, late)
    assert sweep.read(folder)["trials"] == "all"
    with pytest.raises(attempts.Superseded):
        sweep.write(folder, first.id, record)
