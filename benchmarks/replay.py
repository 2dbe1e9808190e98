"""How replay scales: `python -m benchmarks.replay draws` and `python -m benchmarks.replay capped`.

`draws` times replay's calls at ten thousand rows and at ten million, on synthetic states of the
walker's size. It needs 3 GB of memory.

`capped` trains TD-MPC on synthetic pictures, in a control group whose memory is a quarter of the
replay's size, and then resumes the run there. It needs Linux, the right to make a control group
below its own, and free disk of nine times the cap.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rlplatform.rl.priorities import scan
from rlplatform.rl.replay import Episode, Replay
from rlplatform.runs.metrics import read_rows
from rlplatform.storage.store import Store

STATE, ACTION, HORIZON, BATCH, CHUNK = 24, 6, 3, 256, 16
SIDE, LENGTH = 84, 250  # of the pictures, and of their episodes
SHOWN = ("step", "total/updates", "total/skipped_updates", "time/update", "time/wait")


def filled(rows: int) -> Replay:
    """A ring that has gone round, with priorities that span several orders of magnitude."""
    random, replay = np.random.default_rng(0), Replay(rows, HORIZON, 0.6, 0.4)
    state = random.standard_normal((501, STATE), np.float32)
    episode = Episode({"state": state}, state[1:, :ACTION], state[1:, 0], False)
    while replay.end < 1.05 * rows:
        replay.add([episode] * min(200, rows // 5000))
    held = np.arange(replay.first, replay.end)
    replay.write({"priority": (held, random.lognormal(0, 2, rows))})
    return replay


def calls(replay: Replay) -> dict[str, Callable[[int], object]]:
    """Each takes a seed, so that no call finds its rows in the processor's cache by repetition."""
    state = np.zeros((2, STATE), np.float32)
    one = {"state": state}, state[1:, :ACTION], state[1:, 0], False
    pieces = [Episode(*one, number=number, ended=False) for number in range(1024)]

    def write(seed: int) -> None:
        random = np.random.default_rng(seed)
        rows = random.integers(replay.first, replay.end, CHUNK * BATCH)
        replay.write({"priority": (rows, random.lognormal(0, 2, len(rows)))})

    return {
        f"sample {CHUNK} batches, as the learner does": lambda n: replay.sample(n, CHUNK, BATCH),
        "sample one batch": lambda seed: replay.sample(seed, 1, BATCH),
        f"write the priorities of {CHUNK} batches": write,
        "add 1,024 pieces of one decision": lambda _: replay.add(pieces),
    }


def milliseconds(call: Callable[[int], object], seeds: range) -> float:
    began = time.process_time()
    for seed in seeds:
        call(seed)
    return 1e3 * (time.process_time() - began) / len(seeds)


def draws() -> None:
    """The two sizes take turns, so that other load on the machine slows both alike."""
    replays = filled(10_000), filled(10_000_000)
    parts, uniform = [replays[1]._collected()], np.random.default_rng(0).random((CHUNK, BATCH))
    scanning = milliseconds(lambda _: scan(parts, uniform), range(1))
    print(json.dumps({"call": "scan every row", "ms_at_ten_million": round(scanning)}))
    small, large = map(calls, replays)
    for name in small:
        turns = [
            [milliseconds(each[name], range(20 * turn, 20 * turn + 20)) for each in (small, large)]
            for turn in range(15)
        ]
        few, many = np.median(turns, axis=0)
        ratio = statistics.median(many / few for few, many in turns)
        figures = {"ms_at_ten_thousand": few, "ms_at_ten_million": many, "ratio": ratio}
        print(json.dumps({"call": name} | {key: round(x, 2) for key, x in figures.items()}))


class Static(gym.Env[np.ndarray, np.ndarray]):
    """Pictures of noise, which cost almost nothing to simulate."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._picture = self.np_random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        return self._picture, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self._picture = self._picture + 1
        return self._picture, -float(np.abs(action).sum()), False, False, {}


@contextmanager
def control_group(cap: int) -> Iterator[tuple[Path, Path]]:
    """A new group below this process's own, and the file that shows its peak use of memory."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controller: path for _, controller, path in lines}
    if "memory" in own:  # version 1
        parent = f"/sys/fs/cgroup/memory{own['memory']}"
        limit, peak, swap = "limit_in_bytes", "max_usage_in_bytes", "swappiness"
    else:
        parent, limit, peak, swap = f"/sys/fs/cgroup{own['']}", "max", "peak", "swap.max"
    group = Path(parent, f"rlplatform-benchmark-{os.getpid()}")
    group.mkdir()
    try:
        (group / f"memory.{limit}").write_text(str(cap))
        (group / f"memory.{swap}").write_text("0")
        yield group / "cgroup.procs", group / f"memory.{peak}"
    finally:
        group.rmdir()


def capped(cap: int, folder: str | None) -> None:
    """No setting of replay's is given but its capacity, so it finds the cap for itself."""
    rows = math.ceil(4 * cap / (3 * SIDE**2) / LENGTH) * LENGTH
    with tempfile.TemporaryDirectory(dir=folder) as root, control_group(cap) as (members, peak):
        settings = {
            "env.id": "benchmarks.replay:Static",
            "env.max_episode_steps": LENGTH,
            "model.image_size": SIDE,
            "replay.capacity": rows,
            "warmup_steps": rows,  # Every update then draws from a full replay.
            "utd": 0.0005,
            "batch_size": 32,
            "checkpoint_every": rows // 2,
            "log_every": rows // 10,
            "eval_episodes": 0,
            "planner.iterations": 1,
            "planner.samples": 16,
            "planner.elites": 4,
            "name": "capped",
            "storage": root,
            "runtime": "local",
            "device": "cpu",
            "tracking.uri": "off",
        }
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]
        command = [*join, sys.executable, "-m", "rlplatform", "run", "tdmpc"]
        command += [f"{key}={value}" for key, value in settings.items()]
        for stage, steps in (("train", rows + LENGTH), ("resume", rows + 20 * LENGTH)):
            began, variables = time.perf_counter(), os.environ | {"RLPLATFORM_CACHE": root}
            subprocess.run([*command, f"steps={steps}"], env=variables, stdout=2, check=True)
            logged = read_rows(Store.open(root) / "capped")
            last = {key: value for row in logged for key, value in row.items()}
            figures = {
                "cap_gb": cap / 1e9,
                "pictures_gb": rows * 3 * SIDE**2 / 1e9,
                "peak_gb_with_page_cache": int(peak.read_text()) / 1e9,
                "seconds": time.perf_counter() - began,
                **{key: last[key] for key in SHOWN if key in last},
            }
            rounded = {key: round(x, 3) for key, x in figures.items()}
            print(json.dumps({"stage": stage} | rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["draws", "capped"])
    parser.add_argument("--cap-gb", type=float, default=1.0)
    parser.add_argument("--folder", help="a folder on a disk, if the temporary one is in memory")
    arguments = parser.parse_args()
    if arguments.part == "draws":
        draws()
    else:
        capped(round(arguments.cap_gb * 1e9), arguments.folder)


if __name__ == "__main__":
    main()
