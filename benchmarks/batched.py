"""How fast one core collects from EnvPool, with the demo's model: `python -m benchmarks.batched`.

planned    Steps a second with the planner on, in 64 environments and in one.
unplanned  Steps a second with the planner off, beside EnvPool alone making the very same steps.

The model is untrained, and nothing learns. Times are CPU seconds of all threads. The two sides of
a ratio take turns, and each figure is the median over those turns.
"""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from statistics import median
from typing import Any

from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.envs.factory import EnvFactory
from rlplatform.experiment.request import resolve
from rlplatform.rl.collection import ROUND_LENGTH
from rlplatform.rl.collector import Collector, Round

ENVS, TURNS = 64, 7


def collecting(task: str, envs: int, settings: dict[str, Any]) -> Callable[[], Round]:
    """Each call plays the collector's next round."""
    config = resolve("tdmpc-pendulum", {"env.id": f"envpool:{task}", **settings}).config
    factory, numbers = EnvFactory.resolve(config.env), count()
    make_policy = partial(TDMPC.make_policy, config, factory.check().spaces)
    collector = Collector([factory], make_policy, "cpu", 1)
    return lambda: collector.collect(0, next(numbers), "explore", envs, ROUND_LENGTH)


def rate(work: Callable[[], int]) -> float:
    began = time.process_time()
    return work() / (time.process_time() - began)


def compare(sides: dict[str, Callable[[], int]]) -> dict[str, Any]:
    """Each side returns the steps that it made. The first turn builds things, and is left out."""
    turns = [[rate(work) for work in sides.values()] for _ in range(1 + TURNS)][1:]
    ratios = [first / second for first, second in turns]
    rates = {name: round(median(turn[i] for turn in turns)) for i, name in enumerate(sides)}
    spread = [round(min(ratios), 2), round(max(ratios), 2)]
    return rates | {"ratio": round(median(ratios), 2), "range": spread}


def planned(task: str) -> dict[str, Any]:
    many, one = collecting(task, ENVS, {}), collecting(task, 1, {})
    return compare(
        {f"{ENVS}": lambda: many().steps, "1": lambda: sum(one().steps for _ in range(4))}
    )


def unplanned(task: str) -> dict[str, Any]:
    import envpool

    collect = collecting(task, ENVS, {"planner.enabled": False, "env.action_repeat": 1})
    (last,) = collect().position["simulations"]
    pool = envpool.make_gymnasium(task, num_envs=ENVS, num_threads=1, seed=last["seed"])
    pool.reset()

    def ours() -> int:
        nonlocal last
        (last,) = (played := collect()).position["simulations"]
        return played.steps

    def alone() -> int:
        for commands in last["sent"]:
            pool.step(commands)
        return ENVS * len(last["sent"])

    alone()
    return compare({"rlplatform": ours, "EnvPool alone": alone})


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for measure in (planned, unplanned):
        for task in ("Pendulum-v1", "WalkerWalk-v1"):
            print(measure.__name__, task, json.dumps(measure(task)), flush=True)


if __name__ == "__main__":
    main()
