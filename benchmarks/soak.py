"""Kills the processes of runs on Ray at seeded random moments: `python -m benchmarks.soak`.

Small runs of TD-MPC, the classifier and the planner, each with two workers, lose their driver, a
collector, the replay actor or a rank to SIGKILL. A killed driver's command is repeated at once.
Each run is then compared, bit for bit, with a twin that was left alone.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import psutil

from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.classifier import samples as classifier
from tests.algorithms.diffusion import samples as diffusion
from tests.helpers import COMMAND, ROOT, assert_identical, rows

VICTIMS = {
    "tdmpc": ["driver", "Collector", "Replay"],
    "classifier": ["driver", "RayTrainWorker"],
    "planner": ["driver", "RayTrainWorker"],
}
KILLS_A_RUN = {"tdmpc": 12, "classifier": 6, "planner": 6}
STEPS_A_KILL = {"tdmpc": 300, "classifier": 150, "planner": 200}
STATES = {
    "tdmpc": ("policy", "agent"),
    "classifier": ("model", "trainer"),
    "planner": diffusion.STATES,
}


def settings_of(kind: str) -> dict:
    if kind == "tdmpc":
        return json.loads(subprocess.check_output([*COMMAND, *_TINY]))["config"]
    if kind == "planner":
        return diffusion.QUICK | {"preset": "diffusion", "eval_every": 100}
    Path("set").exists() or classifier.dataset()
    return classifier.QUICK | {"preset": "classifier-cnn", "eval_every": 100}


_TINY = ["run", str(ROOT / "tests/tiny.yaml"), "checkpoint_every=1", "--dry-run", "--json"]


class Run:
    def __init__(self, file: Path, name: str) -> None:
        self.command = [*COMMAND, "run", str(file), f"name={name}"]
        self.store = Store.open(f"runs/{name}")
        self.start()

    def start(self) -> None:
        with Path("stderr.txt").open("w") as errors:
            self.driver = psutil.Popen(self.command, stderr=errors)

    def is_going(self) -> bool:
        if (status := self.driver.poll()) not in (None, 0):
            sys.exit(f"{self.store.name} ended with {status}:\n{Path('stderr.txt').read_text()}")
        return status is None

    def unfinished_save(self) -> str | None:
        newest = checkpoint_manager.names(self.store)[:1]
        whole = not newest or self.store.exists(f"checkpoints/{newest[0]}/manifest.json")
        return None if whole else newest[0]

    def await_progress(self) -> None:
        """Two checkpoints on, whatever was killed before has been replaced."""
        for _ in range(2):
            before = checkpoint_manager.names(self.store)[:1]
            while self.is_going() and checkpoint_manager.names(self.store)[:1] == before:
                time.sleep(0.02)

    def strike(self, victim: str, moment: str, chance: random.Random) -> str | None:
        """The moment at which it really fell, or None if the run ended first."""
        if moment == "starting":  # It dies, and then dies again on its way back.
            time.sleep(chance.uniform(0, 8))
        else:
            self.await_progress()
            time.sleep(chance.uniform(0, 0.5))
        with suppress(psutil.NoSuchProcess):
            if targets := self.processes(victim):
                target = chance.choice(targets)
                while moment == "saving" and self.is_going() and not self.unfinished_save():
                    pass
                target.send_signal(signal.SIGSTOP)
                saving = self.unfinished_save()
                target.kill()
                if victim == "driver":
                    self.driver.wait()
                    self.start()
                return "starting" if moment == "starting" else "saving" if saving else "training"
        return None

    def processes(self, victim: str) -> list[psutil.Process]:
        if not self.is_going() or victim == "driver":
            return [self.driver] * self.is_going()
        found = []
        for each in self.driver.children(recursive=True):
            with suppress(psutil.Error):
                found += [each] * " ".join(each.cmdline()).startswith(f"ray::{victim}")
        return found

    def finish(self) -> None:
        while self.is_going():
            time.sleep(0.2)


def soak(kind: str, seed: int, kills: int, chance: random.Random) -> Counter:
    settings = settings_of(kind) | {"seed": seed, "runtime": "ray", "workers": 2}
    (file := Path(f"{kind}.yaml")).write_text(
        json.dumps(settings | {"steps": kills * STEPS_A_KILL[kind]})
    )
    victims = VICTIMS[kind] * kills
    victims = chance.sample(victims[:kills], kills)
    run, done, last = Run(file, f"{kind}-{seed}"), Counter(), None
    try:
        for victim in victims:
            moments = ["saving", "training", *["starting"] * (victim == last == "driver")]
            if moment := run.strike(victim, chance.choice(moments), chance):
                done[victim, moment] += 1
                print(f"{run.store.name}: {victim}, while {moment}", file=sys.stderr)
            last = victim
        run.finish()
    finally:
        with suppress(psutil.NoSuchProcess):
            run.driver.kill()
    (twin := Run(file, f"{kind}-{seed}-twin")).finish()
    ours, theirs = checkpoint_manager.last(run.store), checkpoint_manager.last(twin.store)
    for state in STATES[kind]:
        assert_identical(ours.read(state), theirs.read(state))
    assert rows(run.store.root) == rows(twin.store.root)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--only", choices=list(VICTIMS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, done, runs = random.Random(arguments.seed), Counter(), 0
    kinds = [arguments.only] if arguments.only else ["tdmpc", "classifier", "tdmpc", "planner"]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"RLPLATFORM_CACHE": f"{folder}/cache", "PYTHONPATH": str(ROOT)}
        for runs, kind in zip(count(1), cycle(kinds)):
            done += soak(kind, runs, min(KILLS_A_RUN[kind], arguments.kills - done.total()), chance)
            if done.total() >= arguments.kills:
                break
    by = [Counter(key[side] for key in done.elements()) for side in (0, 1)]
    print(json.dumps({"kills": by[0], "moments": by[1], "runs_equal_to_their_twins": runs}))


if __name__ == "__main__":
    main()
