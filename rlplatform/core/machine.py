"""The cores and memory that this process may use, which Slurm or `taskset` may limit."""

import os

import psutil


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    have = len(allowed) if allowed else os.cpu_count() or 1
    return min(have, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or have)


def memory() -> int:
    """Return the usable memory in bytes."""
    have = psutil.virtual_memory().total
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores()
    return min(have, megabytes * 2**20 or have)


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0
