"""One side of a race to a return, for `speed.py`: `races.py WHO CASE`.

For each line that it reads, it trains with the next seed, and prints the CPU seconds that took.
Imports and evaluations are left out. The line holds the seconds after which SAC gives up.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

PENDULUM = str(Path(__file__).with_name("pendulum.yaml"))


class Race(NamedTuple):
    env: str
    config: str
    goal: float  # the mean return of some fixed episodes
    episodes: int
    look_every: int  # steps
    first_look: int
    most_steps: int
    sac_repeat: int  # steps for which SAC holds an action
    first_seed: int


RACES = {
    "solve": Race("Pendulum-v1", PENDULUM, -200, 30, 200, 1600, 20_000, 1, 0),
    "walker": Race("dm_control/walker-walk-v0", "bmpc-small", 850, 5, 5000, 40_000, 10**6, 2, 1),
}


class Finished(Exception):
    pass


class Stopwatch:
    def __init__(self, race: Race, most_seconds: float = np.inf, wrappers: tuple = ()) -> None:
        self.envs = gym.make_vec(race.env, race.episodes, "sync", wrappers=wrappers)
        self.race, self.most_seconds = race, most_seconds
        self.spent, self.since = 0.0, time.process_time()

    def look(self, step: int, act: Callable, repeat: int) -> None:
        self.spent += time.process_time() - self.since
        total = self._play(act, repeat) if step >= self.race.first_look else -np.inf
        print(f"step {step}, {self.spent:.1f} s: return {total:.0f}", file=sys.stderr)
        if total >= self.race.goal or self.spent > self.most_seconds:
            raise Finished(self.spent)
        self.since = time.process_time()

    def _play(self, act: Callable, repeat: int) -> float:
        observation, state, total = self.envs.reset(seed=1000)[0], None, 0.0
        while True:
            action, state = act(observation, state)
            for _ in range(repeat):
                observation, reward, _, truncated, _ = self.envs.step(np.asarray(action))
                total += reward.mean()
                if truncated.all():
                    return total


class Repeated(gym.Wrapper):
    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action):
        *earlier, (observation, reward, *rest) = (self.env.step(action) for _ in range(self.repeat))
        return observation, reward + sum(each[1] for each in earlier), *rest


def ours(race: Race, seed: int, sac_seconds: float) -> None:
    import rlplatform
    from rlplatform.algorithms.tdmpc.experiment import TDMPC

    def evaluate(self: TDMPC, seed: int) -> dict[str, float]:
        watch.look(self.step, self.policy, self.policy.action_repeat)
        return {"eval/return": -1e9 - self.step}

    TDMPC.evaluate = evaluate
    import_module("rlplatform.launch.driver")
    import_module("rlplatform.runtime.executor")
    with tempfile.TemporaryDirectory() as storage:
        settings = {"runtime": "local", "tracking.uri": "off", "storage": storage, "seed": seed}
        settings |= {"env.id": race.env, "steps": race.most_steps, "eval_every": race.look_every}
        watch = Stopwatch(race)
        rlplatform.run(race.config, **settings)


def sb3(race: Race, seed: int, sac_seconds: float) -> None:
    from stable_baselines3 import SAC

    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of torch.
    flat = gym.wrappers.FlattenObservation
    watch, env = Stopwatch(race, sac_seconds, (flat,)), gym.make(race.env)
    env = Repeated(flat(env), race.sac_repeat)
    model = SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed, device="cpu")
    for step in range(race.look_every, race.most_steps + 1, race.look_every):
        model.learn(race.look_every // race.sac_repeat, reset_num_timesteps=False)
        watch.look(step, lambda seen, _: model.predict(seen, deterministic=True), race.sac_repeat)


def main(who: str, case: str) -> None:
    answers, race = os.fdopen(os.dup(1), "w", buffering=1), RACES[case]
    os.dup2(2, 1)
    torch.set_num_threads(1)
    if race.env.startswith("dm_control"):
        os.environ.setdefault("MUJOCO_GL", "disable")
        import_module("shimmy")
    print(json.dumps({"mode": "default"}), file=answers)
    for seed, sac_seconds in enumerate(sys.stdin, race.first_seed):
        try:
            {"ours": ours, "sb3": sb3}[who](race, seed, float(sac_seconds))
            sys.exit(f"{who} did not reach {race.goal} in {race.most_steps} steps.")
        except Finished as finished:
            print(finished.args[0], file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
