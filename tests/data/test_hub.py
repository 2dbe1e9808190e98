"""`hf://` through the real client, against a stand-in for the Hub on this machine."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.data import files
from tests.helpers import cli

pytestmark = pytest.mark.integration
COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, content = unquote(urlsplit(self.path).path), self.server.content
        headers, name = {}, path.partition(f"/resolve/{COMMIT}/")[2]
        if "/lab/arm" not in path:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif name:
            status, body = 200, content[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            if self.command == "GET":
                self.server.fetched.append(name)
        elif "/tree/" in path:
            entries = [
                {
                    "type": "file",
                    "path": key,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for key, data in content.items()
            ]
            status, body = 200, json.dumps(entries).encode()
        elif path.endswith(("/arm", "/main", "/v2", COMMIT)):
            siblings = [{"rfilename": key} for key in content]
            status, body = (
                200,
                json.dumps({"id": "lab/arm", "sha": COMMIT, "siblings": siblings}).encode(),
            )
        else:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    root = files.lerobot("set", "v2.1")
    files.d4rl(root / "extra.h5", timeouts=[4])
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        found = (path for path in root.rglob("*") if path.is_file())
        server.content = {str(path.relative_to(root)): path.read_bytes() for path in found}
        server.fetched = []
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def inspected(*arguments):
    done = cli("data", "inspect", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_only_what_is_needed_is_fetched_once_and_then_works_offline(hub):
    assert inspected("hf://lab/arm@v2", "dataset.episodes=2")["lengths"] == {"2": 6}
    assert {Path(name).stem for name in hub.fetched if "meta" not in name} == {"episode_000002"}
    assert inspected("hf://datasets/lab/arm/extra.h5")["format"] == "d4rl"
    whole = inspected("hf://lab/arm")
    assert (whole["frames"], whole["warnings"]) == (18, [])
    assert sorted(hub.fetched) == sorted(hub.content)
    hub.shutdown()
    hub.server_close()
    assert inspected("hf://lab/arm") == whole


@pytest.mark.parametrize(
    ("address", "message"), [("lab/leg", "hf auth login"), ("lab/arm@v9", "no such revision")]
)
def test_a_wrong_address_is_explained(hub, address, message):
    done = cli("data", "inspect", f"hf://{address}")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
