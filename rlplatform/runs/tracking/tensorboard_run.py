"""A run's copy for TensorBoard: its events, in the folder `tensorboard/` of the run."""

import io
import json
import textwrap
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import av
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from rlplatform.config.base import dotted
from rlplatform.config.text import dump
from rlplatform.runs.metrics import Row
from rlplatform.runs.tracking.interface import (
    Snapshot,
    TrackedRun,
    numbers,
    skipping_if_damaged,
    step_and_name,
)
from rlplatform.storage.store import Store

FOLDER = "tensorboard"
GIF_SIDE, GIF_FRAMES = 160, 100  # TensorBoard plays no video, so each becomes a GIF this small.


class TensorBoardRun(TrackedRun):
    """It starts a new file whenever the rows so far are no longer the start of the run's own."""

    def __init__(self, run: Store) -> None:
        self.id, self._file = FOLDER, ""
        self._rows: list[Row] = []
        self._media: set[str] = set()
        self._results: dict[str, Any] = {}

    def send(self, snapshot: Snapshot) -> None:
        run, events = snapshot.run, list[Event]()
        if afresh := not self._file or snapshot.rows[: len(self._rows)] != self._rows:
            self._file = _new_name()
            self._rows, self._media, self._results = [], set(), {}
            events += _opening(snapshot)
        for row in snapshot.rows[len(self._rows) :]:
            events.append(_scalars(row, snapshot.created + row["seconds"]))
        if snapshot.results != self._results:
            events.append(
                _scalars(snapshot.results | {"step": snapshot.summary["step"]}, time.time())
            )
        events += self._new_media(snapshot)

        writer = RecordWriter(data := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        if afresh:
            run.write(f"{FOLDER}/{self._file}", data.getvalue())
            for name in run.names(FOLDER):
                if name.endswith(".rlplatform") and name != self._file:
                    run.delete(f"{FOLDER}/{name}")
        elif events and run.remote:  # To append there would upload the whole file again.
            run.write(f"{FOLDER}/{_new_name()}", data.getvalue())
        elif events:
            run.append(f"{FOLDER}/{self._file}", data.getvalue())
        self._rows, self._results = snapshot.rows, snapshot.results

    def _new_media(self, snapshot: Snapshot) -> Iterator[Event]:
        for file in sorted(set(snapshot.media) - self._media):
            step, name = step_and_name(file)
            redrawn = step is None and snapshot.summary["status"] == "running"
            if name.endswith((".mp4", ".png")) and not redrawn:
                data = snapshot.run.read(f"media/{file}")
                step = snapshot.summary["step"] if step is None else step
                self._media.add(file)
                with skipping_if_damaged(file):
                    yield Event(wall_time=time.time(), step=step, summary=_image(name, data))


def _new_name() -> str:
    return f"events.out.tfevents.{time.time():.6f}.rlplatform"


def _image(name: str, data: bytes) -> Summary:
    data = _as_gif(data) if name.endswith(".mp4") else data
    width, height = Image.open(io.BytesIO(data)).size
    image = Summary.Image(height=height, width=width, encoded_image_string=data)
    return Summary(value=[Summary.Value(tag=f"media/{PurePath(name).stem}", image=image)])


def _opening(snapshot: Snapshot) -> list[Event]:
    """The settings, as text and for the table of the page HPARAMS."""
    about = {key: snapshot.summary[key] for key in ("id", "caveats")}
    text = textwrap.indent(dump({"rlplatform": about} | snapshot.config), "    ")  # It is code.
    settings = dotted(snapshot.config | {"rlplatform": about}).items()
    table = {key: x if isinstance(x, int | float | str) else json.dumps(x) for key, x in settings}
    summaries = text_pb("config", text), hparams_pb(table, start_time_secs=snapshot.created)
    first = Event(wall_time=snapshot.created, file_version="brain.Event:2")
    return [first, *(Event(wall_time=snapshot.created, summary=each) for each in summaries)]


def _scalars(row: Row, when: float) -> Event:
    values = [Summary.Value(tag=name, simple_value=x) for name, x in numbers(row).items()]
    return Event(wall_time=when, step=row["step"], summary=Summary(value=values))


def _as_gif(video: bytes) -> bytes:
    with av.open(io.BytesIO(video), "r") as container:
        stream, pictures = container.streams.video[0], []
        stride = max(1, -(-stream.frames // GIF_FRAMES))
        for number, frame in enumerate(container.decode(stream)):
            if number % stride == 0:
                pictures.append(frame.to_image())
                pictures[-1].thumbnail((GIF_SIDE, GIF_SIDE))
        pause = max(20, round(1000 * stride / (stream.average_rate or 30)))  # in milliseconds
    gif = io.BytesIO()
    pictures[0].save(gif, "GIF", save_all=True, append_images=pictures[1:], duration=pause, loop=0)
    return gif.getvalue()
