import json
import os

import pytest

from tests.export.samples import Files

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def export(call):
    def export(run, *flags):
        status, out, error = call("export", os.fspath(run), "--json", *flags)
        assert status == 0, error
        assert all(line.startswith("Making model.") for line in error.splitlines()), error
        return Files(json.loads(out)["out"])

    return export
