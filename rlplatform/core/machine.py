"""The cores and memory that this process may use, which Slurm or a container may limit."""

import os
from pathlib import Path

import psutil

# A container's limit on memory, in versions 2 and 1 of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    have = len(allowed) if allowed else os.cpu_count() or 1
    return min(have, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or have)


def memory() -> int:
    """Return the usable memory in bytes."""
    have = psutil.virtual_memory().total
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores()
    limits = [file.read_text().strip() for file in map(Path, _LIMIT_FILES) if file.is_file()]
    return min(have, megabytes * 2**20 or have, *(int(x) for x in limits if x.isdecimal()))


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0
