"""Memory over a run ten times the demo's length: `python -m benchmarks.memory`.

Replay is full after the first tenth. For each process, this compares the median resident memory
over the last fifth of the steps with that over the second fifth.
"""

import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from rlplatform.runs.metrics import read_rows
from rlplatform.storage.store import Store
from tests.helpers import COMMAND

STEPS = 40_000
ROLES = {"ray::Collector": "collector", "ray::Replay": "replay", "runs.mirroring": "MLflow mirror"}


def role_of(process: psutil.Process) -> str:
    title = " ".join(process.cmdline())
    return next((role for mark, role in ROLES.items() if mark in title), "Ray's own")


def main() -> None:
    seen: dict[str, list[tuple[int, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as storage:
        command = [*COMMAND, "run", "tdmpc-pendulum", "name=long", f"storage={storage}"]
        command += [f"steps={STEPS}", "replay.capacity=1000"]
        driver, run = psutil.Popen(command, stderr=subprocess.DEVNULL), Store.open(storage) / "long"
        while driver.poll() is None:
            with suppress(psutil.Error, IndexError):
                step, now = read_rows(run)[-1]["step"], defaultdict(float)
                now["learner"] = driver.memory_info().rss / 1e6
                for each in driver.children(recursive=True):
                    now[role_of(each)] += each.memory_info().rss / 1e6
                shards = Path(run.path("replay")).glob("*.safetensors")
                with suppress(OSError):
                    now["shards on disk"] = sum(file.stat().st_size for file in shards) / 1e6
                for role, megabytes in now.items():
                    seen[role].append((step, megabytes))
            time.sleep(3)
        assert driver.returncode == 0
    for role, samples in seen.items():
        early, late = (
            statistics.median(x for step, x in samples if fifth <= 5 * step / STEPS < fifth + 1)
            for fifth in (1, 4)
        )
        figures = {"early_mb": early, "late_mb": late, "ratio": late / early}
        print(json.dumps({"process": role} | {k: round(x, 3) for k, x in figures.items()}))


if __name__ == "__main__":
    main()
