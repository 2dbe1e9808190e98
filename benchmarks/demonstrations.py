"""What five demonstrations are worth to TD-MPC: `python -m benchmarks.demonstrations FOLDER`.

The task, examples/doorway.py, is synthetic, and a script gives the demonstrations. Each seed has
five of its own. The runs stay in FOLDER, so repeating the command continues them.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import rlplatform
from rlplatform.core.stopping import Stop
from rlplatform.launch.evaluation import evaluate
from rlplatform.record import recording, sources

CONFIG, ENV = "examples/doorway.yaml", "examples.doorway:Doorway-v0"
DEMONSTRATIONS, GOAL, FRESH_EPISODES = 5, 0.8, 100
COMMON = {"runtime": "local", "device": "cpu", "tracking.uri": "off", "eval_video": False}
METHODS: dict[str, dict[str, Any]] = {
    "modem": {"offline_steps": 500, "steps": 1750},
    "scratch": {"offline_steps": 0, "steps": 3750, "dataset.path": None},
    "cloning": {"offline_steps": 2250, "steps": 0},  # as many updates as `modem` makes in all
}


def demonstrations(folder: Path, seed: int) -> str:
    dataset = folder.absolute() / f"demonstrations-{seed}"
    if not dataset.exists():
        settings = {"env.id": ENV, "seed": seed}
        script = sources.untrained_source("examples.doorway:scripted", None, settings)
        recording.record(script, dataset, DEMONSTRATIONS, 0, None, Stop())
    return str(dataset)


def successes(run: Path, offline_steps: int) -> dict[int, float]:
    """Each evaluation's rate of success, by the steps taken in the environment until then."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    scored = (row for row in rows if "eval/success" in row and row["step"] >= offline_steps)
    return {row["step"] - offline_steps: row["eval/success"] for row in scored}


def measure(folder: Path, method: str, seed: int) -> str:
    settings = {"dataset.path": demonstrations(folder, seed)} | METHODS[method] | COMMON
    began = time.process_time()
    run = rlplatform.run(CONFIG, storage=folder, name=f"{method}-{seed}", seed=seed, **settings)
    seconds = time.process_time() - began
    curve = successes(Path(run), settings["offline_steps"])
    reached = min((steps for steps, rate in curve.items() if rate >= GOAL), default=None)
    needed = f"more than {max(curve)}" if reached is None else reached
    speed = f" It needs {needed} steps to reach {GOAL:.0%}." if settings["steps"] else ""
    fresh = evaluate(run, {"eval_episodes": FRESH_EPISODES}).metrics["eval/success"]
    listed = ", ".join(f"{rate:.0%} at {steps}" for steps, rate in curve.items())
    return (
        f"{method}, seed {seed}: the best checkpoint succeeds in {fresh:.0%} of fresh episodes."
        f"{speed} The run took {seconds:.0f} CPU seconds. Evaluations: {listed}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    arguments = parser.parse_args()
    for method in arguments.methods:
        for seed in arguments.seeds:
            print(measure(arguments.folder, method, seed), flush=True)


if __name__ == "__main__":
    main()
