"""A synthetic objective with a known optimum, as an experiment that costs nothing."""

import math
import os
import time
from pathlib import Path
from random import Random

import torch

import rlplatform
from rlplatform import setting

BASE = {"experiment": "tests.sweeps.samples:Hill", "runtime": "local", "device": "cpu"}
BASE |= {"steps": 9, "eval_every": 1, "log_every": 1, "checkpoint_every": 1, "tracking.uri": "off"}


def height(x):
    return 1 - (x - 0.3) ** 2


def luck(x, seed):
    return Random(f"{x}/{seed}").gauss()


class Settings(rlplatform.Config):
    x: float = setting(0.0, "Best at 0.3.", resume="tunable", ge=-10, le=10)
    width: int = setting(1, "Changes nothing.", ge=1)
    scale: float = setting(1.0, "Multiplies the score.")
    noise: float = setting(0.0, "Of a seed's luck.")
    pause: float = setting(0.0, "Seconds a step.", resume="operational")
    fault: str = setting("", "What goes wrong halfway: `raise`, `while marked` or `nan`.")


class Hill(rlplatform.Experiment):
    """Its one weight gains `height(x)` a step, and the score is the gain for each step so far."""

    Config = Settings
    metric = rlplatform.Metric("eval/height", "max")

    def __init__(self, config, context):
        self.config, self.weight, self.step = config, 0.0, 0

    def advance(self, target):
        config = self.config
        with Path("advanced.txt").open("a") as file:
            file.write(f"{config.name} {self.step} {os.environ.get('CUDA_VISIBLE_DEVICES')}\n")
        time.sleep(config.pause)
        while Path("hold").exists():
            time.sleep(0.05)
        if self.step == config.steps // 2:
            if config.fault == "raise" or (
                config.fault == "while marked" and Path("mark").exists()
            ):
                raise ZeroDivisionError("halfway")
            self.weight += math.nan if config.fault == "nan" else 0
        self.weight, self.step = self.weight + height(config.x), self.step + 1
        return self.step, {}

    def evaluate(self, seed):
        config = self.config
        mean = (
            self.weight / self.step + config.noise * luck(config.x, config.seed)
            if self.step
            else -99
        )
        return {"eval/height": config.scale * mean, "eval/weight": self.weight}

    def save(self, checkpoint):
        checkpoint.write("weight", self.weight)

    def load(self, checkpoint):
        self.weight, self.step = checkpoint.read("weight"), checkpoint.step

    @classmethod
    def predictor(cls, config, checkpoint):
        return torch.nn.Identity(), (torch.zeros(2, 1),)


class DistributedHill(Hill):
    @classmethod
    def resources(cls, config):
        return rlplatform.Resources(ranks=config.workers)


class PickyHill(Hill):
    """Its `check` refuses some values."""

    @classmethod
    def check(cls, config):
        if config.width > 8:
            raise rlplatform.InputError(f"width is {config.width}. Use 8 or less.")
        if config.fault == "unknown":
            raise rlplatform.InputError("There is no such fault.")


def hill(**settings):
    return {"name": "hill", "base": BASE, "space": {"x": [0.0, 0.3, 1.0]}} | settings


def advanced():
    """The name of the run and its step, for each call of `advance` so far."""
    file = Path("advanced.txt")
    lines = file.read_text().splitlines() if file.exists() else []
    return [tuple(line.split()[:2]) for line in lines]


def ends(result):
    return [(trial["status"], trial["step"]) for trial in result.trials]
