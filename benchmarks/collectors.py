"""How fast steps are gathered from a slow environment: `python -m benchmarks.collectors`.

The environment sleeps 10 ms a step, and the planner is off. Each figure is the steps a second
between the first and the last row of training, so start-up is left out.
"""

import json
import tempfile

import rlplatform
from rlplatform.experiment.interface import Resources
from rlplatform.runtime.session import connected
from tests.helpers import rows

SETTINGS = {
    "env": {"id": "tests.envs.samples:Slow", "kwargs": {"radius": 0}, "max_episode_steps": 50},
    "planner.enabled": False,
    "warmup_steps": 0,
    "eval_episodes": 0,
    "log_every": 1,
    "device": "cpu",
    "tracking.uri": "off",
}


def rate(storage: str, workers: int, utd: float, asynchronous: bool) -> float:
    settings = {"workers": workers, "utd": utd, "asynchronous": asynchronous, "storage": storage}
    result = rlplatform.run("tdmpc", steps=1000 * workers, **SETTINGS, **settings)
    steady = [row for row in rows(result, timings=True) if row["step"] > 100 * workers]
    return (steady[-1]["step"] - steady[0]["step"]) / (steady[-1]["seconds"] - steady[0]["seconds"])


def main() -> None:
    found = {}
    with tempfile.TemporaryDirectory() as storage, connected(Resources(cpus=4), 1, "cpu"):
        for utd in (0, 0.25):
            rates = {
                "one": rate(storage, 1, utd, False),
                "four": rate(storage, 4, utd, False),
                "four, asynchronous": rate(storage, 4, utd, True),
            }
            found[f"utd={utd}"] = {
                name: {"steps_a_second": round(x), "ratio": round(x / rates["one"], 2)}
                for name, x in rates.items()
            }
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
