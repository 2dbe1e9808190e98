"""The checks of a dataset's content, which `data inspect` and training share."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.core.spaces import Input, image_axes, looks_like_a_picture
from rlplatform.data.config import SourceConfig, ranges
from rlplatform.data.dataset import (
    Clip,
    Columns,
    Dataset,
    Problem,
    RecordedEpisode,
    Unreadable,
    as_ranges,
    describe,
    rows_differ,
)
from rlplatform.data.matching import match_cameras, sides

log = logging.getLogger(__name__)
ACTIONS = ("action", "actions")
REWARDS = ("next.reward", "rewards", "reward")
SUCCESSES = ("next.success", "success", "is_success", "infos/success", "infos/is_success")
TERMINALS = ("next.terminated", "terminations", "terminals", "terminated")
ENDINGS = ("next.done", "done", "next.truncated", "truncations", "timeouts", "episode_terminals")
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
CORRECTED = "is_intervention"
MAX_LABELS = 10  # distinct values of a column whose balance is counted


@dataclass
class Column:
    """The finite values of one column or camera. `low` and `high` are by element for a column."""

    shape: tuple[int, ...]
    dtype: str
    low: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    high: np.ndarray = field(default_factory=lambda: np.array(-np.inf))
    total: float = 0.0
    count: int = 0
    sums: dict[int, float] = field(default_factory=dict)  # by episode
    labels: Counter[float] | None = None
    codec: str | None = None  # of a camera
    whole: bool = True  # whether all its values are whole numbers

    def add(self, episode: int, values: np.ndarray, finite: np.ndarray) -> None:
        values = values.reshape(len(values), -1).astype(np.float64)
        finite = finite.reshape(values.shape)
        self.low = np.minimum(self.low, values.min(0, initial=np.inf, where=finite))
        self.high = np.maximum(self.high, values.max(0, initial=-np.inf, where=finite))
        self.sums[episode] = float(values.sum(where=finite))
        self.total, self.count = self.total + self.sums[episode], self.count + int(finite.sum())
        self.whole = self.whole and bool((values == values.round()).all(where=finite))
        if self.labels is not None:
            self.labels.update(values[finite].tolist())
            self.labels = self.labels if len(self.labels) <= MAX_LABELS else None


class DatasetStats:
    """Reads every column of the chosen episodes, and one picture of each camera."""

    def __init__(self, dataset: Dataset, config: SourceConfig) -> None:
        self.dataset, self._config = dataset, config
        self.cache = config.cache
        self.episodes = chosen_episodes(dataset, config)
        self.problems = [each for each in dataset.problems if concerns(each, dataset, config)]
        self._explained = {each.column for each in self.problems if each.blocking and each.column}
        self.columns = self._read_columns()
        self.cameras = {
            camera: found for camera in dataset.cameras if (found := self._probe_camera(camera))
        }
        self.problems += self._check_metadata()

    def first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def picture(self, camera: str) -> Input:
        """A camera as an input. `CameraFrames.as_input` finds its true range."""
        shape, dtype = self.cameras[camera].shape, self.cameras[camera].dtype
        return Input((camera,), "image", shape, dtype, image_axes(shape, "uint8") or "", 0, 255)

    def flattened(self, name: str) -> str | None:
        """A warning, if a column that is read as a state could be a picture."""
        shape, dtype = self.columns[name].shape, self.columns[name].dtype
        if not looks_like_a_picture(shape, dtype):
            return None
        remedy = f"give its black and white as dataset.picture_range.{name}=[LOW,HIGH]"
        if not image_axes(shape, "uint8"):
            remedy = "store it with the shape [height, width, channels]"
        return (
            f"{name} is {dtype} {list(shape)}. It is flattened into a state of "
            f"{math.prod(shape)} numbers. If it is a picture, {remedy}."
        )

    def clips(self, camera: str) -> Iterator[tuple[RecordedEpisode, Clip]]:
        """Yield the clips that line up with their episode's rows. Record the rest as problems."""
        for episode in self.episodes:
            try:
                clip = episode.clip(camera)
                if clip.count - episode.frames not in (0, 1):
                    cause = f"has {clip.count} pictures for {episode.frames} frames"
                    raise Unreadable(clip.files[0], cause)
            except Unreadable as error:
                self.fault(error, episode, camera)
                continue
            for warning in clip.warnings:
                self.problems.append(Problem(clip.files[0], warning, (episode.index,), camera))
            yield episode, clip

    def pictures(self, episode: RecordedEpisode, clip: Clip, camera: str) -> Iterator[np.ndarray]:
        """A clip's pictures, up to the first fault, which becomes a problem."""
        shape, dtype = self.cameras[camera].shape, self.cameras[camera].dtype
        blank = dtype == "uint8" and camera not in self.dataset.given_ranges
        try:
            for frame, picture in enumerate(clip.decode()):
                if picture.shape != shape:
                    cause = f"has pictures of {list(picture.shape)}, after some of {list(shape)}"
                    raise Unreadable(clip.files[0], cause)
                if picture.dtype.name != dtype:
                    cause = f"has pictures of {picture.dtype.name}, after some of {dtype}"
                    raise Unreadable(clip.files[0], cause)
                if picture.dtype.kind == "f" and not np.isfinite(picture).all():
                    raise Unreadable(clip.files[0], f"has NaN or infinity at frame {frame}")
                blank = blank and picture.max() < 4
                yield picture
        except Unreadable as error:
            return self.fault(error, episode, camera)
        if blank:
            cause = "is all black, unless it is a mask, whose dataset.picture_range is [0,1]"
            self.problems.append(Problem(clip.files[0], cause, (episode.index,), camera))

    def fault(self, error: Unreadable, episode: RecordedEpisode, column: str | None) -> None:
        if column not in self._explained:  # A dataset that has named the cause needs no symptoms.
            self.problems.append(Problem(error.file, error.cause, (episode.index,), column, True))

    def about(self, columns: Collection[str]) -> list[Problem]:
        return [each for each in self.problems if each.column is None or each.column in columns]

    def warn(self, columns: Collection[str]) -> None:
        warnings = describe(self.about(columns), self.dataset.root)
        for line in warnings[:10]:
            log.warning("In the dataset: %s", line)
        if len(warnings) > 10:
            log.warning("`rlplatform data inspect` lists %d more.", len(warnings) - 10)

    def cameras_for(
        self, wanted: Sequence[Input], given: Mapping[str, str], how: str
    ) -> dict[str, str]:
        """The dataset's name for each of a classifier's cameras. `how` says how to give one."""
        if not self.cameras:
            self.refuse_faults(self.dataset.cameras)
        offered = [replace(self.picture(name), dtype="uint8") for name in self.cameras]
        chosen = {named(word, [e.name for e in wanted], how): name for word, name in given.items()}
        renamed = [
            e if e.name in self.cameras else replace(e, path=(chosen.get(e.name, e.name),))
            for e in wanted
        ]
        pairs = match_cameras(renamed, offered, "The dataset", f"Pair them as {how}")
        return {e.name: pairs[r.name].name for e, r in zip(wanted, renamed, strict=True)}

    def refuse_faults(self, columns: Collection[str]) -> None:
        """Refuse episodes that cannot be read, or in which one of `columns` cannot."""
        if not (faults := [problem for problem in self.about(columns) if problem.blocking]):
            return
        lines = describe(faults, self.dataset.root)
        if len(lines) > 10:
            lines[10:] = [f"And {len(lines) - 10} more."]
        bad = {index for fault in faults for index in fault.episodes}
        remedy = "Mend the files"
        optional = (*self.dataset.cameras, "observation")
        if all((fault.column or "").startswith(optional) for fault in faults):
            key = "cameras" if "cameras" in type(self._config).model_fields else "observations"
            remedy += f", or do without that column or camera through dataset.{key}"
        if bad and any(episode.index not in bad for episode in self.episodes):
            exclude = ",".join(filter(None, [self._config.exclude, as_ranges(bad)]))
            remedy += f", or leave those episodes out with dataset.exclude={exclude}"
        listed = "".join(f"\n  {line}" for line in lines)
        raise InputError(f"The dataset in {self.dataset.root} has faults:{listed}\n{remedy}.")

    def _read_columns(self) -> dict[str, Column]:
        by_shape: dict[str, dict[tuple[int, ...], Column]] = defaultdict(dict)
        read = []
        for episode in progress_bar(self.episodes, "Checking", "episode"):
            try:
                columns = episode.read()
            except Unreadable as error:
                self.fault(error, episode, None)
                continue
            read.append(episode)
            for sign in _signs_of_a_reset(columns, self.dataset.format):
                self.problems.append(Problem(episode.files[0], sign, (episode.index,)))
            for name, values in columns.items():
                shape, finite = values.shape[1:], np.isfinite(values)
                if shape not in by_shape[name]:
                    counted = math.prod(shape) == 1 and name not in BOOKKEEPING
                    labels: Counter[float] | None = Counter() if counted else None
                    by_shape[name][shape] = Column(shape, values.dtype.name, labels=labels)
                by_shape[name][shape].add(episode.index, values, finite)
                if cause := _fault_in(name, values, finite, episode.frames):
                    self.fault(Unreadable(episode.files[0], cause), episode, name)

        usual = {
            name: max(shapes.values(), key=lambda column: len(column.sums))
            for name, shapes in by_shape.items()
        }
        for name in [*usual, *self.dataset.declared.keys() - {*usual, *self.dataset.cameras}]:
            shape = f" of shape {list(usual[name].shape)}" if name in usual else ""
            cause = f"lacks this column, or does not hold numbers{shape} in each of its rows"
            for episode in read:
                if name not in usual or episode.index not in usual[name].sums:
                    self.fault(Unreadable(episode.files[0], cause), episode, name)
        return usual

    def _probe_camera(self, camera: str) -> Column | None:
        """Describe a camera from one picture. If none can be read, record why and return None."""
        faults = []
        for episode in self.episodes:
            try:
                clip = episode.clip(camera)
                picture = next(clip.decode(), np.zeros(()))
                if not image_axes(picture.shape, "uint8"):
                    cause = f"has pictures of shape {list(picture.shape)}. The least is 8×8"
                    raise Unreadable(clip.files[0], cause)
                return Column(picture.shape, picture.dtype.name, codec=clip.codec)
            except Unreadable as error:
                faults.append((error, episode))
        for fault in faults:
            self.fault(*fault, camera)
        return None

    def _check_metadata(self) -> Iterator[Problem]:
        found = self.columns | self.cameras
        times, fps = self.columns.get("timestamp"), self.dataset.fps
        steps = max(episode.frames for episode in self.episodes) - 1
        seconds = float(times.high.max() - times.low.min()) if times else 0
        if fps and steps > 4 and seconds > 0 and not 0.8 < steps / seconds / fps < 1.25:
            cause = f"gives {fps:g} fps, and the timestamps about {steps / seconds:.3g}"
            yield Problem(self.dataset.metadata, f"{cause}. dataset.fps corrects it")
        for name, (shape, dtype) in self.dataset.declared.items():
            if name not in found:
                continue
            actual = found[name]
            if name in self.cameras:  # as [h, w, c] or [c, h, w]
                fits = sides(actual.shape) in (sides(shape), sides(shape[1:] + shape[:1]))
            else:
                fits = sides(shape) == sides(actual.shape)
            if not fits:
                cause = f"declares the shape {list(shape)}, and it is {list(actual.shape)}"
                yield Problem(self.dataset.metadata, cause, column=name)
            if (
                name in self.columns
                and name not in BOOKKEEPING
                and dtype not in (actual.dtype, "image")
            ):
                cause = f"declares {dtype}, and it is stored as {actual.dtype}"
                yield Problem(self.dataset.metadata, cause, column=name)


