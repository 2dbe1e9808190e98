"""`hf://` through the real client, against a stand-in for the Hub on this machine."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.data import files, layouts
from tests.helpers import TINY, cli

pytestmark = pytest.mark.integration
FIRST, SECOND = "c0ffee" + "0" * 34, "decade" + "1" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path, headers = self.server, urlsplit(self.path).path, {}
        asked = re.search(r"/lab/arm(?:/(revision|tree|resolve)/([^/]+)/?(.*))?$", path)
        action, revision, name = (unquote(x or "") for x in asked.groups()) if asked else [""] * 3
        commit = server.refs.get(revision or "main", revision)
        content = server.commits.get(commit, {})
        if server.failure:
            status, body = server.failure, b"{}"
        elif not asked:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif not content:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        elif action == "resolve":
            status, body = 200, content[name]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            if self.command == "GET":
                server.fetched.append(name)
        elif action == "tree":
            entries = [
                {"type": "file", "path": key, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for key, x in content.items()
            ]
            status, body = 200, json.dumps(entries).encode()
        else:
            about = {"id": "lab/arm", "sha": commit}
            about["siblings"] = [{"rfilename": key} for key in content]
            status, body = 200, json.dumps(about).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def content_of(root):
    found = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in found}


@pytest.fixture
def hub(monkeypatch):
    """The first commit has 18 frames, and the second 8."""
    first, second = files.lerobot("set", "v2.1"), files.lerobot("new", "v2.1", None, [4, 4])
    files.d4rl(first / "extra.h5", timeouts=[4])
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {FIRST: content_of(first), SECOND: content_of(second)}
        server.refs, server.fetched, server.failure = {"main": FIRST, "v2": FIRST}, [], None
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
    assert inspected("hf://lab/arm", "dataset.exclude=0")["warnings"] == []
    assert not [name for name in hub.fetched if "episode_000000" in name]
    assert inspected("hf://datasets/lab/arm/extra.h5")["format"] == "d4rl"
    whole = inspected("hf://lab/arm")
    assert (whole["frames"], whole["warnings"]) == (18, [])
    assert sorted(hub.fetched) == sorted(hub.commits[FIRST])
    hub.shutdown()
    hub.server_close()
    assert inspected("hf://lab/arm") == whole


def test_a_zarr_folder_and_a_maniskill_file_come_with_all_that_describes_them(hub):
    layouts.maniskill("more/demos.h5"), layouts.buffer("more/set.zarr")
    hub.commits[FIRST] = content_of(Path("more"))
    assert inspected("hf://lab/arm/demos.h5")["tasks"] == ["PickCube-v1"]
    assert sorted(hub.fetched) == ["demos.h5", "demos.json"]
    found = inspected("hf://lab/arm/set.zarr")
    assert (found["frames"], found["cameras"], found["warnings"]) == (18, ["img"], [])


@pytest.mark.parametrize(
    ("address", "message"), [("lab/leg", "hf auth login"), ("lab/arm@v9", "no such revision")]
)
def test_a_wrong_address_is_explained(hub, address, message):
    done = cli("data", "inspect", f"hf://{address}")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_revision_may_have_slashes(hub):
    hub.refs = {"main": SECOND}
    hub.refs |= dict.fromkeys(["refs/pr/3", "refs/convert/parquet", "ann/new"], FIRST)
    for rest, frames in {
        "refs/pr/3": 18,
        "refs/convert/parquet/extra.h5": 10,
        "ann/new/extra.h5": 10,
        "ann%2Fnew": 18,
    }.items():
        assert inspected(f"hf://lab/arm@{rest}", "--quick")["frames"] == frames, rest


def test_the_newest_version_tag_is_read_and_a_run_keeps_its_commit(hub):
    hub.refs = {"main": FIRST, "v2.0": FIRST, "v2.1": SECOND}
    command = ["run", TINY, "env.id=null", "dataset.path=hf://lab/arm", "steps=0"]
    assert "8 transitions in 2 episodes" in cli(*command, "offline_steps=1").stderr
    hub.refs["v3.0"] = FIRST
    assert inspected("hf://lab/arm")["frames"] == 18
    done = cli(*command, "offline_steps=2")
    assert (done.returncode, f"at commit {SECOND[:12]}" in done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("status", "message"), [(429, "answered 429"), (503, "answered 503"), (401, "hf auth login")]
)
def test_a_failure_of_the_hub_is_not_taken_for_an_absence(hub, status, message):
    hub.refs = {"main": SECOND, "v2.1": FIRST}
    inspected("hf://lab/arm", "dataset.episodes=2")
    hub.failure = status
    done = cli("data", "inspect", "hf://lab/arm", "dataset.episodes=2")
    assert (done.returncode, "The copy from before is used" in done.stderr) == (0, True)
    done = cli("data", "inspect", "hf://lab/arm")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_each_entry_of_a_list_fetches_its_own_episodes_and_keeps_its_commit(hub):
    hub.refs = {"main": FIRST, "v2": SECOND}
    listed = "dataset.path=[hf://lab/arm@v2: 2, {path: hf://lab/arm, episodes: 2}]"
    command = ["run", TINY, "env.id=null", listed, "dataset.observations.top=null", "steps=0"]
    done = cli(*command, "offline_steps=1")
    assert "14 transitions in 3 episodes" in done.stderr
    assert not [name for name in hub.fetched if name.endswith("episode_000000.mp4")]
    hub.refs = {"main": SECOND, "v2": FIRST}
    done = cli(*command, "offline_steps=2")
    assert done.returncode == 0, done.stderr
