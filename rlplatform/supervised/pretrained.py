"""Fetching a pretrained backbone and storing it in a run. No remote code is ever run."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlplatform.core.errors import InputError, first_line
from rlplatform.experiment.interface import Checkpoint
from rlplatform.nn.backbones import Pretrained
from rlplatform.storage import cache

KINDS = ("resnet", "convnext", "convnextv2", "vit", "dinov2", "dinov2_with_registers")
SUPPORTED = (
    "Give a ResNet, ConvNeXt, ViT or DINOv2 for transformers, such as microsoft/resnet-18 or "
    "facebook/dinov2-small, by name or as a folder. Except in the planner, `cnn` also works, and "
    "needs no download."
)
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class Backbone:
    """Everything needed to build a pretrained backbone offline."""

    config: str  # JSON
    mean: list[float]
    std: list[float]
    weights: dict[str, Tensor]

    @cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for name in sorted(self.weights):
            content.update(self.weights[name].contiguous().numpy().tobytes())
        return cache.digest([content.hexdigest(), self.mean, self.std])

    def build(self) -> Pretrained:
        from transformers import AutoConfig, AutoModel

        settings = json.loads(self.config)
        config = AutoConfig.for_model(settings.pop("model_type"), **settings)
        with torch.random.fork_rng(devices=[]):
            network = AutoModel.from_config(config, **_without_pooler(config.model_type))
        network.load_state_dict(self.weights)
        return Pretrained(network, self.mean, self.std)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("config", "mean", "std", "weights")}


def stored_backbone(checkpoint: Checkpoint, shard: str | None) -> Backbone | None:
    return Backbone(**checkpoint.read_shard(shard)) if shard else None


def fetch_backbone(name: str) -> Backbone:
    """Load a backbone from the Hub or a folder. Its config is checked before any weights load."""
    source = str(Path(name).expanduser()) if Path(name).expanduser().exists() else name
    described = _read(source, "config.json")
    kind = (described or {}).get("model_type")
    if kind not in KINDS:
        found = f"holds a model of type {kind}" if kind else "is not a model for transformers"
        if "type" in (described or {}) or Path(source, "run.json").exists():
            found = "holds a trained policy or run, and not an image backbone"
        raise InputError(f"model.backbone: {name} {found}. {SUPPORTED}")
    constants = _IMAGENET | (_read(source, "preprocessor_config.json") or {})

    from transformers import AutoModel
    from transformers.utils import logging

    logging.set_verbosity_error()  # Or it lists the weights of the unused classification head.
    logging.disable_progress_bar()
    try:
        network, report = AutoModel.from_pretrained(
            source,
            trust_remote_code=False,
            weights_only=True,
            use_kernels=False,
            output_loading_info=True,
            **_without_pooler(kind),
        )
    except Exception as error:
        reason = first_line(error)
        raise InputError(f"model.backbone: {name} does not load ({reason}). {SUPPORTED}") from None
    if missing := sorted(key for key in report["missing_keys"] if "num_batches" not in key):
        raise InputError(f"model.backbone: {name} lacks weights, such as {missing[0]}. {SUPPORTED}")
    unneeded = ("id2label", "label2id", "auto_map", "_name_or_path", "dtype", "torch_dtype")
    settings = {key: x for key, x in network.config.to_dict().items() if key not in unneeded}
    weights = dict(network.float().state_dict())
    return Backbone(json.dumps(settings), constants["image_mean"], constants["image_std"], weights)


def _without_pooler(kind: str) -> dict[str, bool]:
    return {"add_pooling_layer": False} if kind == "vit" else {}


def _read(source: str, file: str) -> dict[str, Any] | None:
    """A model's JSON file. None means that the model is known to have no such file."""
    path = Path(source, file) if Path(source).exists() else _download(source, file)
    if path is None:
        return None
    try:
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"model.backbone: cannot read {path} ({first_line(error)}). Mend or replace that file."
        ) from None
    return value


def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"model.backbone: there is no folder {name}. {SUPPORTED}")
    try:
        return Path(hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError as error:  # The Hub is busy, failing or out of reach.
        if try_to_load_from_cache(name, file) is _CACHED_NO_EXIST:
            return None
        raise InputError(
            f"model.backbone: cannot fetch {name}, as the Hub did not answer for {file} "
            f"({first_line(error.__cause__ or error)}). Try again later, or give a folder that "
            "holds the model."
        ) from None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # It may come from the network, the Hub or the disk.
        message = f"model.backbone: cannot fetch {name} ({first_line(error)}). {SUPPORTED}"
        raise InputError(message) from None
