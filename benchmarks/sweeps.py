"""What a sweep costs: `python -m benchmarks.sweeps overhead|scale`.

overhead  Four runs of about a minute, as a sweep and as commands, both two at a time.
scale     Sweeps of 50, 100 and 200 trivial trials, and `ls` on the last.
"""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers import COMMAND

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def measure(*words: str) -> tuple[float, float, float]:
    """Seconds, and the peak resident megabytes of its own process and of all together."""
    began, own, total = time.monotonic(), 0, 0
    with psutil.Popen([*COMMAND, *words], **QUIET) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [p.memory_info().rss for p in (process, *process.children(recursive=True))]
                own, total = max(own, sizes[0]), max(total, sum(sizes))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
    assert not process.returncode, words
    return time.monotonic() - began, own / 1e6, total / 1e6


def overhead(folder: Path, steps: int) -> None:
    """By hand, each run is in its fastest form: with no Ray at all."""
    rates = [1e-3, 2e-3, 3e-3, 4e-3]
    settings = [f"steps={steps}", "runtime=local", f"storage={folder}"]
    sweep = {"base": "diffusion", "space": {"lr": rates}, "budget": {"concurrency": 2}}
    (file := folder / "sweep.yaml").write_text(json.dumps(sweep))
    began = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        each = list(
            pool.map(lambda lr: measure("run", "diffusion", f"lr={lr}", *settings)[0], rates)
        )
    by_hand, swept = time.monotonic() - began, measure("tune", str(file), *settings)[0]
    print(
        f"runs of {sum(each) / len(each):.0f} s: by hand {by_hand:.0f} s, as a sweep "
        f"{swept:.0f} s, {swept / by_hand:.2f} times as long"
    )


def scale(folder: Path) -> None:
    base = {"experiment": "examples.regression:Regression", "runtime": "local", "steps": 1}
    sweep = {"base": base, "space": {"lr": {"log_uniform": [1e-4, 1e-1]}}}
    (file := folder / "sweep.yaml").write_text(json.dumps(sweep))
    for trials in (50, 100, 200):
        storage = folder / str(trials)
        seconds, own, total = measure(
            "tune", str(file), f"budget.trials={trials}", f"storage={storage}"
        )
        print(
            f"{trials} trials: {seconds:.0f} s, {own:.0f} MB in the driver, {total:.0f} MB in all",
            flush=True,
        )
    for what, place in (("the storage", storage), ("the sweep", storage / "sweep")):
        began = time.monotonic()
        subprocess.run([*COMMAND, "ls", str(place)], check=True, **QUIET)
        print(f"ls of {what}: {time.monotonic() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["overhead", "scale"])
    parser.add_argument("--steps", type=int, default=3000, help="of a run, for `overhead`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "overhead":
            overhead(Path(folder), arguments.steps)
        else:
            scale(Path(folder))


if __name__ == "__main__":
    main()
