"""Return against the time of an action: `python -m benchmarks.budget RUN ...`.

Each run is loaded within each budget, on one thread. It then plays the same fresh episodes, one at
a time as a robot would, and every action is timed by the clock on the wall.
"""

import argparse
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import rlplatform
from rlplatform.core import machine
from rlplatform.envs.factory import EnvFactory

FIRST_SEED = 1_000_000
# The largest plan that a budget may choose. It is the size of the paper's.
LARGEST = {"iterations": 6, "samples": 488, "policy_samples": 24, "elites": 64}


def play(policy, episodes: int) -> tuple[float, np.ndarray]:
    """The mean return, and the milliseconds of each decision."""
    total, times = 0.0, []
    with closing(EnvFactory.resolve(policy.config.env).make()) as env:
        for seed in range(FIRST_SEED, FIRST_SEED + episodes):
            torch.manual_seed(seed)
            observation, done, step = env.reset(seed=seed)[0], False, 0
            policy.reset()
            while not done:
                began = time.perf_counter()
                action = policy.act(observation)
                if step % policy.action_repeat == 0:
                    times.append(1000 * (time.perf_counter() - began))
                observation, reward, terminated, truncated, _ = env.step(action)
                total, done, step = total + reward, terminated or truncated, step + 1
    return total / episodes, np.array(times)


def measure(run: str, budget: float, episodes: int) -> tuple[str, str, float, float]:
    """The task, the plan's size, the median milliseconds and the return."""
    policy = rlplatform.load(run, compile=False, planner=LARGEST | {"budget_ms": budget})
    score, times = play(policy, episodes)
    planner = policy.config.planner
    size = f"{planner.iterations} × {planner.samples}" if planner.enabled else "no plan"
    print(
        f"{run}, {budget:g} ms: {size}, return {score:.0f}, median {np.median(times):.2f} ms, "
        f"{np.mean(times <= budget):.2%} of {len(times)} in time",
        flush=True,
    )
    return policy.config.env.id, size, np.median(times), score


def plot(runs: list[list[tuple[str, str, float, float]]], out: Path) -> None:
    axes = Figure(figsize=(6, 3.6), dpi=110, layout="constrained").add_subplot()
    for index, points in enumerate(runs):
        tasks, sizes, times, scores = zip(*points, strict=True)
        axes.plot(times, scores, marker="o", label=tasks[0])
        style = {"textcoords": "offset points", "ha": "center", "size": 8, "color": f"C{index}"}
        for size, *point in zip(sizes, times, scores, strict=True):
            axes.annotate(size, point, (0, -14 if index % 2 else 7), **style)
    label = f"milliseconds for an action, on one core of an {machine.processor()}"
    axes.set(xlabel=label, ylabel="return")
    axes.margins(0.08, 0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    axes.figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--budgets", type=float, nargs="+", default=[8, 20, 50])
    parser.add_argument("--episodes", type=int, default=3)
    parser.add_argument("--out", default=Path(__file__).parents[1] / "docs/figures/budget.png")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    budgets, episodes = arguments.budgets, arguments.episodes
    plot([[measure(run, x, episodes) for x in budgets] for run in arguments.runs], arguments.out)


if __name__ == "__main__":
    main()
