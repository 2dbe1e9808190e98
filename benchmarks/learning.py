"""How well the presets learn: `python -m benchmarks.learning TASK [KEY=VALUE ...]`.

Trains one run for each seed, and scores its best checkpoint on 100 fresh episodes. On the reach
tasks it also gives the share of the gap from random actions to the scripted controller.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium as gym

from examples.reach import scripted
from rlplatform.experiment.request import resolve

TASKS = {
    "pendulum": "tdmpc-pendulum",
    "offline": "fowm-pendulum",
    "td3": "examples/td3.yaml",
    "reach": "examples/reach.yaml",
    "pixels": "examples/reach_pixels.yaml",
}


def command(*arguments: str) -> dict:
    words = [sys.executable, "-m", "rlplatform", *arguments, "--json"]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def reach_baselines(task: str, episodes: int = 2000) -> tuple[float, float]:
    """Both see the true state, whatever the agent sees."""
    settings = resolve(TASKS[task], {}).config.env
    env = gym.make("Reach-v0", settings.max_episode_steps, **settings.kwargs)
    env.action_space.seed(0)

    def mean_return(policy) -> float:
        total = 0.0
        for seed in range(episodes):
            observation, done = env.reset(seed=seed)[0], False
            while not done:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, done = total + float(reward), terminated or truncated
        return total / episodes

    at_random = mean_return(lambda observation: env.action_space.sample())
    return at_random, mean_return(lambda observation: scripted(observation, env.unwrapped.inertia))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    arguments = parser.parse_args()
    baselines = reach_baselines(arguments.task) if arguments.task in ("reach", "pixels") else None
    if baselines:
        print("random {:.2f}, scripted {:.2f}".format(*baselines))

    returns = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as storage:
            settings = [f"seed={seed}", f"storage={storage}", *arguments.overrides]
            began = time.monotonic()
            run = command("run", TASKS[arguments.task], *settings)
            seconds = time.monotonic() - began
            fresh = command("eval", run["run"], "--episodes", "100")
        returns.append(fresh["metrics"]["eval/return"])
        line = (
            f"seed {seed}: return {returns[-1]:.2f} from step {fresh['step']} of {run['step']}, "
            f"whose command took {seconds:.0f} s"
        )
        if baselines:
            closed = (returns[-1] - baselines[0]) / (baselines[1] - baselines[0])
            line += f", success {fresh['metrics']['eval/success']:.2f}, gap closed {closed:.1%}"
        print(line, flush=True)
    print(f"mean {statistics.fmean(returns):.2f}, worst {min(returns):.2f}")


if __name__ == "__main__":
    main()
