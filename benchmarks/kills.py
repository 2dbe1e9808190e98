"""Kills a run at random moments: `python -m benchmarks.kills RUNTIME`.

A small TD-MPC run that saves after every episode, with tracking on, is sent SIGKILL and repeated
at once until it finishes. Its weights and metrics are then compared with an uninterrupted twin's.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rlplatform
from tests.helpers import COMMAND, TINY, assert_same_run, checkpoints, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["ray", "local"])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    moments = random.Random(arguments.seed)

    with tempfile.TemporaryDirectory() as storage:
        run = Path(storage, "tiny")
        command = [*COMMAND, "run", TINY, f"runtime={arguments.runtime}", f"storage={storage}"]
        command += [f"steps={arguments.steps}", "checkpoint_every=1", "tracking.uri=null"]
        kills = 0
        while True:
            before = checkpoints(run)
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            if moments.random() < 0.25:  # somewhere in start-up
                time.sleep(moments.uniform(0, 8))
            else:
                while process.poll() is None and checkpoints(run) == before:
                    time.sleep(0.002)
                time.sleep(moments.choice([0, moments.uniform(0, 5)]))  # 0 is inside a save.
            process.kill()
            if process.wait() >= 0:
                break
            kills += 1
        if process.returncode:
            sys.exit(f"A repeat ended with status {process.returncode}.")
        twin = {"storage": storage, "name": "twin", "steps": arguments.steps}
        assert_same_run(run, rlplatform.run(TINY, **twin))
        steps = [row["step"] for row in rows(run)]
        assert steps == sorted(set(steps))
    print(f"{arguments.runtime}: {kills} kills; weights and metrics equal the twin's")


if __name__ == "__main__":
    main()
