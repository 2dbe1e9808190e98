"""Synthetic data for the classifier, and a backbone with random weights."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

import rlplatform
from tests.data import files

DATA = "data/chunk-000/file-000.parquet"
QUICK = {"name": "judge", "runtime": "local", "device": "cpu", "tracking.uri": "off"}
QUICK |= {"steps": 20, "log_every": 5, "eval_every": 10, "checkpoint_every": 10, "batch_size": 8}
QUICK |= {"model.image_size": 32, "model.hidden": 16, "sample_pictures": 0, "dataset.path": "set"}


def dataset(root="set", episodes=10, label=lambda frame: frame >= 8):
    """Frames 8 to 10 are a success, and the picture's fourth block shows it."""
    root = files.lerobot(root, camera="binary", lengths=[11] * episodes)

    def relabel(rows):
        for row in rows:
            row["next.reward"] = float(label(row["frame_index"]))

    files.edit_rows(root / DATA, relabel)
    return root


def backbone(kind="resnet", folder="backbone"):
    import transformers

    torch.manual_seed(0)
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    settings = {
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 8, 16], "depths": [1, 1, 1]},
        "convnext": {"hidden_sizes": [8, 8, 16], "depths": [1, 1, 1], "num_stages": 3},
        "vit": small | {"intermediate_size": 16},
        "dinov2": small,
    }
    config = transformers.AutoConfig.for_model(kind, **settings[kind])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(Path(folder).absolute())


def folders(root="set", classes=("success", "trying"), count=10):
    """Each class is a colour of its own, in pictures of mixed sizes."""
    generator = np.random.default_rng(0)
    for channel, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            array = generator.integers(60, size=(20 + index, 40 - index, 3), dtype=np.uint8)
            array[..., channel] += 150
            Image.fromarray(array).save(
                Path(root, name, f"{index}.{'JPG' if index % 2 else 'png'}")
            )
    return Path(root)


def train(**overrides):
    return rlplatform.run("classifier-cnn", **QUICK | overrides)
