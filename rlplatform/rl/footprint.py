"""Estimating the memory and disk that a run will need, and refusing what cannot fit.

It counts only what the run is sure to hold, so it leaves out activations, simulators and Python
itself. A run that passes can therefore still run out of memory.
"""

import logging
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from rlplatform.core import machine
from rlplatform.core.devices import named_device
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import seeded
from rlplatform.experiment.interface import StartInfo
from rlplatform.nn.prepare import observation_bytes
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy
from rlplatform.rl.ring import PictureSpace
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
STORED_BYTES = 22  # of a row in a shard, beside its observation and action
DERIVED_BYTES = 30  # of a row's link to the next piece, and of its share of the sum tree
IN_TRAINING = 5  # copies of the weights: themselves, gradients, Adam's two moments, and targets
IN_A_CHECKPOINT = 4  # the same without the gradients
_SMALLER_MODEL = "Lower the networks' sizes, such as those under `model`"


class Need(NamedTuple):
    size: int  # bytes
    purpose: str
    remedy: str


def check_footprint(
    config: OffPolicyConfig,
    inputs: TaskInputs,
    make_policy: Callable[[], Policy],
    start: StartInfo,
) -> None:
    if start.purpose == "check" and machine.in_a_cluster():
        return  # The learner checks its own node, which is replay's too, when it starts there.
    weights, extras = _weight_and_extra_bytes(make_policy)
    repeats = [factory.config.action_repeat for factory in inputs.factories]
    decisions = config.steps // max(repeats) if repeats else 0
    pieces = decisions // config.round_length if isinstance(config.round_length, int) else 0
    rows = min(config.replay.capacity, decisions + pieces)
    images = [shape for shape in inputs.shapes.values() if len(shape) == 3]
    pictures = rows * sum(map(math.prod, images))
    stored = rows * (
        observation_bytes(inputs.shapes) + 4 * inputs.spaces.action_size + STORED_BYTES
    )
    smaller = "replay.capacity or model.image_size" if images else "replay.capacity"

    space = PictureSpace.of(config.replay)
    memory = [
        Need(
            stored - pictures + rows * (extras + DERIVED_BYTES), "replay", "Lower replay.capacity"
        ),
        Need(min(pictures, space.memory), "replay's pictures", "Lower replay.memory_gb"),
    ]
    _check_memory(config, memory, weights, collects=bool(repeats and not inputs.robot))

    disks: list[tuple[Path, Need]] = []
    if pictures > space.memory:
        remedy = f"Set replay.folder to another disk, raise replay.memory_gb, or lower {smaller}"
        if machine.is_in_memory(space.folder):
            raise InputError(
                f"Replay's pictures will grow to {_gb(pictures)}, so they need a disk, and "
                f"{space.folder} is in memory. {remedy}."
            )
        disks.append((space.folder, Need(pictures, "replay's pictures", remedy)))
    if not (storage := Store.open(config.storage)).remote:
        disks += _checkpoints(config, Path(storage.root), stored, weights, smaller)
    _check_disks(disks)
    if pictures > space.memory:
        log.info(f"Replay's pictures will grow to {_gb(pictures)}, on disk in {space.folder}.")


class _WithoutFilling(TorchFunctionMode):
    """Skips the likes of `normal_`, which on the meta device spend seconds importing a compiler."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith(("normal_", "uniform_", "orthogonal_")):
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **(kwargs or {}))


def _weight_and_extra_bytes(make_policy: Callable[[], Policy]) -> tuple[int, int]:
    """Of the policy's trained weights, and of one decision's extras. It allocates nothing."""
    try:
        with seeded(0), torch.device("meta"), _WithoutFilling():
            policy = make_policy()
        weights = sum(each.nbytes for each in policy.parameters() if each.requires_grad)
    except Exception as error:  # It may need its tensors' values. A real fault shows again later.
        log.debug("The model's size is not estimated: %r", error)
        return 0, 0
    return weights, 4 * sum(map(math.prod, policy.extra_shapes.values()))


def _check_memory(config: OffPolicyConfig, needs: list[Need], weights: int, collects: bool) -> None:
    device = named_device(config.device)
    on_device = [] if device.type == "cuda" else needs
    on_device.append(Need(IN_TRAINING * weights, "the model in training", _SMALLER_MODEL))
    if device.type != "cuda" and not machine.in_a_cluster():  # Otherwise each may be elsewhere.
        others = (config.learners - 1) * IN_TRAINING * weights
        needs.append(Need(others, "the other learners' models", "Lower `learners`"))
    if collects and not machine.in_a_cluster():
        copies = Need(config.workers * weights, "the collectors' models", "Lower `workers`")
        (needs if config.collector_device == "cpu" else on_device).append(copies)
    _require(needs, machine.memory(), "memory", "this machine has")
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        _require(on_device, total, "GPU memory", f"{device} has")


def _checkpoints(
    config: OffPolicyConfig, storage: Path, shards: int, weights: int, smaller: str
) -> list[tuple[Path, Need]]:
    """What is still to be written. A run that is continued has written some of it already."""
    steps = config.phase_end_steps()[-1]
    kept = min(config.keep_checkpoints, 1 + math.ceil(steps / config.checkpoint_every))
    models = kept * IN_A_CHECKPOINT * weights
    if config.name:
        shards -= _bytes_in(storage / config.name / "replay")
        models -= _bytes_in(storage / config.name / "checkpoints")
    elsewhere = "Set `storage` to another disk or a bucket, or lower"
    return [
        (storage, Need(max(0, shards), "replay's checkpoints", f"{elsewhere} {smaller}")),
        (storage, Need(max(0, models), "the model's checkpoints", f"{elsewhere} keep_checkpoints")),
    ]


def _check_disks(needs: Iterable[tuple[Path, Need]]) -> None:
    """Folders that are on one disk share its free space."""
    folders: dict[int, Path] = {}
    on_disk = defaultdict(list)
    for folder, need in needs:
        nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
        folders.setdefault(disk := nearest.stat().st_dev, nearest)
        on_disk[disk].append(need)
    for disk, folder in folders.items():
        usage = shutil.disk_usage(folder)
        if usage.total:  # Some file systems, such as a mounted bucket, report no size.
            _require(on_disk[disk], usage.free, "free disk", f"{folder} has")


def _require(needs: list[Need], have: int, kind: str, owner: str) -> None:
    if (total := sum(need.size for need in needs)) <= have:
        return
    needs = sorted((need for need in needs if need.size > total / 100), reverse=True)
    parts = ", ".join(f"{_gb(need.size)} for {need.purpose}" for need in needs)
    raise InputError(
        f"This run needs {_gb(total)} of {kind} ({parts}), and {owner} {_gb(have)}. "
        f"{needs[0].remedy}."
    )


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):  # An attempt that is still running may delete it.
            total += file.stat().st_size
    return total


def _gb(size: int) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
