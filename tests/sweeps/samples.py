"""A synthetic objective with a known optimum, as an experiment that costs nothing."""

import math
import os
import signal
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
    fault: str = setting("", "`raise`, `while marked`, `nan`, `die` or `die once`, halfway.")


class Hill(rlplatform.Experiment):
    """Its one weight gains `height(x)` a step, and the score is the gain for each step so far."""

    Config = Settings
    metric = rlplatform.Metric("eval/height", "max")

    def __init__(self, config, context):
        self.config, self.weight, self.step = config, 0.0, 0

    def advance(self, target):
        config, marker = self.config, Path(f"died-{self.config.name}")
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
            if config.fault == "die" or (config.fault == "die once" and not marker.exists()):
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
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


def hill(**settings):
    return {"name": "hill", "base": BASE, "space": {"x": [0.0, 0.3, 1.0]}} | settings


def advanced():
    return [tuple(line.split()[:2]) for line in Path("advanced.txt").read_text().splitlines()]
