"""What `rlplatform report` says of runs: `python -m benchmarks.diagnosis [NAME ...]`.

Some runs are healthy, and some are broken on purpose. Each one's evaluations and settings are saved
for the tests, which check the report's rules against them without training. `cost` times the demo
with and without its diagnostics.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import rlplatform
from rlplatform.analysis.report import report
from rlplatform.experiment.changes import settings_of
from rlplatform.runs import folder
from rlplatform.runs.metrics import read_rows
from rlplatform.tdmpc import TDMPC, FOWMAgent

SAVED = Path(__file__).parents[1] / "tests/analysis/diagnosed"
QUIET = {"runtime": "local", "tracking.uri": "off"}
SHORT = {"steps": 2400, "warmup_steps": 400, "utd": 0.6, "eval_every": 400, "eval_episodes": 10}
PENDULUM = {"preset": "tdmpc-pendulum", "steps": 3200, "utd": 1.5, "eval_every": 400}
PENDULUM |= {"eval_episodes": 10, "batch_size": 64}
REACH = {"preset": "tdmpc", "env.id": "examples.reach:Reach-v0", **SHORT}
CARTPOLE = {
    "preset": "tdmpc-dmcontrol",
    "env.id": "dm_control/cartpole-swingup-v0",
    "steps": 16_000,
}
CARTPOLE |= {"env.action_repeat": 8, "warmup_steps": 4000, "eval_every": 3000, "eval_episodes": 2}
CARTPOLE |= {"batch_size": 64, "model.hidden": 64, "planner.samples": 56}


def wrapped(name: str, **kwargs) -> dict:
    return {"env.wrappers": [{"id": name, "kwargs": kwargs}]}


# For each run: the cause that the report has to name, and its config.
RUNS = {
    "pendulum": (None, PENDULUM),
    "reach": (None, REACH),
    "inverted-pendulum": (
        None,
        REACH | {"env.id": "InvertedPendulum-v5", "env.max_episode_steps": 100},
    ),
    "reacher": (None, REACH | {"env.id": "Reacher-v5"}),
    "cartpole": (None, CARTPOLE),
    "zero-reward": (
        "no_reward",
        REACH | wrapped("benchmarks.diagnosis:NoReward") | {"steps": 1600},
    ),
    "high-rate": ("learning_rate", PENDULUM | {"lr": 0.3}),
    "collapsed": ("collapsed_latents", PENDULUM | {"experiment": "benchmarks.diagnosis:TooSmooth"}),
    "hidden-goal": (
        "hidden_state",
        REACH | wrapped("FilterObservation", filter_keys=["position", "velocity"]),
    ),
    "unscaled": (
        "unscaled_observations",
        PENDULUM | wrapped("benchmarks.diagnosis:Millirad") | {"model.normalize_states": False},
    ),
}


class TooSmoothAgent(FOWMAgent):
    """A loss that keeps each latent near the one before, with a weight that is far too high."""

    def extra_losses(self, batch, latents):
        return {"smoothness": 1e6 * latents.diff(dim=0).square().mean()}


class TooSmooth(TDMPC):
    Agent = TooSmoothAgent


class NoReward(gym.RewardWrapper):
    def reward(self, reward):
        return 0.0


class Millirad(gym.ObservationWrapper):
    """The pendulum's speed in thousandths of a radian a second."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-8000, 8000, (3,))

    def observation(self, observation):
        return observation * np.float32([1, 1, 1000])


def diagnose(name: str, seed: int, storage: str) -> None:
    expected, config = RUNS[name]
    run = rlplatform.run(
        config, **QUIET, name=f"{name}-{seed}", storage=storage, seed=seed, eval_video=False
    )
    found = [each["cause"] for each in report(run.run, f"{run.run}.html")[0]["findings"]]
    store = folder.open_run(run)
    rows = [row for row in read_rows(store) if "eval/return" in row]
    returns = " ".join(f"{row['eval/return']:.4g}" for row in rows)
    print(f"{name}: expected {expected}, found {found}. Its returns were {returns}.", flush=True)
    settings = settings_of(folder.stored_config(store))
    saved = {"cause": expected, "seed": seed}
    saved["settings"] = {key: settings[key] for key in ("lr", "model.normalize_states")}
    rounded = [{k: float(f"{x:.4g}") for k, x in row.items() if _is_evidence(k, x)} for row in rows]
    SAVED.mkdir(exist_ok=True)
    (SAVED / f"{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in [saved, *rounded]))


def _is_evidence(name: str, value: object) -> bool:
    kinds = (
        "step",
        "eval/",
        "diagnostics/",
        "total/",
        "train/return",
        "train/max",
        "train/policy_grad",
    )
    return name.startswith(kinds) and isinstance(value, int | float)


def cost(storage: str) -> None:
    """Two runs on a shared machine differ by more than the diagnostics take, so those are timed."""
    from rlplatform.algorithms.tdmpc import experiment
    from rlplatform.rl.pool import CollectorPool

    spent = []

    def timed(function):
        def call(*arguments):
            began = time.process_time()
            result = function(*arguments)
            spent.append(time.process_time() - began)
            return result

        return call

    experiment.diagnose = timed(experiment.diagnose)
    CollectorPool.planner_gain = timed(CollectorPool.planner_gain)
    weights, seconds = [], []
    for on in (False, True):
        began = time.process_time()
        run = rlplatform.run("tdmpc-pendulum", **QUIET, storage=storage, diagnostics=on)
        seconds.append(time.process_time() - began)
        weights.append(rlplatform.load(run, "last").state_dict())
    same = all(torch.equal(x, weights[1][key]) for key, x in weights[0].items())
    print(
        f"The demo takes {seconds[0]:.1f} s without diagnostics and {seconds[1]:.1f} s with them. "
        f"They take {sum(spent):.2f} s, or {sum(spent) / seconds[1]:.1%}. Same weights: {same}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*RUNS, "cost"]))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--storage", help="keep the runs and their reports here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or RUNS:
            if name == "cost":
                cost(scratch)
            else:
                diagnose(name, arguments.seed, arguments.storage or scratch)


if __name__ == "__main__":
    main()
