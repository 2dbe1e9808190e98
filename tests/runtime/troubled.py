"""An environment and an experiment that get into the trouble that the file `trouble` names."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import rlplatform
from examples.reach import Reach
from examples.regression import Regression
from rlplatform.core.seeding import derive_seed

# Each episode has 10 steps, unless it is in trouble.
TROUBLED = {"env.id": "tests.runtime.troubled:Troubled", "env.max_episode_steps": 10**9}
TROUBLED |= {"steps": 80, "eval_every": 60, "checkpoint_every": 1000, "eval_episodes": 1}
EVALUATION = derive_seed(derive_seed(0, "evaluation"), 0)  # the seed of an evaluation's episode


def episode(number):
    return derive_seed(0, "episode", number)


def cause(trouble, where):
    """`where` is an episode's seed, `any` episode, or a step of the experiment."""
    Path("trouble").write_text(f"{trouble} {where}")


def trouble_at(*places):
    trouble, where = Path("trouble").read_text().split() if Path("trouble").exists() else ("", "")
    return trouble if where in map(str, places) else None


def get_into(trouble):
    if trouble == "exit":
        sys.exit(0)
    if trouble == "vanish":
        os._exit(0)
    errors = {"raise": ZeroDivisionError, "cancel": asyncio.CancelledError}
    errors |= {"interrupt": KeyboardInterrupt, "pipe": BrokenPipeError}
    if trouble in errors:
        raise errors[trouble]("the motor is on fire")
    if trouble:
        Path("in-trouble").touch()
        time.sleep(1000 if trouble == "stuck" else 0.02)


class Troubled(Reach):
    def __init__(self, radius=None):
        super().__init__(radius=0)

    def reset(self, *, seed=None, options=None):
        self.count, self.trouble = 0, trouble_at(seed, "any")
        if self.trouble == "endless":
            end_two_children()
        return super().reset(seed=seed)

    def step(self, action):
        self.count += 1
        get_into(self.trouble)
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.count == 10 and not self.trouble, info

    def close(self):
        if getattr(self, "trouble", None):
            Path("closed").touch()


def end_two_children():
    """As an environment ends its simulator. Their exit statuses go in the file `children`."""
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()
    forked = fork.Process(target=lambda: (ready.set(), time.sleep(20)))
    forked.start()
    ready.wait()
    started = subprocess.Popen(["sleep", "20"])
    for child in (forked, started):
        child.terminate()
    forked.join()
    Path("children").write_text(f"{forked.exitcode} {started.wait()}")


class TroubledSine(Regression):
    """Its trouble comes in the middle of an update, when only the weights have changed."""

    def advance(self, target):
        if trouble := trouble_at(self.step):
            self.model[0].bias.data += float("nan") if trouble == "nan" else 1e-3
            get_into(trouble)
        return super().advance(target)


class SineOnRanks(Regression):
    """From the step of its trouble on, it takes its time."""

    @classmethod
    def resources(cls, config):
        return rlplatform.Resources(ranks=config.workers)

    def advance(self, target):
        get_into(trouble_at(*range(self.step + 1)))
        return super().advance(target)
