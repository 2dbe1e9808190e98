"""One side of an imitation row of `speed.py`: `imitators.py WHO CASE DATASET BATCH`.

Each side runs its own training command, which is paused after every step until a line is read. A
step's time is all the CPU time of the process since the step before, so it includes loading.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.metadata import version
from pathlib import Path

import torch

WARM_UP = 2  # steps. The first makes the optimiser's state.


def taking_turns(step: Callable, about: dict) -> Callable:
    """Everything between two calls of `step` is timed with the second."""
    steps, since = 0, 0.0

    @wraps(step)
    def timed(*arguments, **options):
        nonlocal steps, since
        result = step(*arguments, **options)
        steps, now = steps + 1, time.process_time()
        if steps >= WARM_UP:
            print(json.dumps(now - since if steps > WARM_UP else about), file=answers)
            if not sys.stdin.readline():
                raise Finished
        since = now
        return result

    return timed


class Finished(BaseException):
    """It passes both trainers' handlers, so nothing is saved."""


def ours(case: str, dataset: str, batch: int, folder: Path, about: dict) -> None:
    from transformers import ResNetConfig, ResNetModel

    import rlplatform
    from rlplatform.algorithms.imitation import experiment

    open_data = experiment.open_training_data

    def timed_opening(*arguments):
        began = time.process_time()
        data = open_data(*arguments)
        about["caching_seconds"] = about.get("caching_seconds", 0) + time.process_time() - began
        return data

    experiment.open_training_data = timed_opening
    experiment.Imitation.advance = taking_turns(experiment.Imitation.advance, about)
    resnet = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    ResNetModel(resnet).save_pretrained(folder / "resnet")
    os.environ["RLPLATFORM_CACHE"] = str(folder / "cache")
    settings = {"runtime": "local", "tracking.uri": "off", "storage": str(folder / "runs")}
    settings |= {"dataset.path": dataset, "batch_size": batch, "device": "cpu", "threads": 1}
    settings["dataset.holdout"] = 0
    settings |= {"model.backbone": str(folder / "resnet"), "model.image_size": None}
    rlplatform.run({"act": "act", "diffusion": "diffusion-policy"}[case], **settings)


def lerobot(case: str, dataset: str, batch: int, folder: Path, about: dict) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    from lerobot.scripts import lerobot_train

    about["lerobot"] = version("lerobot")
    lerobot_train.update_policy = taking_turns(lerobot_train.update_policy, about)
    settings = {"dataset.repo_id": "local/data", "dataset.root": dataset, "batch_size": batch}
    settings |= {"policy.type": case, "policy.device": "cpu", "policy.push_to_hub": "false"}
    settings |= {"policy.pretrained_backbone_weights": "null", "output_dir": folder / "run"}
    settings["num_workers"] = 0  # Loader processes would add the cost of passing pictures on.
    if case == "diffusion":
        settings |= {"policy.horizon": 16, "policy.n_action_steps": 8}  # the paper's
    sys.argv[1:] = [f"--{key}={value}" for key, value in settings.items()]
    lerobot_train.main()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    who, case, dataset, batch = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        about = {"mode": "default", "torch": torch.__version__}
        {"ours": ours, "lerobot": lerobot}[who](case, dataset, int(batch), Path(folder), about)