def named(word: str, names: Iterable[str], key: str) -> str:
    """Find the full name that `word` is, or ends: `top` finds `observation.images.top`."""
    names = list(names)
    endings = [name for name in names if name.endswith((f".{word}", f"/{word}"))]
    if word in names or len(endings) == 1:
        return word if word in names else endings[0]
    raise InputError(
        f"{key} names {brief(word)}, and the choices are: {', '.join(names) or 'none'}."
        f"{suggest(word, names)} `rlplatform data inspect` lists what a dataset holds."
    )


def concerns(problem: Problem, dataset: Dataset, config: SourceConfig) -> bool:
    """Whether a problem bears on the chosen episodes."""
    if problem.episodes:
        return any(map(config.takes, problem.episodes))
    # An unreadable file of unknown episodes cannot be one that holds those that were chosen.
    unknown = problem.blocking and problem.file != dataset.metadata
    return not (unknown and config.episodes is not None)


def chosen_episodes(dataset: Dataset, config: SourceConfig) -> Sequence[RecordedEpisode]:
    present = [episode.index for episode in dataset.episodes]
    known = {*present, *(i for each in dataset.problems if each.blocking for i in each.episodes)}
    has = f"{dataset.root} has episodes {as_ranges(present, most=20)}"
    for first, last in ranges(config.episodes or ""):
        if not any(first <= index <= last for index in known):
            asked = first if first == last else f"{first}-{last}"
            raise InputError(f"dataset.episodes asks for {asked}, and {has}. Choose among those.")
    chosen = [episode for episode in dataset.episodes if config.takes(episode.index)]
    if not chosen:
        raise InputError(f"dataset.episodes and dataset.exclude leave nothing to read: {has}.")
    return chosen


