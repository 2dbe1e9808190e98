"""What the demo costs: `python -m benchmarks.demo`.

Runs it once on Ray and once in one process, and reports time, peak memory, the learner's waiting,
and whether the two end with equal weights.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import rlplatform
from tests.helpers import COMMAND, alive


def measure(runtime: str, storage: str) -> float:
    settings = [f"runtime={runtime}", f"name={runtime}", f"storage={storage}"]
    began, peak, family = time.monotonic(), 0, set()
    process = psutil.Popen(
        [*COMMAND, "run", "tdmpc-pendulum", *settings], stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            now = [process, *process.children(recursive=True)]
            family |= set(now)
            peak = max(peak, sum(each.memory_info().rss for each in now))
        time.sleep(0.25)
    seconds = time.monotonic() - began
    if process.returncode:
        sys.exit(f"The demo failed with runtime={runtime}.")

    run = Path(storage, runtime)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    wait, update = (
        statistics.fmean(row[key] for row in rows if key in row)
        for key in ("time/wait", "time/update")
    )
    print(
        f"{runtime}: {seconds:.0f} s, {peak / 1e9:.2f} GB (resident, summed over processes), "
        f"{len(list((run / 'metrics').iterdir()))} checkpoints, "
        f"{wait / (wait + update):.1%} of learning spent waiting for replay, "
        f"{len(alive(family))} processes left"
    )
    return seconds


def median_seconds(*arguments: str) -> float:
    times = []
    for _ in range(5):
        began = time.monotonic()
        subprocess.run([*COMMAND, *arguments], capture_output=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def main() -> None:
    print(f"--help: {median_seconds('--help'):.2f} s")
    print(f"an unknown key: {median_seconds('run', 'tdmpc-pendulum', 'stepz=1'):.2f} s")
    with tempfile.TemporaryDirectory() as storage:
        ratio = measure("ray", storage) / measure("local", storage)
        ray, local = (
            rlplatform.load(f"{storage}/{n}", "last").state_dict() for n in ("ray", "local")
        )
    print(
        f"ray / local time: {ratio:.2f}; equal weights: {all(ray[k].equal(local[k]) for k in ray)}"
    )


if __name__ == "__main__":
    main()
