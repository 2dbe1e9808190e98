"""The settings of a dataset."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from rlplatform.config.base import AnyCase, Entry, Section, dotted, operational, setting

MOST_DATASETS = 1000


def ranges(episodes: str) -> list[tuple[int, int]]:
    """Return the first and last episode of each part of a text such as `0-9,12`."""
    parts = [part.split("-") for part in episodes.split(",") if part]
    return [(int(part[0]), int(part[-1])) for part in parts]


def format_ranges(ranges: Iterable[tuple[int, int]]) -> list[str]:
    """Merge the inclusive ranges that touch or overlap, and write each as `0-3` or `7`."""
    merged: list[list[int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    return [str(first) if first == last else f"{first}-{last}" for first, last in merged]


def _episodes(value: Any) -> str | None:
    """Normalise the spelling, so that `[0, 1, 2]` continues a run that was started with `0-2`."""
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    text = re.sub(r"[\s,;]+", ",", re.sub(r"\s*[-–]\s*", "-", text.strip().strip("[]"))).strip(",")
    if not re.fullmatch(r"([0-9]{1,18}(-[0-9]{1,18})?(,|$))*", text) or any(
        first > last for first, last in ranges(text)
    ):
        raise ValueError("use episodes' numbers and ranges, as in 0-9,12")
    return ",".join(format_ranges(ranges(text)))


def join_keys(tree: Any) -> Any:
    """Rejoin a name such as `observation.images.top`, which an override splits at every dot."""
    return dotted(tree) if isinstance(tree, dict) else tree


def _listed(value: Any) -> Any:
    if value == []:
        raise ValueError("give at least one value, or null")
    return value if value is None or isinstance(value, list | tuple) else [value]


def _box(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and len(value) == 4):
        raise ValueError("give each camera four numbers: [top, left, height, width]")
    return value


def _sides(value: Any) -> Any:
    value = [value, value] if isinstance(value, int) else value
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("give [height, width], or one number for a square")
    return value


def _ends(value: Any) -> Any:
    numbers = isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value)
    if not (numbers and len(value) == 2 and -1e30 < value[0] < value[1] < 1e30):
        raise ValueError("give each camera two numbers, the lower first: [black, white]")
    return value


Ends = Annotated[tuple[float, float], BeforeValidator(_ends)]
Side = Annotated[int, Field(ge=8, le=8192)]
Offset = Annotated[int, Field(ge=0)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(_sides)]
Box = Annotated[tuple[Offset, Offset, Side, Side], BeforeValidator(_box)]
Episodes = Annotated[str | None, BeforeValidator(_episodes)]
CacheKind = Annotated[Literal["raw", "compressed", "auto"], AnyCase]
Names = Annotated[list[str] | None, BeforeValidator(_listed)]
Bound = Annotated[list[float] | None, BeforeValidator(_listed)]


class ListedDataset(Entry):
    """One entry of a list in `dataset.path`. The run's fingerprint guards its choice of data."""

    path: str = operational(..., "The dataset, as in `dataset.path`.", path=True, min_length=1)
    weight: float = setting(
        1.0,
        "How likely each of its frames is to be drawn, beside a frame of weight 1.",
        resume="tunable",
        ge=1e-6,
        le=1e6,
    )
    episodes: Episodes = operational(None, "The episodes to use, by this dataset's own numbers.")
    exclude: Episodes = operational(None, "The episodes to leave out, by its own numbers.")

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        return self.path

    def alone(self, shared: "SourceConfig") -> "SourceConfig":
        """The settings that open this dataset by itself."""
        return shared.model_copy(update=self.model_dump(exclude={"weight"}))

    def in_short(self) -> str | dict[str, Any]:
        given = self.model_dump(exclude_defaults=True)
        return self.path if len(given) == 1 else given

    def __repr__(self) -> str:
        return self.path  # Messages show a list as it was typed.


SUCCESS_FRAMES = (
    "With `dataset.reward=success`, how many frames at the end of every episode are a success. The "
    "default is 1. If it is set, no column called `success` is read."
)


def check_success_frames(reward: str | None, frames: int | None) -> None:
    if frames and (reward or "").lower() != "success":
        raise ValueError("dataset.success_frames needs dataset.reward=success. Add that")


