"""What a person's corrections are worth: `python -m benchmarks.corrections FOLDER`.

The task is gym-hil's simulated Franka, and a script stands in for the person. Both methods start
from the same demonstrations, and are scored with nobody helping. The runs stay in FOLDER.
"""

import argparse
import time
from pathlib import Path

import rlplatform
from rlplatform.core.stopping import Stop
from rlplatform.launch.evaluation import evaluate
from rlplatform.record import recording, sources

ENV = {"env.id": "benchmarks.franka:make", "env.max_episode_steps": 50, "env.fps": 10}
SETTINGS = {"runtime": "local", "device": "cpu", "tracking.uri": "off", "eval_episodes": 0}
SETTINGS |= {"eval_video": False, "offline_steps": 500, "discount": 0.9, "env.exclusive": True}
SETTINGS |= {"loss.policy": 1, "planner.enabled": False}
DEMONSTRATIONS, GOAL, EPISODES, EVERY = 2, 0.9, 40, 250
BUDGETS = {"corrected": 1500, "alone": 3000}


def demonstrations(folder: Path, seed: int) -> str:
    if not (dataset := folder.absolute() / f"demonstrations-{seed}").exists():
        script = sources.untrained_source("benchmarks.franka:scripted", None, ENV | {"seed": seed})
        recording.record(script, dataset, DEMONSTRATIONS, 0, None, Stop())
    return str(dataset)


def measure(folder: Path, method: str, seed: int, budget: int) -> str:
    """It trains until an evaluation reaches the goal, or the budget is spent."""
    settings = ENV | SETTINGS | {"storage": folder, "name": f"{method}-{seed}", "seed": seed}
    settings |= {"env.kwargs.operator": method == "corrected"}
    settings |= {"dataset.path": demonstrations(folder, seed)}
    began, curve = time.process_time(), {}
    for steps in range(EVERY, budget + 1, EVERY):
        run = rlplatform.run("fowm", steps=steps, **settings)
        alone = {"env.kwargs.operator": False, "eval_episodes": EPISODES, "seed": seed + steps}
        taken = run.step - SETTINGS["offline_steps"]
        curve[taken] = evaluate(run, alone).metrics["eval/success"]
        if curve[taken] >= GOAL:
            break
    needed = taken if curve[taken] >= GOAL else f"more than {taken}"
    listed = ", ".join(f"{rate:.0%} at {steps}" for steps, rate in curve.items())
    seconds = time.process_time() - began
    return f"{method}, seed {seed}: {needed} steps, in {seconds:.0f} CPU seconds. {listed}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--methods", choices=BUDGETS, nargs="+", default=list(BUDGETS))
    arguments = parser.parse_args()
    for method in arguments.methods:
        for seed in arguments.seeds:
            print(measure(arguments.folder, method, seed, BUDGETS[method]), flush=True)


if __name__ == "__main__":
    main()
