"""A simulated arm in real time: `python -m benchmarks.realtime timing|faults FOLDER`.

`timing` measures how well the arm keeps 30 Hz while the learner trains and saves. `faults` kills a
run and breaks its bus at random moments. Both go by the arm's own log, not by the run's records.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

from rlplatform.data.formats.lerobot_appending import SavedEpisodes
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store

FPS, RESET_SECONDS = 30, 0.5
COMMAND = [sys.executable, "-m", "rlplatform"]


class Logged(gym.Wrapper):
    """It notes the time of each call. Its reset takes a while, and its cameras have noise."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log, self.fault = Path(log).open("a", buffering=1), Path(log).with_name("fault")  # noqa: SIM115
        shape = env.observation_space["top"].shape
        self.noise = np.random.default_rng(0).integers(0, 6, (7, *shape), np.uint8)
        self.steps = 0

    def reset(self, **arguments):
        self.note("reset")
        time.sleep(RESET_SECONDS)
        observation, info = self.env.reset(seed=random.SystemRandom().getrandbits(31))
        self.note("ready")
        return self.seen(observation), info

    def step(self, action):
        self.note("step")
        if self.fault.exists():
            self.fault.unlink()
            raise ConnectionError("The bus is down.")
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self.note("end", float(observation["ball"][0]))  # It tells the episodes apart.
        return self.seen(observation), reward, terminated, truncated, info

    def seen(self, observation):
        self.steps += 1
        noisy = {
            key: observation[key] // 2 + self.noise[self.steps % 7] for key in ("top", "wrist")
        }
        return observation | noisy

    def note(self, *event):
        print(json.dumps([time.time(), *event]), file=self.log)


def training(folder: Path, height: int, width: int, episode: int, *settings: str) -> list[str]:
    """The command of a run on the arm. Its demonstrations are recorded first."""
    env = ["env.id=examples.arm:Arm-v0", f"env.max_episode_steps={episode}"]
    env += [f"env.kwargs.height={height}", f"env.kwargs.width={width}"]
    if not (shown := folder / "demonstrations").exists():
        record = ["data", "record", "examples.arm:scripted", str(shown), "--episodes=3"]
        subprocess.run([*COMMAND, *record, *env], check=True)
    wrapper = {"id": "benchmarks.realtime:Logged", "kwargs": {"log": str(folder / "arm.log")}}
    env += [f"env.wrappers={json.dumps([wrapper])}", "env.position=angles", f"dataset.path={shown}"]
    return [*COMMAND, "run", "fowm-robot", f"storage={folder}", "name=live", *env, *settings]


def events(folder: Path) -> list[list]:
    log = folder / "arm.log"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def timing(folder: Path, seconds: float, settings: list[str]) -> None:
    budget = f"steps={round(seconds * FPS)}", "offline_steps=100", "checkpoint_seconds=20"
    command = training(folder, 480, 640, 150, *budget, "utd=0.5", *settings)
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    gaps: dict[str, list[float]] = {}
    for before, after in zip(log := events(folder), log[1:], strict=False):
        gaps.setdefault(f"{before[1]} {after[1]}", []).append(after[0] - before[0])
    periods = np.array(gaps["step step"]) * FPS
    waits = np.add(gaps["end reset"][:-1], gaps["ready step"][1:])  # The last reset ends the run.
    rows = [json.loads(x) for x in (folder / "live/metrics.jsonl").read_text().splitlines()]
    saves = (folder / "live/log.txt").read_text().count("Saved checkpoint")
    frames = SavedEpisodes(folder / "live/recording")
    stalled = np.concatenate([frames.columns(i)["control.stalled"] for i in range(len(frames))])
    print(
        f"{len(periods)} intervals: {np.mean(periods > 1.5):.2%} are late by half a period, the "
        f"mean is {periods.mean():.3f} periods, and the longest {periods.max():.2f}. The arm "
        f"waited for the policy in {stalled.mean():.2%} of the steps. Between episodes it waited "
        f"{np.median(waits) * FPS:.2f} periods beyond its reset, and {waits.max() * FPS:.2f} at "
        f"most. The learner made {rows[-1]['total/updates']} updates and {saves} checkpoints."
    )


def faults(folder: Path, count: int, seed: int, python: str | None) -> None:
    """A kill goes to the run, to the robot's process, or to both, as in a power cut."""
    settings = "offline_steps=20", "runtime=local", "tracking.uri=off", "checkpoint_seconds=3"
    command, draws = training(folder, 48, 64, 20, *settings, "utd=0.2"), random.Random(seed)
    kinds = [["bus", "run", "robot", "both"][number % 4] for number in range(count)]
    draws.shuffle(kinds)
    for kind in kinds:
        before = len(events(folder))
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, "steps=1000000"], **quiet) as run:
            while len(events(folder)) == before:
                assert run.poll() is None, f"The run has failed. See {folder}/live/log.txt."
                time.sleep(0.05)
            (robot,) = psutil.Process(run.pid).children()
            time.sleep(draws.uniform(0.5, 4))
            if kind == "bus":
                (folder / "fault").touch()
            for pid in {"run": [run.pid], "robot": [robot.pid], "both": [robot.pid, run.pid]}.get(
                kind, []
            ):
                os.kill(pid, signal.SIGKILL)
            killed = time.time()
        while robot.is_running() and robot.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
        ended = [event for event in events(folder)[before:] if event[1] == "end"]
        lost = [f"{killed - x[0]:.3f} s" for x in ended if x[2] not in recorded(folder)]
        print(f"{kind}: {len(ended)} episode(s) had ended. Those lost had ended this early: {lost}")

    kept = recorded(folder)
    subprocess.run([*command, f"steps={20 * len(kept)}"], check=True, stdin=subprocess.DEVNULL)
    last = checkpoint_manager.last(Store.open(folder / "live"))
    shards = [last.read_shard(key) for _, _, key in last.read("replay")["shards"]]
    learned = [x for each in shards for x in each["observation/state"][each["elapsed"] == 0, 3]]
    ended = [event[2] for event in events(folder) if event[1] == "end"]
    print(
        f"{len(ended)} episodes ended, {len(kept)} are recorded and {len(learned)} are in replay."
    )
    print(f"They are the same, in the same order: {ended == kept == [float(x) for x in learned]}.")
    if python:
        opening = ["-m", "benchmarks.lerobot_robot", "open", str(folder / "live/recording")]
        subprocess.run([python, *opening], check=True)


def recorded(folder: Path) -> list[float]:
    episodes = SavedEpisodes(folder / "live/recording")
    return [float(episodes.columns(i)["observation.ball"][0, 0]) for i in range(len(episodes))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["timing", "faults"])
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="a new folder")
    parser.add_argument("settings", nargs="*", help="for the run that is timed")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lerobot", metavar="PYTHON", help="to open the recording with")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    if arguments.what == "timing":
        timing(arguments.folder, arguments.seconds, arguments.settings)
    else:
        faults(arguments.folder, arguments.faults, arguments.seed, arguments.lerobot)


if __name__ == "__main__":
    main()
