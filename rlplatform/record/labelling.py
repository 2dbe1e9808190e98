"""`rlplatform data label`: a page on which to mark each episode's first successful frame."""

import io
import json
import re
import secrets
import shutil
import sys
import threading
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlplatform.core.errors import InputError
from rlplatform.core.stopping import Stop
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import Unreadable
from rlplatform.data.first_successes import Firsts, as_csv, read_first_successes
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.frames import CameraFrames
from rlplatform.data.stats import DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.storage import cache

LONGEST_SIDE = 640  # pixels of a picture on the page
MOST_BYTES = 1000  # in a request that saves a label
_POLICY = "default-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


class Labels:
    """The file is read again before each change, so that an edit by hand is not lost."""

    def __init__(self, path: Path, lengths: dict[int, int]) -> None:
        self.path, self._lengths, self._changing = path, lengths, threading.Lock()
        if not path.parent.is_dir():
            raise InputError(f"--out: there is no folder {path.parent}. Make it, or use another.")
        self.read()

    def read(self) -> Firsts:
        if not (self.path.exists() and self.path.stat().st_size):
            return {}
        return read_first_successes(self.path, self._lengths, "--out")

    def change(self, episode: int, label: int | str) -> Firsts:
        """`label` is a frame, `never`, or `none` to take the episode's label away."""
        with self._changing:
            firsts = self.read()
            if self.path.exists() and self.path.read_bytes() != as_csv(firsts).encode():
                self._keep_a_copy()  # It may have notes, which would not be written again.
            firsts[episode] = label if isinstance(label, int) else None
            if label == "none":
                del firsts[episode]
            (draft := self.path.with_name(f".{self.path.name}.partial")).write_text(as_csv(firsts))
            draft.replace(self.path)
        return firsts

    def _keep_a_copy(self) -> None:
        copies = (self.path.with_suffix(f".before-{number}.csv") for number in range(1, 10**6))
        shutil.copyfile(self.path, next(copy for copy in copies if not copy.exists()))


class Pictures:
    """An episode is decoded when it is first shown, and the last few are kept as JPEG."""

    def __init__(self, stats: DatasetStats) -> None:
        self.cameras = list(stats.cameras)
        if not self.cameras:
            stats.refuse_faults(stats.dataset.cameras)
            raise InputError(f"{stats.dataset.root} has no camera, so there is nothing to look at.")
        self._images = [
            CameraFrames(stats, x, cache.file_digest).as_input(None) for x in self.cameras
        ]
        self._episodes = {episode.index: episode for episode in stats.episodes}
        self._decoding = threading.Lock()
        self._of_clip = lru_cache(3 * len(self.cameras))(self._decode)

    def jpeg(self, episode: int, camera: int, frame: int) -> bytes:
        with self._decoding:
            return self._of_clip(episode, camera)[frame]

    def _decode(self, episode: int, camera: int) -> list[bytes]:
        image, encoded = self._images[camera], []
        for picture in self._episodes[episode].clip(self.cameras[camera]).decode():
            x = prepare_image(as_tensor(picture)[None], image, image.picture_shape[1:])[0].numpy()
            shown = Image.fromarray(np.moveaxis(x[-3:], 0, 2) if len(x) % 3 == 0 else x[0])
            shown.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            shown.save(file := io.BytesIO(), "JPEG", quality=90)
            encoded.append(file.getvalue())
        return encoded


class Handler(BaseHTTPRequestHandler):
    """Every address starts with a secret, so no other site or user can read or change anything."""

    def __init__(
        self, secret: str, about: dict[str, Any], labels: Labels, pictures: Pictures, *request: Any
    ) -> None:
        self._secret, self._about, self._labels, self._pictures = secret, about, labels, pictures
        super().__init__(*request)

    def do_GET(self) -> None:
        self._answer(self._get)

    def do_POST(self) -> None:
        self._answer(self._post)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged, since they hold the secret."""

    def _get(self, name: str) -> tuple[bytes, str]:
        if not name:
            return resources.files(__package__).joinpath("labelling.html").read_bytes(), "text/html"
        if name == "dataset":
            return _as_json(self._about | {"labels": self._labels.read()})
        if place := re.fullmatch(r"frames/(\d{1,18})/(\d{1,3})/(\d{1,9})", name):
            return self._pictures.jpeg(*map(int, place.groups())), "image/jpeg"
        raise KeyError(name)

    def _post(self, name: str) -> tuple[bytes, str]:
        size = int(self.headers.get("Content-Length", 0))
        if name != "label" or not 0 < size <= MOST_BYTES:
            raise KeyError(name)
        asked = json.loads(self.rfile.read(size))
        episode, label = asked["episode"], asked["label"]
        frames = range(dict(self._about["episodes"])[episode])
        if type(episode) is not int or not (
            label in frames if type(label) is int else label in ("never", "none")
        ):
            raise ValueError("That is neither a frame of the episode, nor `never` or `none`.")
        return _as_json(self._labels.change(episode, label))

    def _answer(self, find: Any) -> None:
        secret, _, name = self.path.removeprefix("/").partition("/")
        status, kind = HTTPStatus.OK, "text/plain"
        try:
            if not secrets.compare_digest(secret.encode(), self._secret.encode()):
                raise KeyError(secret)
            body, kind = find(name)
        except LookupError:
            status, body = HTTPStatus.NOT_FOUND, b"Open the address that the command printed."
        except (ValueError, TypeError, OSError, Unreadable) as error:
            status, body = HTTPStatus.BAD_REQUEST, str(error).encode(errors="replace")
        with suppress(ConnectionError):  # A browser gives up on a frame that it has passed.
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "max-age=600" if kind == "image/jpeg" else "no-store")
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)


def serve(config: SourceConfig, out: Path | None, port: int) -> dict[str, Any]:
    """Serve the page until Ctrl-C. Each label is saved as it is made."""
    with open_dataset(config) as dataset:
        stats = DatasetStats(dataset, config)
        pictures, path = Pictures(stats), (out or _usual_file(config)).absolute()
        labels = Labels(path, {episode.index: episode.frames for episode in dataset.episodes})
        episodes = [(episode.index, episode.frames) for episode in stats.episodes]
        about: dict[str, Any] = {
            "name": dataset.root.name,
            "file": str(path),
            "fps": dataset.fps or 10,
        }
        about |= {"cameras": pictures.cameras, "episodes": episodes}
        handler = partial(Handler, secret := secrets.token_urlsafe(16), about, labels, pictures)
        try:
            server = ThreadingHTTPServer(("127.0.0.1", port), handler)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on port {port} ({error}). Use another --port."
            ) from None
        with server, suppress(KeyboardInterrupt), Stop(at_once=True).listening():
            address = f"http://127.0.0.1:{server.server_port}/{secret}/"
            print(f"Open {address} in a browser, and press Ctrl-C when done.", file=sys.stderr)
            server.serve_forever()
    labelled = labels.read().keys() & dict(episodes).keys()
    return {"labels": str(path), "episodes": len(episodes), "labelled": len(labelled)}


def _usual_file(config: SourceConfig) -> Path:
    if (given := Path(str(config.path))).is_dir():
        return given / "labels.csv"
    return Path(f"{given.stem}-labels.csv")


def _as_json(value: Any) -> tuple[bytes, str]:
    return json.dumps(value).encode(), "application/json"
