"""Reading the `meta/` folder of a LeRobot dataset."""

import glob
import math
import re
import string
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.core.errors import brief
from rlplatform.data.dataset import Problem, Unreadable
from rlplatform.data.formats.files import inside, read_json, read_json_lines, reading
from rlplatform.data.formats.tables import read_parquet

VERSIONS = ("v2.0", "v2.1", "v3.0")
RECORDING = "meta/rlplatform.json"  # beside LeRobot's files, in what `data record` writes
RECORDING_VERSION = 1
V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FIELDS = ("episode_index", "episode_chunk", "chunk_index", "file_index", "video_key")


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    codec: str | None
    depth: bool
    names: tuple[str, ...]  # of its values, or empty unless there is one for each


class Metadata:
    """Only `info.json` is needed. What is wrong with the other files goes into `problems`."""

    def __init__(self, root: Path) -> None:
        self.root, self.file = root, root / "meta/info.json"
        self.info = info = read_json(self.file)
        self.version = "v" + str(info.get("codebase_version")).lower().removeprefix("v")
        if self.version not in VERSIONS:
            raise Unreadable(
                self.file,
                f"has codebase_version {brief(info.get('codebase_version'))}. Convert it with "
                f"LeRobot to one of {', '.join(VERSIONS)}",
            )
        self.shared_files = self.version == "v3.0"
        self.fps = self._positive("fps", None)
        self.chunk_size = max(1, int(self._positive("chunks_size", 1000)))
        if not isinstance(info.get("features"), dict):
            raise Unreadable(self.file, "has no `features`, which name the columns and cameras")
        self.features = {name: self._feature(name, f) for name, f in info["features"].items()}
        data, video = (V3_DATA, V3_VIDEO) if self.shared_files else (V2_DATA, V2_VIDEO)
        self._data = self._template("data_path", data)
        self._video = self._template("video_path", video)
        self.problems: list[Problem] = []
        self.episodes = self._read_episodes()

    def data_file(self, episode: int) -> Path:
        return self._fill(self._data, episode, "data")

    def video_file(self, episode: int, camera: str) -> Path:
        return self._fill(self._video, episode, f"videos/{camera}", video_key=camera)

    def span(self, episode: int, camera: str) -> tuple[float, float]:
        """The seconds of its video that an episode claims, in v3.0."""
        start = self._number(episode, f"videos/{camera}/from_timestamp")
        return start, self._number(episode, f"videos/{camera}/to_timestamp")

    def data_files(self) -> Iterator[tuple[Path, int | None]]:
        """The files on disk that fit the template, with the episode that each is named after."""
        pattern = expression = ""
        for literal, name, _, _ in string.Formatter().parse(self._data):
            pattern += glob.escape(literal)
            expression += re.escape(literal)
            if name:
                first = name == "episode_index" and "(?P<episode>" not in expression
                pattern += "*"
                expression += r"(?P<episode>\d{1,18})" if first else r"\d+"
        for path in sorted(self.root.glob(re.sub(r"\*+", "*", pattern))):
            if match := re.fullmatch(expression, path.relative_to(self.root).as_posix()):
                yield path, int(match["episode"]) if match.groupdict() else None

    def files_of(self, episode: int) -> list[Path]:
        """The file of an episode's rows and then its videos, as far as the metadata names them."""
        files = []
        with suppress(Unreadable):
            files.append(self.data_file(episode))
        for name, feature in self.features.items():
            if files and feature.dtype == "video":
                with suppress(Unreadable):
                    files.append(self.video_file(episode, name))
        return files

    def tasks(self) -> dict[int, str]:
        """Each task's words, by its `task_index`."""
        file = self.root / "meta" / ("tasks.parquet" if self.shared_files else "tasks.jsonl")
        with self._optional("Training needs no tasks"):
            rows = read_parquet(file) if self.shared_files else read_json_lines(file)
            indices: list[Any] = [row.get("task_index") for row in rows]
            numbered = all(isinstance(index, int) for index in indices)
            words = [str(row.get("task", row.get("__index_level_0__"))) for row in rows]
            return dict(zip(indices, words, strict=True) if numbered else enumerate(words))
        return {}

    def listed_task(self, episode: int) -> str | None:
        """The first task that the list of episodes gives. Later ones may be annotations."""
        listed = self.episodes.get(episode, {}).get("tasks")
        first = listed[0] if isinstance(listed, list) and listed else listed
        return first if isinstance(first, str) else None

    def camera_deviations(self, cameras: Collection[str]) -> dict[str, float]:
        file, found = self.root / "meta/stats.json", {}
        with self._optional("Training computes its own"), reading(file, "statistics"):
            statistics = read_json(file) if file.exists() else {}
            for camera in cameras & statistics.keys():
                found[camera] = float(np.mean(statistics[camera].get("std", math.nan)))
        return found

    def recording(self) -> dict[str, Any]:
        file = self.root / RECORDING
        record = read_json(file) if file.exists() else {"format_version": RECORDING_VERSION}
        if record.get("format_version") != RECORDING_VERSION:
            version = brief(record.get("format_version"))
            raise Unreadable(file, f"has format version {version}. Upgrade rlplatform")
        return record

    def _read_episodes(self) -> dict[int, dict[str, Any]]:
        folder = self.root / "meta/episodes"
        episodes: dict[int, dict[str, Any]] = {}
        files = [folder.with_suffix(".jsonl")]
        if self.shared_files:
            files = sorted(folder.glob("[!.]*/[!.]*.parquet")) or [folder]
        for file in files:
            with self._optional("Episodes are found from the rows"), reading(file, "episodes"):
                rows = read_parquet(file, "stats/") if self.shared_files else read_json_lines(file)
                episodes |= {int(row["episode_index"]): row for row in rows}
        return episodes

    @contextmanager
    def _optional(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            self.problems.append(Problem(error.file, f"{error.cause}. {consequence}"))

    def _positive(self, key: str, default: float | None) -> float:
        value = self.info.get(key) or default
        with suppress(TypeError, ValueError, OverflowError):
            if 0 < float(value) < math.inf:  # type: ignore[arg-type]
                return float(value)  # type: ignore[arg-type]
        raise Unreadable(self.file, f"has the {key} {brief(self.info.get(key))}. Give a number")

    def _feature(self, name: str, feature: Any) -> Feature:
        try:
            video = feature.get("info") or feature.get("video_info") or {}
            shape = tuple(int(side or 0) for side in np.ravel(feature.get("shape") or ()))
            depth = bool(video.get("video.is_depth_map") or video.get("is_depth_map"))
            names = _names(feature.get("names"), shape)
            found = Feature(str(feature["dtype"]), shape, video.get("video.codec"), depth, names)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            cause = f"has the feature {brief(name)} as {brief(feature)}. Give its dtype and shape"
            raise Unreadable(self.file, cause) from None
        if found.dtype == "video":
            inside(self.root, name, self.file)
        return found

    def _template(self, key: str, default: str) -> str:
        """Return a path template, refusing fields such as `{a.b}` that would read attributes."""
        template = self.info.get(key) or default
        with suppress(TypeError, ValueError):
            fields = [
                part[1:] for part in string.Formatter().parse(template) if part[1] is not None
            ]
            if len(template) < 1000 and all(
                name in _FIELDS and re.fullmatch(r"(0\d{1,2})?d?", spec or "") and not conversion
                for name, spec, conversion in fields
            ):
                example: dict[str, Any] = dict.fromkeys(_FIELDS[:-1], 0) | {"video_key": "camera"}
                if inside(self.root, template.format(**example), self.file) != self.root:
                    return inside(Path(), template, self.file).as_posix()
        raise Unreadable(self.file, f"has the {key} {brief(template)}. It should be like {default}")

    def _fill(self, template: str, episode: int, prefix: str, video_key: str = "") -> Path:
        chunk, file = episode // self.chunk_size, episode
        if self.shared_files:
            chunk, file = (
                int(self._number(episode, f"{prefix}/{key}_index")) for key in ("chunk", "file")
            )
        values = dict(zip(_FIELDS, (episode, chunk, chunk, file, video_key), strict=True))
        return inside(self.root, template.format(**values), self.file)

    def _number(self, episode: int, key: str) -> float:
        value = self.episodes.get(episode, {}).get(key)
        if not isinstance(value, int | float) or not abs(value) < 1e12:
            raise Unreadable(self.root / "meta/episodes", f"does not give the episode's {key}")
        return value


def _names(names: Any, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Writers give a list, a list in a list, lists by group, or each name's position."""
    if isinstance(names, dict) and all(isinstance(each, int) for each in names.values()):
        names = sorted(names, key=names.__getitem__)
    groups = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(groups, list):
        return ()
    flat = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    if isinstance(names, dict) and len(set(map(str, flat))) < len(flat):  # as in left and right
        lists = {key: group for key, group in names.items() if isinstance(group, list)}
        flat = [f"{key}.{name}" for key, group in lists.items() for name in group]
    fits = len(shape) <= 1 and len(flat) == math.prod(shape)
    return tuple(flat) if fits and all(isinstance(name, str) for name in flat) else ()
