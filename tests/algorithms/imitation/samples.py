"""Synthetic demonstrations, and settings that train on them in a moment."""

from pathlib import Path

import numpy as np
import pyarrow as pa

import rlplatform
from rlplatform.core.stopping import Stop
from rlplatform.record import recording, sources
from tests.data import files

DATA = "data/chunk-000/file-000.parquet"
STATES = "average", "network"
QUICK = {"preset": "imitation", "name": "mimic", "runtime": "local", "device": "cpu"}
QUICK |= {"tracking.uri": "off", "dataset.path": "set", "dataset.holdout": 0, "batch_size": 7}
QUICK |= {"steps": 8, "log_every": 2, "eval_every": 4, "checkpoint_every": 4, "warmup": 2}
QUICK |= {"model.backbone": "cnn", "model.image_size": 16, "model.keypoints": 3, "model.chunk": 4}
QUICK |= {"model.history": 2, "model.sampling_steps": 2, "model.mlp": {"hidden": 16, "blocks": 1}}
QUICK |= {"ema": {"start": 3, "every": 1}, "eval_episodes": 3, "eval_video": False}
LEARNING = {"steps": 150, "lr": 1e-2, "batch_size": 32, "ema": {"decay": 0, "every": 1}}
LEARNING |= dict.fromkeys(["log_every", "eval_every", "checkpoint_every"], 1000)
SMALL_HEADS = {
    "unet": {"widths": [4, 8], "groups": 2, "embedding": 4},
    "act": {"width": 8, "heads": 2, "feed_forward": 8, "encoder_layers": 1, "latent": 2},
}
DETOUR = {"env.id": "examples.detour:Detour-v0"}


def train(*settings, **more):
    for each in reversed(settings):
        more = each | more
    return rlplatform.run(QUICK, **more)


def dataset(root="set", camera=None, lengths=(5, 7, 6, 9), change=None):
    """`change` is given each row, and returns some new values for it."""
    root = files.lerobot(root, camera=camera, lengths=lengths)
    if change:
        files.edit_rows(root / DATA, lambda rows: [row.update(change(row)) for row in rows])
    return root


def two_tasks(root="set"):
    """Even episodes go left and odd ones go right, and nothing else tells them apart."""

    def change(row):
        task = row["episode_index"] % 2
        return {
            "task_index": task,
            "observation.state": [0.0, 0.0],
            "action": [2.0 * task - 1, 0.5],
        }

    root, names = dataset(root, change=change), ["go left", "go/right"]
    files.write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "task": names}))

    def relabel(rows):
        for row in rows:
            row["tasks"] = [names[row["episode_index"] % 2]]

    files.edit_rows(root / files.V3_EPISODES, relabel)
    return root


def detours(root="set", episodes=4, policy="examples.detour:operator", **settings):
    source = sources.untrained_source(policy, None, DETOUR | settings)
    recording.record(source, Path(root).absolute(), episodes, 0, None, Stop())
    return Path(root).absolute()


def observation(step=0):
    return {"observation.state": np.float32([step, -step]), files.CAMERA: files.picture(step)}
