"""Storage that refuses or fails is never taken to be empty."""

import errno
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from pyarrow import fs

from rlplatform.storage.buckets import Unreachable
from rlplatform.storage.store import Store


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.integration
@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_that_fails_has_no_missing_files(scheme, status, monkeypatch):
    real, brief = fs.GcsFileSystem, {"retry_time_limit": timedelta(seconds=0.1)}
    monkeypatch.setattr(fs, "GcsFileSystem", lambda **options: real(**options | brief))
    with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        server.status = status
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&anonymous=true"
        run = Store.open(f"{scheme}://lab/run?{options}")
        for look in (run.exists, run.names, run.read_json):
            with pytest.raises(Unreachable):
                look("attempts")
        server.shutdown()


def test_nor_has_a_disk_that_fails(monkeypatch):
    assert not Store.open("runs").exists("x" * 300)
    disk = mock.Mock(**{"get_file_info.side_effect": OSError(errno.ESTALE, "Stale file handle")})
    monkeypatch.setattr("rlplatform.storage.store._DISK", disk)
    with pytest.raises(OSError, match="Stale"):
        Store.open("runs").exists("manifest.json")
