"""Writing LeRobot v3.0. The folder is a dataset after each `save`, and not before the first."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, cast

import av
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlplatform.data.formats import lerobot_metadata as metadata
from rlplatform.data.formats.lerobot_appending import SavedEpisodes, file_of

Quality = Literal["exact", "lossy", "live"]  # of videos. `live` is lossy, and as fast as can be.
CHUNK_FILES = 1000
FILE_BYTES = 2**20  # A table is written again at each save, until it is this large.
# LeRobot reads the tasks with pandas, and takes their text from the index.
_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": a, "numpy_type": b, "metadata": None}
        for name, a, b in [("task", "unicode", "object"), ("task_index", "int64", "int64")]
    ],
}


class LeRobotWriter:
    def __init__(
        self,
        root: Path,
        fps: float,
        origin: Mapping[str, Any],
        joints: Mapping[str, list[str]] | None = None,
        robot_type: str | None = None,
        quality: Quality = "exact",
    ) -> None:
        """`origin` says how the episodes were made. Nothing is written before the first frame."""
        self._root, self._origin, self._quality = root, origin, quality
        self._joints, self._robot_type = joints or {}, robot_type
        self._tasks: dict[str, int] = {}  # each one's `task_index`
        self._fps = int(fps) if fps == int(fps) else fps
        self.episodes = self.frames = 0
        self._features: dict[str, dict[str, Any]] = {}
        self._totals: dict[str, _Moments] = defaultdict(_Moments)
        self._file = 0  # the number of the data file, and of the file that lists its episodes
        self._tables: list[pa.Table] = []
        self._listed: list[dict[str, Any]] = []
        self._begin()

    def resume(self) -> None:
        """Go on after the last episode that the folder holds whole, and drop part of any other."""
        saved, root = SavedEpisodes(self._root), self._root
        rows = saved.listing()
        self._put_origin()  # From now on, the folder is known as a recording.
        whole = {file_of(row, kind) for row in rows for kind in ("data", "meta/episodes")}
        for file in (*root.glob("data/*/*.parquet"), *root.glob("meta/episodes/*/*.parquet")):
            if file.relative_to(root).as_posix() not in whole:
                file.unlink()
        if not rows:
            return
        self.episodes, self.frames = len(rows), rows[-1]["dataset_to_index"]
        self._features = saved.info["features"]
        for row in rows:
            self._tasks.setdefault(row["tasks"][0], len(self._tasks))
            for name in self._features:
                self._totals[name].merge(_Moments.listed(row, f"stats/{name}/"))
        last = file_of(rows[-1], "data")
        self._file = rows[-1]["data/chunk_index"] * CHUNK_FILES + rows[-1]["data/file_index"]
        self._tables = [pq.read_table(root / last).filter(pc.field("index") < self.frames)]
        self._listed = [row for row in rows if file_of(row, "data") == last]
        self.save()
        self._file, self._tables, self._listed = self._file + 1, [], []

    def add(self, frame: Mapping[str, np.ndarray]) -> None:
        """An array of [h, w, 3] uint8 goes into a video, and any other into a column."""
        for name, value in frame.items():
            if value.dtype == np.uint8 and value.shape[2:] == (3,):
                if name not in self._videos:
                    file = metadata.V3_VIDEO.format(video_key=name, **_place(self.episodes))
                    self._videos[name] = _VideoFile(
                        self._root / file, self._fps, value.shape, self._quality
                    )
                    self._features[name] = self._videos[name].feature
                self._videos[name].add(value)
                every = max(4, max(value.shape) // 32)
                self._moments[name].add(value[::every, ::every].reshape(-1, 3, 1, 1) / 255, 1)
            else:
                self._rows[name].append(value)

    def end_episode(self, task: str, whole: Mapping[str, np.ndarray] | None = None) -> None:
        """`whole` has the columns that were not added frame by frame."""
        for video in self._videos.values():
            video.finish()
        columns = {name: np.stack(rows) for name, rows in self._rows.items()} | dict(whole or {})
        count = len(next(iter(columns.values())))
        columns |= {
            "timestamp": (np.arange(count) / self._fps).astype(np.float32),
            "frame_index": np.arange(count),
            "episode_index": np.full(count, self.episodes),
            "index": self.frames + np.arange(count),
            "task_index": np.full(count, self._tasks.setdefault(task, len(self._tasks))),
        }
        for name, values in columns.items():
            shape = list(values.shape[1:]) or [1]
            names = self._joints.get(name)
            self._features[name] = {"dtype": values.dtype.name, "shape": shape, "names": names}
            self._moments[name].add(values.reshape(count, *shape), frames=count)
        for name, moments in self._moments.items():
            self._totals[name].merge(moments)

        if sum(table.nbytes for table in self._tables) > FILE_BYTES or len(self._listed) >= 100:
            self._write_tables()
            self._file, self._tables, self._listed = self._file + 1, [], []
        self._tables.append(pa.table({name: _as_arrow(x) for name, x in columns.items()}))
        self._listed.append(self._listing(count, task))
        self.episodes, self.frames = self.episodes + 1, self.frames + count
        self._begin()

    def save(self) -> None:
        """Totals are written last, so that nothing names what is not there."""
        self._write_tables()
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        self._put(
            "meta/tasks.parquet", pa.table(tasks, metadata={"pandas": json.dumps(_TASK_INDEX)})
        )
        self._put_origin()
        self._put("meta/stats.json", {name: each.stats() for name, each in self._totals.items()})
        has_videos = any(each["dtype"] == "video" for each in self._features.values())
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": CHUNK_FILES,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": metadata.V3_DATA,
            "video_path": metadata.V3_VIDEO if has_videos else None,
            "features": self._features,
        }
        self._put("meta/info.json", info)

    def close(self) -> None:
        """Drop the episode in progress."""
        for video in self._videos.values():
            video.discard()
        self._begin()

    def _begin(self) -> None:
        self._videos: dict[str, _VideoFile] = {}
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)
        self._moments: dict[str, _Moments] = defaultdict(_Moments)

    def _listing(self, count: int, task: str) -> dict[str, Any]:
        row = {"episode_index": self.episodes, "tasks": [task], "length": count}
        row |= _place(self._file, "data/")
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + count}
        for camera in self._videos:
            row |= _place(self.episodes, f"videos/{camera}/")
            row[f"videos/{camera}/from_timestamp"] = 0.0
            row[f"videos/{camera}/to_timestamp"] = count / self._fps
        for name, moments in self._moments.items():
            row |= {f"stats/{name}/{key}": value for key, value in moments.stats().items()}
        return row | _place(self._file, "meta/episodes/")

    def _put_origin(self) -> None:
        version = {"format_version": metadata.RECORDING_VERSION}
        self._put(metadata.RECORDING, version | dict(self._origin))

    def _write_tables(self) -> None:
        data = metadata.V3_DATA.format(**_place(self._file))
        self._put(data, pa.concat_tables(self._tables))
        self._put(data.replace("data", "meta/episodes", 1), pa.Table.from_pylist(self._listed))

    def _put(self, name: str, content: pa.Table | Mapping[str, Any]) -> None:
        path = self._root / name
        draft = _draft_of(path)
        if isinstance(content, Mapping):
            draft.write_text(json.dumps(content, indent=2))
        else:
            pq.write_table(content, draft, write_page_checksum=True)
        _publish(draft, path)


class _VideoFile:
    """If it is `exact`, an agent sees in the dataset exactly the pictures that were added."""

    def __init__(self, path: Path, fps: float, shape: tuple[int, ...], kind: Quality) -> None:
        lossy = kind != "exact"
        self._path, self._draft = path, _draft_of(path)
        self._container = av.open(f"file:{self._draft}", "w", format="mp4")
        codec, quality, pixels = "libx264rgb", {"qp": "0"}, "rgb24"
        if lossy:  # Colour at half the resolution, which every player shows, needs even sides.
            odd = shape[0] % 2 or shape[1] % 2
            codec, quality, pixels = "libx264", {"crf": "18"}, "yuv444p" if odd else "yuv420p"
        options = quality | {"preset": "ultrafast" if kind == "live" else "veryfast", "g": "10"}
        rate = Fraction(fps).limit_denominator(1001)
        self._stream = cast(av.VideoStream, self._container.add_stream(codec, rate, options))
        self._stream.height, self._stream.width, _ = shape
        self._stream.pix_fmt, self._stream.thread_count = pixels, 1
        self.feature = _video_feature(shape, fps, pixels if lossy else "gbrp")

    def add(self, picture: np.ndarray) -> None:
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
        _publish(self._draft, self._path)

    def discard(self) -> None:
        self._container.close()
        self._draft.unlink(missing_ok=True)


class _Moments:
    """What LeRobot's statistics of one feature are computed from."""

    def __init__(self) -> None:
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.sums: Any = 0.0  # of 1, x and x², over the frames
        self.frames = 0

    @classmethod
    def listed(cls, row: Mapping[str, Any], prefix: str) -> "_Moments":
        """Those of one episode, from its statistics."""
        moments, (frames,) = cls(), row[f"{prefix}count"]
        low, high, mean, std = (np.array(row[prefix + x]) for x in ("min", "max", "mean", "std"))
        moments.low, moments.high, moments.frames = low, high, frames
        moments.sums = frames * np.stack([np.ones_like(mean), mean, std**2 + mean**2])
        return moments

    def add(self, rows: np.ndarray, frames: int) -> None:
        x, other = rows.astype(np.float64), _Moments()
        other.low, other.high, other.frames = x.min(0), x.max(0), frames
        other.sums = frames * np.stack([np.ones(x.shape[1:]), x.mean(0), (x * x).mean(0)])
        self.merge(other)

    def merge(self, other: "_Moments") -> None:
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.sums, self.frames = self.sums + other.sums, self.frames + other.frames

    def stats(self) -> dict[str, Any]:
        mean, square = self.sums[1:] / self.sums[0]
        std = np.sqrt(np.maximum(square - mean**2, 0))
        stats = {"min": self.low, "max": self.high, "mean": mean, "std": std}
        return {key: value.tolist() for key, value in stats.items()} | {"count": [self.frames]}


def _place(number: int, prefix: str = "") -> dict[str, int]:
    chunk, file = divmod(number, CHUNK_FILES)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


def _video_feature(shape: tuple[int, ...], fps: float, pixels: str) -> dict[str, Any]:
    video = {"height": shape[0], "width": shape[1], "channels": 3, "fps": fps}
    info: dict[str, Any] = video | {"codec": "h264", "pix_fmt": pixels, "is_depth_map": False}
    return {
        "dtype": "video",
        "shape": list(shape),
        "names": ["height", "width", "channels"],
        "info": {f"video.{key}": value for key, value in info.items()} | {"has_audio": False},
    }


def _as_arrow(values: np.ndarray) -> pa.Array:
    """LeRobot keeps a vector of one number as a scalar."""
    array = pa.array(values.ravel())
    if values.shape[1:] == (1,):
        return array
    for size in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.partial")


def _publish(draft: Path, path: Path) -> None:
    """The folder is synchronised too, so that a power cut cannot reorder two such changes."""
    _synchronise(draft)
    draft.replace(path)
    _synchronise(path.parent)


def _synchronise(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
