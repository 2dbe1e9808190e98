"""A backbone's normalisation, through the real client and a stand-in for the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rlplatform import InputError
from rlplatform.supervised.pretrained import fetch_backbone
from tests.algorithms.classifier.samples import backbone

pytestmark = pytest.mark.integration
PREPROCESSOR = "preprocessor_config.json"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `backbone`. Its server's `fault` applies to the preprocessor's file."""

    def do_GET(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        fault = self.server.fault if file.name == PREPROCESSOR else None
        status, body, headers = fault or 200, b"", {"X-Repo-Commit": "c0ffee" + "0" * 34}
        if fault == "silence":
            self.server.ended.wait()
            return
        if not fault and file.is_file():
            body = file.read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        elif not fault:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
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
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fault, server.ended = Path(backbone()), None, threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_a_hub_that_fails_is_not_taken_to_lack_the_preprocessor(hub, monkeypatch):
    (hub.folder / PREPROCESSOR).write_text(json.dumps(HALVES))
    for hub.fault in (429, 500, 503, 403):
        with pytest.raises(InputError, match=rf"{PREPROCESSOR}.*{hub.fault}.*Try again"):
            fetch_backbone("lab/net")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="timed out"):
        patch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
        patch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.1)
        hub.fault = "silence"
        fetch_backbone("lab/net")
    for hub.fault in (None, 429):  # Once it has been fetched, the Hub may fail.
        assert fetch_backbone("lab/net").mean == HALVES["image_mean"]


def test_a_model_that_is_known_to_lack_one_gets_imagenets_constants_offline_too(hub, monkeypatch):
    online = fetch_backbone("lab/net")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert online.mean == fetch_backbone("lab/net").mean == [0.485, 0.456, 0.406]


def test_a_damaged_preprocessor_is_refused():
    Path(folder := backbone(), PREPROCESSOR).write_text(json.dumps(HALVES)[:20])
    with pytest.raises(InputError, match=f"cannot read .*{PREPROCESSOR}"):
        fetch_backbone(folder)
