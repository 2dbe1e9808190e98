"""The cores and memory that this process may use, which Slurm or a container may limit."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# A container's limit on memory, in versions 2 and 1 of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_GROUPS_FILE = "/proc/self/cgroup"


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    have = len(allowed) if allowed else os.cpu_count() or 1
    return min(have, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or have)


def memory() -> int:
    """Return the usable memory in bytes."""
    have = psutil.virtual_memory().total
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores()
    limits = [file.read_text().strip() for file in _limit_files() if file.is_file()]
    return min(have, megabytes * 2**20 or have, *(int(x) for x in limits if x.isdecimal()))


def processor() -> str:
    """The processor's model, or its architecture where the system does not say."""
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.is_file() else None
    return model[1] if model else platform.machine()


def is_in_memory(folder: Path) -> bool:
    """Whether files in this folder would take memory, as in /dev/shm and on some systems /tmp."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), None)
    return kind in ("tmpfs", "ramfs", "devtmpfs")


def in_a_cluster() -> bool:
    """Whether there is a Ray to join, so that a run may use other machines than this one."""
    connected = (ray := sys.modules.get("ray")) and ray.is_initialized()
    return bool(connected) or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _limit_files() -> Iterator[Path]:
    """Those of this process's own control group, and of each group above it."""
    listing = Path(_GROUPS_FILE)
    lines = listing.read_text().splitlines() if listing.is_file() else []
    groups = {
        controller: Path(group.lstrip("/"))
        for _, controllers, group in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    for controller, file in zip(("", "memory"), map(Path, _LIMIT_FILES), strict=True):
        own = groups.get(controller, Path())
        yield from (file.parent / group / file.name for group in (own, *own.parents))


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0
