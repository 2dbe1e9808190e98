"""Whether seeds and confirmation beat luck: `python -m benchmarks.luck [--repeats N]`.

The objective is synthetic: a run scores 1 − (x − 0.3)² plus Gaussian noise from its seed. The real
`SweepState` makes the decisions, and that formula replaces each run, so that there can be many.
"""

import argparse
import statistics

from rlplatform.storage.store import Store
from rlplatform.sweeps.definition import define
from rlplatform.sweeps.report import best_of
from rlplatform.sweeps.state import SegmentResult, SweepState
from tests.sweeps.samples import BASE, height, luck

NOISE = 0.3
# Each spends 60 runs.
PLANS = {
    "60 configurations × 1 seed": {"budget.trials": 60},
    "20 × 3 seeds": {"budget.trials": 60, "seeds": 3},
    "40 × 1, the top 4 × 4, the winner × 4": {
        "budget.trials": 40,
        "confirm": {"top": 4, "seeds": 4},
    },
    "20 × 2, the top 4 × 4, the winner × 4": {
        "budget.trials": 40,
        "seeds": 2,
        "confirm": {"top": 4, "seeds": 4},
    },
}


def one_sweep(plan: dict, repeat: int) -> tuple[float, float, int]:
    """The winner's true score, the one that is reported, and the runs that were spent."""
    sweep = {"base": BASE, "space": {"x": {"uniform": [-1, 1]}}, "metric.mode": "max"} | plan
    state = SweepState(define(sweep, {"search_seed": repeat}), [])
    while trial := state.next():
        x = state.params_of(trial)["x"]
        state.record(trial, SegmentResult("finished", 1, height(x) + NOISE * luck(x, trial.seed)))
    best = best_of(state, Store.open("."))
    reported = best["score"] if best["unbiased_score"] is None else best["unbiased_score"]
    return height(best["params"]["x"]), reported, len(state.trials)


def measure(plan: dict, repeats: int) -> dict[str, tuple[float, float]]:
    """Means and their standard errors."""
    sweeps = [one_sweep(plan, repeat) for repeat in range(repeats)]
    assert {runs for *_, runs in sweeps} == {60}
    columns = {
        "regret": [1 - true for true, _, _ in sweeps],
        "bias": [reported - true for true, reported, _ in sweeps],
    }
    return {
        k: (statistics.fmean(x), statistics.stdev(x) / repeats**0.5) for k, x in columns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    repeats = parser.parse_args().repeats
    for name, plan in PLANS.items():
        figures = (
            f"{k} {mean:.3f} ± {error:.3f}" for k, (mean, error) in measure(plan, repeats).items()
        )
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
