"""robomimic's layout, `data/demo_N`. LIBERO uses it too, with one file for each task."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import h5py

from rlplatform.data.dataset import Dataset, Problem, Unreadable
from rlplatform.data.formats import hdf5
from rlplatform.data.formats.files import reading
from rlplatform.data.formats.groups import Groups, as_rate, json_attribute, value_at

# What the policies of robomimic and of LIBERO see of the robot, unless they are told otherwise.
_ROBOT = r"obs/(robot\d+_(eef_pos|eef_quat|gripper_qpos)|joint_states|gripper_states)"


def open_robomimic(files: Sequence[Path], stack: ExitStack) -> Dataset:
    """The episodes of each file are numbered on from those of the file before."""
    dataset = Dataset(files[0].parent, "robomimic", files[0])
    groups, first = Groups(dataset, stack, simulator="states"), 0
    for file in files:
        data, demos = groups.group(file, "data"), groups.numbered(file, "data", "demo_")
        rate = as_rate(value_at(json_attribute(data, "env_args"), "env_kwargs", "control_freq"))
        if rate and dataset.fps and rate != dataset.fps:
            cause = f"has {rate:g} fps, and the files before it {dataset.fps:g}. Give it alone"
            raise Unreadable(file, cause)
        dataset.fps, task = dataset.fps or rate, _task(data)
        for number, name in demos.items():
            groups.add(first + number, file, f"data/{name}", task)
        try:
            _add_masks(groups, file, {name: first + number for number, name in demos.items()})
        except Unreadable as error:
            dataset.problems.append(Problem(file, f"{error.cause}, so its masks are left out"))
        first += max(demos, default=-1) + 1

    observed = groups.columns("obs")
    robot = [name for name in observed if re.fullmatch(_ROBOT, name)]
    # Only a simulator knows where the objects are, so a policy with cameras is not told.
    objects = ["obs/object"] if "obs/object" in observed and not dataset.cameras else []
    dataset.states = [*robot, *objects] if robot else observed
    groups.observe_the_simulator("robomimic's dataset_states_to_obs.py adds them")
    return dataset


def _task(data: h5py.Group) -> str | None:
    """LIBERO's instruction, or else the environment's name."""
    words = value_at(json_attribute(data, "problem_info"), "language_instruction")
    if isinstance(words, list):
        words = "".join(map(str, words))
    task = words or value_at(json_attribute(data, "env_args"), "env_name")
    return task.strip('"') if isinstance(task, str) else None


def _add_masks(groups: Groups, file: Path, indices: dict[str, int]) -> None:
    if "mask" not in groups.group(file, ""):
        return
    with reading(file, "masks"):
        for mask, array in hdf5.arrays_in(groups.group(file, "mask"), file).items():
            names = [name.decode() for name in hdf5.read_rows(array, 0, len(array), file)]
            listed = sorted({indices[name] for name in names if name in indices})
            groups.dataset.masks.setdefault(mask, []).extend(listed)
