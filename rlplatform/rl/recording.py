"""A recording: the LeRobot dataset that a policy's episodes are saved in, a frame for each step."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from rlplatform import __version__
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces
from rlplatform.data.formats.lerobot_appending import SavedEpisodes
from rlplatform.data.formats.lerobot_metadata import RECORDING
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvInfo
from rlplatform.nn.prepare import as_tensor, prepare_image

log = logging.getLogger(__name__)
# The columns that LeRobot does not define:
VERDICT = "next.classifier_success"
EVALUATION = "is_evaluation"
OVERRIDDEN = "control.overridden"  # Another action was carried out than the policy's.
LATE = "control.late_seconds"
INTERVAL = "control.step_seconds"  # since the step before
STALLED = "control.stalled"
PLANNING = "control.plan_seconds"  # at the step at which a plan arrived, and otherwise 0
Command = Literal["record", "run", "deploy"]


@dataclass(frozen=True)
class Recording:
    folder: Path
    spaces: Spaces  # the environment's own, so it has every camera at full size
    fps: float
    task: str
    joints: dict[str, list[str]]
    origin: dict[str, Any]  # what `meta/rlplatform.json` says

    @classmethod
    def of(
        cls, folder: Path, env: EnvConfig, info: EnvInfo, command: Command, about: Mapping[str, Any]
    ) -> Self:
        """`about` has the policy's name and the seed, and may have the `task`."""
        spaces, names, about = info.spaces, column_names(info.spaces), dict(about)
        if not info.rates:
            log.warning("%s gives no rate, so the dataset says 30 fps. env.fps sets it.", env.id)
        joints = {"action": list(info.joints), names.get("state", ""): list(info.state_joints)}
        task = about.pop("task", None) or str(env.id)
        origin = {
            "rlplatform": __version__,
            "command": command,
            **about,
            "env": env.model_dump(mode="json", include={"id", "action_repeat"}),
            "action_low": spaces.action_low,
            "action_high": spaces.action_high,
            "categories": {
                names[each.name]: [each.low, each.high]
                for each in spaces.inputs
                if each.kind == "category"
            },
            "shapes": {names[each.name]: list(each.shape) for each in spaces.inputs},
        }
        fps = round((*info.rates, 30)[0], 6)
        return cls(folder, spaces, fps, task, {k: x for k, x in joints.items() if x}, origin)

    def continued(self, learned: int = 0, inside_the_run: bool = False) -> Self:
        """Check that episodes can be added to the folder. Nothing is written.

        `learned` is the number of recorded episodes that a resumed run has in its replay.
        """
        saved, command = SavedEpisodes(self.folder), self.origin["command"]
        stored = check_folder(self.folder, command)
        if not len(saved):
            if learned:
                log.warning(
                    f"This run has recorded {learned} episode(s), and {self.folder} has none. If "
                    "the recording has moved, stop now and set env.record to where it is."
                )
            return replace(self, origin=self.origin | {"first_episode": learned})
        if command == "run" and not inside_the_run and stored["policy"] != self.origin["policy"]:
            raise InputError(
                f"env.record: {self.folder} holds another run's episodes. Record into a new "
                "folder. To learn from those episodes too, add that one to dataset.path."
            )
        if learned > stored["first_episode"] + len(saved):
            raise InputError(
                f"env.record: {self.folder} has fewer episodes than this run has recorded. Give "
                "the run's own recording, or a new folder."
            )
        before = saved.info["fps"], stored["shapes"], len(stored["action_low"])
        if before != (now := (self.fps, self.origin["shapes"], self.spaces.action_size)):
            had, has = (
                f"{fps:g} fps, {size} action(s) and {shapes}" for fps, shapes, size in (before, now)
            )
            raise InputError(
                f"env.record: {self.folder} has {had}, and this environment has {has}. Record "
                "into a new folder."
            )
        return replace(self, origin=self.origin | {"first_episode": stored["first_episode"]})


def check_folder(folder: Path, command: Command) -> dict[str, Any]:
    """Refuse a folder that `command` cannot add to. Returns how its episodes were made, if any."""
    try:
        if (file := folder / RECORDING).exists():
            stored = json.loads(file.read_bytes())
            if len(SavedEpisodes(folder)) and (
                command == "record" or stored.get("command") != command
            ):
                raise InputError(
                    f"{folder} is not empty: it holds another dataset. Use a new folder."
                )
            return stored
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        next(nearest.iterdir(), None)  # It raises if a file is in the way.
        if any(each.is_file() and each.name[0] != "." for each in folder.rglob("*")):
            raise InputError(f"{folder} is not empty. Record into a new folder.")
    except (OSError, json.JSONDecodeError) as error:
        raise unusable(folder, error) from None
    return {}


def unusable(folder: Path, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"Cannot record into {folder}: {cause}. Use another folder.")


def column_names(spaces: Spaces) -> dict[str, str]:
    """By LeRobot's conventions, which its own policies rely on."""
    names = {}
    lone_state = sum(each.kind != "image" for each in spaces.inputs) == 1
    for each in spaces.inputs:
        key = re.sub(r"[^\w-]+", ".", each.name).strip(".").removeprefix("observation.")
        if each.kind == "image":
            key = f"images.{key.removeprefix('images.') if each.path else 'camera'}"
        names[each.name] = f"observation.{'state' if lone_state and each.kind != 'image' else key}"
    if len(set(names.values())) < len(names):
        raise InputError(f"The keys {', '.join(names)} differ only in punctuation. Rename one.")
    return names


def as_stored(each: Input, observation: Any) -> np.ndarray:
    """A picture as [h, w, channels] of uint8, and numbers as a vector."""
    value = np.asarray(each.pick(observation))
    if each.kind != "image":
        return value.astype(np.int64 if each.kind == "category" else np.float32).ravel()
    if (value.dtype, each.axes, each.low, each.high) == (np.uint8, "h w c", 0, 255):
        return value
    picture = prepare_image(as_tensor(value)[None], each, each.picture_shape[1:])
    return picture[0].permute(1, 2, 0).numpy()
