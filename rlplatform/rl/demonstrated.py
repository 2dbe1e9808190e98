"""What a robot takes from its demonstrations: its joints' order and range, and how fast to move."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Position, rounded
from rlplatform.data.column_mapping import find_action, map_columns
from rlplatform.data.config import BehaviourConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.kinds import read_as
from rlplatform.data.sources import Target, extremes, joined
from rlplatform.data.stats import DatasetStats
from rlplatform.envs.config import EnvConfig
from rlplatform.rl.recording import Recording

log = logging.getLogger(__name__)


def like_the_demonstrations(env: EnvConfig, data: BehaviourConfig | None) -> EnvConfig:
    """Give a LeRobot robot what its settings leave open."""
    settled = env.fps and {"joints", "action_low", "action_high"} <= env.kwargs.keys()
    if settled or not (env._is_lerobot and data and data.path):
        return env
    with open_dataset(data) as dataset:
        stats = DatasetStats(dataset, data)
        action = find_action(stats, data)
        low, high = extremes(stats, action).tolist()
    found: dict[str, Any] = {"action_low": low, "action_high": high}
    found["joints"] = dataset.joints.get("+".join(map(str, action)))
    found["state_joints"] = dataset.joints.get("observation.state")
    if not (found["joints"] or "joints" in env.kwargs):
        log.warning("The dataset does not name its joints, so they are taken in the robot's order.")
    fps = env.fps or data.fps or dataset.fps
    return env.model_copy(update={"kwargs": found | env.kwargs, "fps": fps})


def joinable(recording: Recording, env: EnvConfig, data: BehaviourConfig | None) -> Recording:
    """Give a recording its demonstrations' task and names, so that both can be learned as one."""
    if not (data and data.path):
        return recording
    try:
        with open_dataset(data) as dataset:
            shown = dataset
    except InputError:  # A deployment does not need them.
        return recording
    if recording.task == env.id and len(shown.tasks) == 1:
        recording = replace(recording, task=shown.tasks[0])
    if env._is_lerobot:  # Its joints are already in the dataset's order.
        names = {key: shown.joints.get(key, own) for key, own in recording.joints.items()}
        recording = replace(recording, joints=names)
    shapes = recording.origin["shapes"]
    theirs = {x: sorted(shown.declared[x][0]) for x in shown.cameras if x in shown.declared}
    if other := [x for x, sides in theirs.items() if sorted(shapes.get(x, ())) != sides]:
        log.warning(
            f"The demonstrations have {other[0]}, of {list(shown.declared[other[0]][0])}, and this "
            f"recording will have {shapes}. To train on both, give the robot's cameras the names "
            "and sizes of the demonstrations'."
        )
    return recording


def choose_limit(
    env: EnvConfig, data: BehaviourConfig | None, target: Target, position: Position | None
) -> list[float]:
    """`env.max_action_change`, or else each joint's largest change in the demonstrations."""
    if env.max_action_change:
        return env.max_action_change
    remedy = (
        "Set env.max_action_change to the most that a joint may move in one step, in the units of "
        f"its actions, which run from {rounded(target.spaces.action_low)} to "
        f"{rounded(target.spaces.action_high)}."
    )
    if not (data and data.path):
        raise InputError(f"In real time, actions have to be limited. {remedy}")
    try:
        limit = _largest_change(data, target, position) * data.stride / env.action_repeat
    except InputError as error:
        raise InputError(f"The limit cannot be taken from the dataset. {error}\n{remedy}") from None
    log.info(
        f"Each step may change an action by {rounded(limit)}, as the fastest step of the "
        "demonstrations does. env.max_action_change sets another limit."
    )
    return limit.tolist()


def _largest_change(data: BehaviourConfig, target: Target, position: Position | None) -> np.ndarray:
    """An arm lags behind its commands, so the distance from its position counts too."""
    with open_dataset(data) as dataset:
        read_as(dataset, data, target.spaces.inputs)
        stats = DatasetStats(dataset, data)
        mapping = map_columns(stats, data, target, relabelled=True)
        stats.refuse_faults(mapping.columns)
        low, high = np.array([mapping.action_low, mapping.action_high])
        own_low, own_high = np.array([target.spaces.action_low, target.spaces.action_high])
        scale = (own_high - own_low) / np.where(high > low, high - low, np.inf)
        largest = np.zeros(len(low))
        for episode in stats.episodes:
            frames = episode.read()
            actions = own_low + scale * (joined(mapping.action, frames).clip(low, high) - low)
            changes = [np.diff(actions, axis=0)]
            if position and (sources := mapping.inputs.get(position.state.name)):
                changes.append(actions - joined(sources, frames)[: len(actions), position.indices])
            largest = np.maximum(largest, np.abs(np.concatenate(changes)).max(0, initial=0))
    return largest
