"""ManiSkill's trajectories: `traj_N` in an HDF5 file, and a JSON file of the same name."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlplatform.data.dataset import Dataset, Problem, Unreadable
from rlplatform.data.formats.files import read_json
from rlplatform.data.formats.groups import Groups, as_rate, value_at

_SENSED = ("obs/sensor_param/", "obs/camera_param/", "obs/pointcloud/")  # unfit for a state


def open_maniskill(file: Path, stack: ExitStack) -> Dataset:
    dataset = Dataset(file.parent, "maniskill", file)
    try:
        meta = read_json(file.with_suffix(".json"))
    except Unreadable as error:
        meta = {}
        cause = f"{error.cause}, so the task and the masks are unknown. Training needs neither"
        dataset.problems.append(Problem(error.file, cause))
    settings = value_at(meta, "env_info", "env_kwargs")
    dataset.fps = as_rate(value_at(settings, "sim_config", "control_freq"))
    task = value_at(meta, "env_info", "env_id")

    groups = Groups(dataset, stack, simulator="env_states")
    trajectories = groups.numbered(file, "", "traj_")
    for index, name in trajectories.items():
        groups.add(index, file, name, task if isinstance(task, str) else None)
    dataset.states = [name for name in groups.columns("obs") if not name.startswith(_SENSED)]
    groups.observe_the_simulator("ManiSkill's replay_trajectory adds them, with --obs-mode")

    listed = _listed_episodes(meta)
    if absent := tuple(sorted(listed.keys() - trajectories.keys())):
        cause = "lists episodes that are absent, as in a subset or a recording that was cut short"
        dataset.problems.append(Problem(file.with_suffix(".json"), cause, absent))
    for mask, outcome in (("success", True), ("failure", False)):
        if indices := [i for i in trajectories if value_at(listed.get(i), "success") is outcome]:
            dataset.masks[mask] = indices
    return dataset


def _listed_episodes(meta: dict[str, Any]) -> dict[int, Any]:
    episodes = meta["episodes"] if isinstance(meta.get("episodes"), list) else []
    return {e["episode_id"]: e for e in episodes if isinstance(value_at(e, "episode_id"), int)}
