"""`rlplatform data convert`: datasets of any format, written as one LeRobot dataset."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from rlplatform import __version__
from rlplatform.core.console import progress_bar
from rlplatform.core.devices import torch_threads
from rlplatform.core.errors import Failure, InputError, first_line
from rlplatform.data.config import DatasetConfig, SourceConfig
from rlplatform.data.dataset import Dataset, RecordedEpisode, Unreadable
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.formats.files import read_json
from rlplatform.data.formats.joined import join
from rlplatform.data.formats.lerobot_writer import LeRobotWriter, Quality
from rlplatform.data.kinds import read_as
from rlplatform.data.lerobot_names import with_lerobot_names
from rlplatform.data.stats import DatasetStats, named

log = logging.getLogger(__name__)
ASSUMED_FPS = 30
FPS_LIMITS = 0.01, 10_000


def convert(
    config: DatasetConfig, out: Path, task: str | None = None, lossy: bool = False
) -> dict[str, Any]:
    """Write a new dataset. `out` appears only once it is complete.

    Args:
        config: The sources. Its `observations` may only leave columns and cameras out.
        task: What the episodes show that do not say. The default is the name of `out`.
        lossy: Whether videos may differ slightly from the pictures, to be far smaller.
    """
    _refuse_bad_request(config, out := out.resolve())
    with torch_threads(1), ExitStack() as stack:  # One picture is too little work to share.
        sources, dataset = _open(config, stack)
        stats = DatasetStats(dataset, config)
        columns, cameras = _choose(stats, config)
        fps = _rate(config, dataset)
        draft = stack.enter_context(_appearing_whole(out))
        origin = _origin(sources, dataset, rate_known=bool(config.fps or dataset.fps))
        quality: Quality = "lossy" if lossy else "exact"
        writer = LeRobotWriter(draft, fps, origin, dataset.joints, _robot_type(sources), quality)
        with closing(writer):
            for episode in progress_bar(stats.episodes, "Converting", "episode"):
                _write(writer, stats, episode, columns, cameras, episode.task or task or out.name)
            writer.save()
    return {
        "dataset": str(out),
        "episodes": writer.episodes,
        "frames": writer.frames,
        "fps": fps,
        "columns": columns,
        "cameras": cameras,
    }


def _refuse_bad_request(config: DatasetConfig, out: Path) -> None:
    if any(config.observations.values()):
        raise InputError("Here, dataset.observations can only leave things out, as in NAME=null.")
    if isinstance(config.path, list) and any(each.weight != 1 for each in config.path):
        raise InputError("A dataset cannot hold weights. Leave them out, or train on the list.")
    try:
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} exists, and nothing is overwritten. End the command with a new folder."
            )
    except OSError as error:
        raise InputError(f"Cannot look into {out}: {error.strerror}. Use another.") from None
    if out.is_mount() or out == Path.cwd():
        raise InputError(f"{out} cannot be replaced by the dataset. Give a new folder inside it.")


def _open(config: DatasetConfig, stack: ExitStack) -> tuple[list[Dataset], Dataset]:
    """The sources as they are, and as one dataset. They are compared under their new names."""
    sources = []

    def renamed(own: SourceConfig) -> Dataset:
        sources.append(dataset := stack.enter_context(open_dataset(own)))
        read_as(dataset, DatasetConfig(), None)
        return with_lerobot_names(DatasetStats(dataset, own))

    if isinstance(config.path, list):
        return sources, join([(each, renamed(each.alone(config))) for each in config.path], config)
    return sources, renamed(config)


def _choose(stats: DatasetStats, config: DatasetConfig) -> tuple[list[str], list[str]]:
    """The columns and the cameras to write. A fault in an observation or an action is refused."""
    names = [*stats.columns, *stats.dataset.cameras]
    left_out = {named(word, names, "dataset.observations") for word in config.observations}
    cameras = [name for name in stats.dataset.cameras if name not in left_out]
    for camera in cameras:
        for _ in stats.clips(camera):  # This finds most faults before anything is written.
            pass
    needed = [name for name in names if name.startswith(("observation", "action"))]
    stats.refuse_faults({*needed, *cameras} - left_out)
    stats.warn(set(names) - left_out)
    faulty = {each.column for each in stats.problems if each.blocking} - left_out
    if lost := [name for name in stats.columns if name in faulty]:
        log.warning(f"Left out, as not every episode has good values: {', '.join(lost)}.")
    if not (columns := [name for name in stats.columns if name not in faulty | left_out]):
        raise InputError(f"{stats.dataset.root} has no column to write. It needs an action.")
    return columns, cameras


def _rate(config: DatasetConfig, dataset: Dataset) -> float:
    if not (fps := config.fps or dataset.fps):
        log.warning(
            f"The data gives no rate, and LeRobot needs one, so {ASSUMED_FPS} fps is written. If "
            "you know the true rate, convert it again with --fps."
        )
        return ASSUMED_FPS
    if not FPS_LIMITS[0] <= fps <= FPS_LIMITS[1]:
        raise InputError(
            f"The rate is {fps:g}. Give --fps, from {FPS_LIMITS[0]} to {FPS_LIMITS[1]}."
        )
    return fps


def _origin(sources: list[Dataset], dataset: Dataset, rate_known: bool) -> dict[str, Any]:
    """What LeRobot's own metadata has no place for. It names no folders, as it may be shared."""
    origin = {
        "rlplatform": __version__,
        "converted_from": [each.format for each in sources],
        "fps_assumed": not rate_known,
        "categories": dataset.categories,
    }
    if dataset.action_bounds:
        origin["action_low"], origin["action_high"] = dataset.action_bounds
    return origin


def _robot_type(sources: list[Dataset]) -> str | None:
    stated = (read_json(each.metadata) for each in sources if each.format.startswith("lerobot"))
    types = {kind for info in stated if isinstance(kind := info.get("robot_type"), str)}
    return types.pop() if len(types) == 1 else None


def _write(
    writer: LeRobotWriter,
    stats: DatasetStats,
    episode: RecordedEpisode,
    columns: list[str],
    cameras: list[str],
    task: str,
) -> None:
    """Pictures pass through one at a time. Only this episode's columns are held."""
    try:
        rows = episode.read()
        for camera in cameras:
            count = 0
            for count, picture in enumerate(
                stats.pictures(episode, episode.clip(camera), camera), 1
            ):
                if count <= episode.frames:
                    writer.add({camera: picture})
            if count < episode.frames:
                stats.refuse_faults([camera])
                raise Unreadable(episode.files[0], f"has only {count} pictures of {camera}")
    except Unreadable as error:
        raise InputError(f"{error}. It changed while it was being read: try again.") from None
    writer.end_episode(task, {name: rows[name] for name in columns})


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """A hidden folder to write in. The rename fails, and so loses nothing, if `out` has filled."""
    draft = out.with_name(f".{out.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. Use another.") from None
    try:
        yield draft
        draft.rename(out)
    except OSError as error:
        raise Failure(f"Cannot write {out} ({first_line(error)}). Nothing of it is kept.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