class SourceConfig(Section):
    """Which frames to read, whatever they are for."""

    path: list[ListedDataset] | Annotated[str, Field(min_length=1)] | None = operational(
        None,
        "The dataset: a folder or an HDF5 file, on this machine or at `s3://` or `gs://`, or "
        "`hf://OWNER/NAME`. It may be moved, because a run recognises its data by a fingerprint. "
        "[Several datasets](../guides/several-datasets.md) are a list, with weights if you wish, "
        "as in `[old, new: 3]`.",
        path=True,
    )
    episodes: Episodes = setting(None, "The episodes to use, such as `0-9,12`. The default is all.")
    exclude: Episodes = setting(None, "The episodes to leave out, such as `3,7-9`.")
    mask: str | None = setting(
        None,
        "A [named set of episodes](../reference/formats.md#masks) to use, such as `train` in a "
        "robomimic file. The default is every episode.",
    )
    crop: Annotated[dict[str, Box], BeforeValidator(join_keys)] = setting(
        {}, "The region of each camera to keep, as `[top, left, height, width]` in its own pixels."
    )
    resize: Annotated[dict[str, Sides], BeforeValidator(join_keys)] = setting(
        {}, "Each camera's `[height, width]` after any crop. It overrides `model.image_size`."
    )
    picture_range: Annotated[dict[str, Ends], BeforeValidator(join_keys)] = setting(
        {},
        "The values that stand for `[black, white]` in each camera. A column that is named here "
        "is read as a camera. By default, the range is found from the data.",
    )
    cache: CacheKind = setting(
        "raw",
        "How the cache keeps pictures: `raw` is exact, and `compressed` is far smaller but "
        "changes colour pictures slightly. `auto` compresses a camera that would take over 1 GB.",
    )
    max_episode_steps: int | None = setting(
        None, "The episodes' time limit, for a D4RL file that has no `timeouts`.", ge=1, le=10**9
    )

    @field_validator("path", mode="before")
    @classmethod
    def _a_list_of_some(cls, path: Any) -> Any:
        if isinstance(path, list | tuple) and not 1 <= len(path) <= MOST_DATASETS:
            raise ValueError(f"list 1 to {MOST_DATASETS} datasets, or give null for none")
        return path

    @field_validator("path")
    @classmethod
    def _one_is_no_list(cls, path: list[ListedDataset] | str | None) -> Any:
        single = isinstance(path, list) and len(path) == 1 and path[0].in_short()
        return single if isinstance(single, str) else path

    @field_serializer("path")
    def _as_typed(self, path: list[ListedDataset] | str | None) -> Any:
        return [each.in_short() for each in path] if isinstance(path, list) else path

    @property
    def _needs_the_files_rate(self) -> bool:
        """Whether a list's datasets must declare the same rate. A given `fps` overrules them."""
        return getattr(self, "fps", None) is None

    def takes(self, episode: int) -> bool:
        def among(episodes: str) -> bool:
            return any(first <= episode <= last for first, last in ranges(episodes))

        return (self.episodes is None or among(self.episodes)) and not among(self.exclude or "")


class BehaviourConfig(SourceConfig):
    """Which frames to read, and how they become a policy's observations and actions."""

    holdout: float | None = setting(
        None,
        "The share of the episodes that is held out of training, to report losses on. The default "
        "is 0.1 if `env.id` is not set, and otherwise 0.",
        ge=0,
        lt=1,
    )
    observations: Annotated[dict[str, Names], BeforeValidator(join_keys)] = setting(
        {},
        "Where each key of the observation comes from: a column, a camera, a slice such as "
        "`state[0:3]`, or a list of those to join. `null` leaves the key out. Keys that are not "
        "listed are matched by name, and then by shape.",
    )
    action: Names = setting(None, "The action's column, or a list of columns and slices to join.")
    stride: int = setting(
        1,
        "Every nth frame is kept. The actions in between are averaged, and any rewards summed.",
        ge=1,
        le=10**6,
    )
    fps: float | None = setting(None, "The frame rate, if the files omit it or get it wrong.", gt=0)
    action_low: Bound = setting(
        None,
        "The value in the data that stands for the lowest action. Give one number, or one for each "
        "dimension. Lower values are clipped.",
    )
    action_high: Bound = setting(None, "The value in the data that stands for the highest action.")

    @model_validator(mode="after")
    def _both_bounds(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("dataset.action_low and dataset.action_high go together. Set both")
        return self


class DatasetConfig(BehaviourConfig):
    """With rewards and endings too, they become an agent's transitions."""

    reward: str | None = setting(
        None,
        "The reward's column, if it does not have a standard name. `success`, unless a column is "
        "called so, says that every episode ends in success.",
    )
    success_frames: int | None = setting(None, SUCCESS_FRAMES, ge=1, le=10**6)
    terminal: str | None = setting(
        None, "The column that is true in an episode's last row if it terminated, not timed out."
    )
    reward_scale: float = setting(1.0, "The factor that puts rewards in the environment's unit.")
    reward_shift: float = setting(0.0, "The amount added to each frame's reward after scaling.")

    @model_validator(mode="after")
    def _success_is_declared(self) -> Self:
        check_success_frames(self.reward, self.success_frames)
        return self
