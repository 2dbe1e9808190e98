"""The settings of a dataset."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rlplatform.config.base import Section, setting


def ranges(episodes: str) -> list[tuple[int, int]]:
    """The first and last of each part of `0-9,12`."""
    parts = [part.split("-") for part in episodes.split(",") if part]
    return [(int(part[0]), int(part[-1])) for part in parts]


def _episodes(value: Any) -> str | None:
    """One spelling, so that `[0, 1, 2]` continues a run that was started with `0-2`."""
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    text = re.sub(r"[\s,;]+", ",", re.sub(r"\s*[-–]\s*", "-", text.strip().strip("[]"))).strip(",")
    if not re.fullmatch(r"([0-9]{1,18}(-[0-9]{1,18})?(,|$))*", text) or any(
        first > last for first, last in ranges(text)
    ):
        raise ValueError("use episodes' numbers and ranges, as in 0-9,12")
    merged: list[list[int]] = []
    for first, last in sorted(ranges(text)):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in merged)


def join_keys(tree: Any) -> Any:
    """An override splits `crop.observation.images.top` at every dot. Put the name together."""

    def leaves(node: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(leaves(tree, "")) if isinstance(tree, dict) else tree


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


Side = Annotated[int, Field(ge=8, le=8192)]
Offset = Annotated[int, Field(ge=0)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(_sides)]
Box = Annotated[tuple[Offset, Offset, Side, Side], BeforeValidator(_box)]
Episodes = Annotated[str | None, BeforeValidator(_episodes)]
Names = Annotated[list[str] | None, BeforeValidator(_listed)]
Bound = Annotated[list[float] | None, BeforeValidator(_listed)]


class SourceConfig(Section):
    """Which frames to read, whatever they are for."""

    path: str | None = setting(
        None,
        "A folder or an HDF5 file, here or at `s3://` or `gs://`, or `hf://OWNER/NAME`. It may "
        "move: a run knows its data by their fingerprint.",
        resume="operational",
        path=True,
        min_length=1,
    )
    episodes: Episodes = setting(None, "The episodes to use, such as `0-9,12`. By default, all.")
    exclude: Episodes = setting(None, "Episodes to leave out, written the same way.")
    crop: Annotated[dict[str, Box], BeforeValidator(join_keys)] = setting(
        {}, "For a camera: the `[top, left, height, width]` to keep, in its own pixels."
    )
    resize: Annotated[dict[str, Sides], BeforeValidator(join_keys)] = setting(
        {}, "For a camera: its `[height, width]` after any crop, in place of `model.image_size`."
    )
    max_episode_steps: int | None = setting(
        None, "The time limit of a D4RL file that has no `timeouts`.", ge=1, le=10**9
    )

    def takes(self, episode: int) -> bool:
        def among(episodes: str) -> bool:
            return any(first <= episode <= last for first, last in ranges(episodes))

        return (self.episodes is None or among(self.episodes)) and not among(self.exclude or "")


class DatasetConfig(SourceConfig):
    """How those frames become an agent's transitions."""

    holdout: float | None = setting(
        None,
        "Share of the episodes on which losses are reported, and nothing is trained. By default "
        "0.1 with no `env.id`, and otherwise 0.",
        ge=0,
        lt=1,
    )
    observations: Annotated[dict[str, Names], BeforeValidator(join_keys)] = setting(
        {},
        "For a key of the observation: its column or camera, a slice such as `state[0:3]`, a list "
        "of those to join, or `null` to do without it. Other keys are matched by name, then shape.",
    )
    action: Names = setting(None, "The action's column, or slices and columns to join.")
    reward: str | None = setting(None, "The reward's column, if it has no usual name.")
    terminal: str | None = setting(
        None, "A column that is true in an episode's last row if it ended for good, not for time."
    )
    stride: int = setting(
        1,
        "Keep every nth frame. Between them, actions are averaged and rewards summed.",
        ge=1,
        le=10**6,
    )
    fps: float | None = setting(None, "Frames a second, if the files omit or misstate it.", gt=0)
    action_low: Bound = setting(
        None,
        "The value in the data that stands for the lowest action: one number, or one for each "
        "dimension. Values beyond it are clipped.",
    )
    action_high: Bound = setting(None, "The same, for the highest action.")
    reward_scale: float = setting(1.0, "Brings the data's rewards to the environment's unit.")
    reward_shift: float = setting(0.0, "Is then added to each frame's reward, to the same end.")

    @model_validator(mode="after")
    def _both_bounds(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("dataset.action_low and dataset.action_high go together. Set both")
        return self
