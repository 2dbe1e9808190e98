import tempfile

import pytest


@pytest.fixture(autouse=True)
def own_locks(tmp_path_factory, monkeypatch):
    """Tests that run at the same time use robots of the same name."""
    monkeypatch.setattr(tempfile, "tempdir", folder := str(tmp_path_factory.mktemp("t")))
    monkeypatch.setenv("TMPDIR", folder)
