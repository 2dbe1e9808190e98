from pathlib import Path

import pytest

from rlplatform.core import machine


@pytest.mark.parametrize(
    ("listing", "root"), [("0::/job/step\n", "two"), ("4:cpu,memory:/job/step\n0::/\n", "one")]
)
def test_the_tightest_limit_on_the_processs_own_group_or_above_it_counts(
    monkeypatch, listing, root
):
    monkeypatch.setattr(machine, "_LIMIT_FILES", ("two/limit", "one/limit"))
    monkeypatch.setattr(machine, "_GROUPS_FILE", "groups")
    Path("groups").write_text(listing)
    for group, limit in {"job/step": "max", "job": "3000", "other": "1000"}.items():
        Path(root, group).mkdir(parents=True, exist_ok=True)
        Path(root, group, "limit").write_text(f"{limit}\n")
    assert machine.memory() == 3000
    Path(root, "job/step/limit").write_text("2000\n")
    assert machine.memory() == 2000
