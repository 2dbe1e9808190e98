"""The layout of ALOHA, ACT and Mobile ALOHA: one HDF5 file for each episode."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np

from rlplatform.data.dataset import Columns, Dataset, Unreadable
from rlplatform.data.formats.groups import Groups

_ARM = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
_ARMS = [f"{side}_{joint}" for side in ("left", "right") for joint in _ARM]
_BASE = ["base_linear_velocity", "base_angular_velocity"]


def open_aloha(files: Sequence[Path], stack: ExitStack) -> Dataset:
    dataset = Dataset(files[0].parent, "aloha", files[0])
    groups = _Episodes(dataset, stack)
    for index, file in _numbered(files).items():
        groups.add(index, file, "")
    observed = groups.columns("observations")
    dataset.states = ["observations/qpos"] if "observations/qpos" in observed else observed
    for name in ("action", "observations/qpos", "observations/qvel", "observations/effort"):
        if name in dataset.declared and dataset.declared[name][0] == (len(_ARMS),):
            dataset.joints[name] = _ARMS
    if {"action", "base_action"} <= dataset.declared.keys():
        (arms, dtype), (base, _) = dataset.declared["action"], dataset.declared.pop("base_action")
        dataset.declared["action"] = (int(np.prod(arms) + np.prod(base)),), dtype
        if dataset.joints.pop("action", None) and base == (len(_BASE),):
            dataset.joints["action"] = _ARMS + _BASE
    return dataset


def _numbered(files: Sequence[Path]) -> dict[int, Path]:
    """`episode_7.hdf5` is episode 7. Files with other names follow the last such one."""
    named, others = dict[int, Path](), []
    for file in files:
        match = re.fullmatch(r"episode_([0-9]{1,9})", file.stem)
        if match and int(match[1]) not in named:
            named[int(match[1])] = file
        else:
            others.append(file)
    return dict(sorted(named.items())) | dict(enumerate(others, max(named, default=-1) + 1))


class _Episodes(Groups):
    def read(self, file: Path, path: str) -> Columns:
        """Mobile ALOHA's policies command the arms and the base in one action."""
        columns = super().read(file, path)
        if {"action", "base_action"} <= columns.keys():
            arms, base = columns["action"], columns.pop("base_action")
            if len(base) != len(arms) or max(arms.ndim, base.ndim) > 2:
                raise Unreadable(file, "needs one row of base_action for each row of action")
            columns["action"] = np.column_stack([arms, base.astype(arms.dtype)])
        return columns

    def holds_pictures(self, name: str, array: h5py.Dataset, file: Path) -> bool:
        """Depth has no axis of channels here, and is too large to be read as a column."""
        return name.startswith("observations/images") or super().holds_pictures(name, array, file)

    def pictures(
        self, array: h5py.Dataset, start: int, stop: int, file: Path
    ) -> Iterator[np.ndarray]:
        """ALOHA hands RGB to OpenCV's encoder, which expects BGR, so red and blue are swapped."""
        for picture in super().pictures(array, start, stop, file):
            swapped = array.ndim <= 2 and picture.shape[2:] == (3,)
            yield np.ascontiguousarray(picture[..., ::-1]) if swapped else picture
