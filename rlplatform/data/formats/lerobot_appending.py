"""Reading back what `LeRobotWriter` has saved, also while it goes on writing, or after a kill.

`meta/info.json` is written last, so an episode counts once that file counts it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlplatform.data.dataset import Columns
from rlplatform.data.formats import lerobot_metadata as metadata
from rlplatform.data.formats import tables


class SavedEpisodes:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._listed: list[dict[str, Any]] = []

    @property
    def info(self) -> dict[str, Any]:
        """It is empty until the first episode has been saved."""
        file = self._root / "meta/info.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    def __len__(self) -> int:
        return self.info.get("total_episodes", 0)

    def listing(self) -> list[dict[str, Any]]:
        """Each episode's row of `meta/episodes`."""
        if (count := len(self)) > len(self._listed):
            files = sorted(self._root.glob("meta/episodes/*/file-*.parquet"))
            known = {file_of(row, "meta/episodes") for row in self._listed}
            files = files[max(0, len(known) - 1) :]  # Only the newest file ever changes.
            rows = [row for file in files for row in _table(file).to_pylist()]
            self._listed += [x for x in rows if len(self._listed) <= x["episode_index"] < count]
        return self._listed

    def columns(self, episode: int) -> Columns:
        file = self._root / file_of(self.listing()[episode], "data")
        table = _table(file).filter(pc.field("episode_index") == episode)
        arrays = {name: tables.as_array(table[name]) for name in table.column_names}
        return cast(Columns, arrays)  # The writer stores only numbers, in one shape.

    def pictures(self, episode: int, camera: str) -> Iterator[np.ndarray]:
        file = self._root / file_of(self.listing()[episode], f"videos/{camera}")
        with av.open(f"file:{file}") as container:
            for frame in container.decode(video=0):
                yield frame.to_ndarray(format="rgb24")


def file_of(row: dict[str, Any], kind: str) -> str:
    """An episode's file in `data`, `meta/episodes` or `videos/CAMERA`."""
    place = {key: row[f"{kind}/{key}"] for key in ("chunk_index", "file_index")}
    if kind.startswith("videos/"):
        return metadata.V3_VIDEO.format(video_key=kind.removeprefix("videos/"), **place)
    return metadata.V3_DATA.format(**place).replace("data", kind, 1)


def _table(file: Path) -> pa.Table:
    """Given a path, PyArrow opens it more than once, and the writer may replace it in between."""
    return pq.ParquetFile(pa.BufferReader(file.read_bytes())).read(use_threads=False)