def _fault_in(name: str, values: np.ndarray, finite: np.ndarray, frames: int) -> str | None:
    if len(values) != frames and (len(values) != frames + 1 or name in (*ACTIONS, *REWARDS)):
        return f"has {len(values)} rows of it for {frames} frames"
    if not finite.all():
        return f"has NaN, infinity or a null at frame {np.argwhere(~finite)[0][0]}"
    if values.dtype.itemsize > 4 and np.abs(values).max() > np.finfo(np.float32).max:
        return "has a value too large for float32"
    return None


def _signs_of_a_reset(columns: Columns, format: str) -> Iterator[str]:
    """Other formats number their episodes, so only D4RL's reader may cut one in two."""
    if "robomimic" in format or "maniskill" in format:
        return  # Their flags show success, which may come and go within an episode.
    joined = "as if two episodes were joined. If they are, leave it out with dataset.exclude"
    for name, values in columns.items():
        if name in (*TERMINALS, *ENDINGS, "dones") and (format, name) != ("d4rl", "terminals"):
            flags = np.count_nonzero(values.reshape(len(values), -1), axis=1) > 0
            if (flags[:-1] & ~flags[1:]).any():
                yield f"has {name} true in the middle of the episode, {joined}"
        following = columns.get(f"next.{name}", columns.get(f"next_{name}"))
        if format == "d4rl" or following is None or not name.startswith("observation"):
            continue
        if following.shape == values.shape and rows_differ(values[1:], following[:-1]).any():
            yield f"has a {name} that is not where the row before led, {joined}"
