"""Reading the checkpoints that TD-MPC2's authors publish, and that their code writes.

Their networks are those of `tdmpc2_model.py` under other names. Each of their layers is a linear
map with a LayerNorm inside it, and their Q ensemble is stacked on a first axis.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlplatform.core.errors import InputError, first_line
from rlplatform.core.spaces import Spaces
from rlplatform.nn.layers import EnsembleLayerNorm, EnsembleLinear

Weights = dict[str, Tensor]
_PARTS = "weight", "bias", "ln.weight", "ln.bias"  # The published files number them in this order.
_HEADS = {"_dynamics": "dynamics", "_reward": "reward", "_pi": "policy"}
_STATE, _Q = "_encoder.state", "_Qs.params"
_NONE = torch.zeros(())  # stands in for a tensor that is missing


def read_checkpoint(file: Path) -> Weights:
    """Its tensors, under the names that the authors' code has today. No code in it is run."""
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from None
    except Exception as error:
        raise InputError(
            f"{file} is damaged, or holds more than weights, so it has not been loaded. Download "
            f"it again. Torch says: {first_line(error)}"
        ) from None
    saved = saved.get("model", saved) if isinstance(saved, Mapping) else {}
    weights = {}
    for key, x in saved.items() if isinstance(saved, Mapping) else ():
        if numbered := re.fullmatch(r"_Qs\.params\.(\d{1,3})", str(key)):
            layer, part = divmod(int(numbered[1]), len(_PARTS))
            key = f"{_Q}.{layer}.{_PARTS[part]}"
        if isinstance(x, Tensor) and x.is_floating_point():
            weights[str(key)] = x.float()
    needed = [f"{name}.{layer}.weight" for name in (*_HEADS, _Q) for layer in (0, 2)]
    needed.append(f"{_STATE}.0.weight")
    if missing := next((key for key in needed if weights.get(key, _NONE).ndim < 2), None):
        raise InputError(
            f"{file} has no {missing}, so it is not a checkpoint of TD-MPC2 from states. Give a "
            ".pt file that its authors published, or that their code saved with obs=state."
        )
    if not all(x.isfinite().all() for x in weights.values()):
        raise InputError(f"{file} has weights that are NaN or infinite. Give another checkpoint.")
    return weights


def settings_for(weights: Weights) -> dict[str, Any]:
    """The settings that give a model of the same shape, and the authors' planner for it."""
    settings: dict[str, Any] = {
        "model.latent": len(weights["_dynamics.2.weight"]),
        "model.hidden": len(weights["_dynamics.0.weight"]),
        "model.q_count": len(weights[f"{_Q}.0.weight"]),
        "planner.iterations": 8 if len(weights["_pi.2.weight"]) // 2 >= 20 else 6,
    }
    if "_termination.0.weight" in weights:
        settings["model.termination"] = True
    layers = sum(bool(re.fullmatch(rf"{_STATE}\.\d+\.weight", key)) for key in weights)
    width = len(weights[f"{_STATE}.0.weight"])
    return settings | {"model.encoder_layers": layers, "model.encoder_hidden": width}


def for_one_task(weights: Weights, task: int | None, states: int, actions: int) -> Weights:
    """A many-task model as the single-task one that computes the same for one of its tasks.

    The task's embedding is a constant input, so it moves into each first layer's bias. The weights
    of the padding, which is always zero, are dropped.
    """
    table = weights.get("_task_emb.weight")
    if table is None:
        if task is not None:
            raise InputError("--task chooses in a many-task checkpoint, and this is not one.")
        return weights
    if task is None or not 0 <= task < len(table):
        raise InputError(
            f"This checkpoint has {len(table)} tasks. Choose one with --task N, from 0 to "
            f"{len(table) - 1}, in the order of the list that it was trained on."
        )
    if "_action_masks" in weights and (own := int(weights["_action_masks"][task].sum())) != actions:
        raise InputError(
            f"Task {task} of this checkpoint has {own} action(s), and the environment has "
            f"{actions}. Check --task and env.id."
        )
    weights, embedding = dict(weights), table[task] / table[task].norm().clamp(min=1)
    latent, padded = len(weights["_dynamics.2.weight"]), len(weights["_pi.2.weight"]) // 2
    for name in (_STATE, *_HEADS, _Q):
        weight = weights[f"{name}.0.weight"]
        start = weight.shape[-1] - len(embedding) if name == _STATE else latent
        before, of_task, after = weight.tensor_split([start, start + len(embedding)], -1)
        kept = before[..., :states] if name == _STATE else before
        weights[f"{name}.0.weight"] = torch.cat([kept, after[..., :actions]], -1)
        weights[f"{name}.0.bias"] = weights[f"{name}.0.bias"] + of_task @ embedding
    for key in ("_pi.2.weight", "_pi.2.bias"):  # μ, and then log σ
        weights[key] = torch.cat([half[:actions] for half in weights[key].split(padded)])
    return weights


@torch.no_grad()
def load_into(model: Any, weights: Weights, spaces: Spaces, order: Sequence[str]) -> None:
    """Fill a `TDMPC2Model`. `order` names the state's inputs as the authors flatten them."""
    first, actions = weights[f"{_STATE}.0.weight"], len(weights["_pi.2.weight"]) // 2
    fits = all(each.kind == "state" for each in spaces.inputs) and actions == spaces.action_size
    if not fits or first.shape[1] != len(columns := _columns(spaces, order)):
        raise InputError(
            f"The checkpoint sees a state of {first.shape[1]} numbers and has {actions} action(s), "
            f"but the environment has {spaces}. Give the env.id of the task that it was trained on."
        )
    weights = weights | {f"{_STATE}.0.weight": first[:, columns]}
    stacks = {_STATE: model.encoder.parts["state"], _Q: model.q.stack()}
    stacks |= {name: getattr(model, head) for name, head in _HEADS.items()}
    if "_termination.0.weight" in weights:
        stacks["_termination"] = model.termination
    for name, stack in stacks.items():
        _fill(stack, name, weights)


def _columns(spaces: Spaces, order: Sequence[str]) -> list[int]:
    """For each value of our state, whose inputs are sorted by name, its place in theirs."""
    sizes, places, start = {x.name: math.prod(x.shape) for x in spaces.inputs}, {}, 0
    for name in order:
        places[name], start = range(start, start + sizes[name]), start + sizes[name]
    return [place for name in sizes for place in places[name]]


def _fill(stack: Sequence[nn.Module], name: str, weights: Weights) -> None:
    layer = -1
    for module in stack:
        if isinstance(module, nn.Linear | EnsembleLinear):
            prefix = f"{name}.{(layer := layer + 1)}"
        elif isinstance(module, nn.LayerNorm | EnsembleLayerNorm):
            prefix = f"{name}.{layer}.ln"
        else:
            continue
        for part, ours in module.named_parameters():
            x = weights.get(f"{prefix}.{part}", _NONE)
            if isinstance(module, EnsembleLinear | EnsembleLayerNorm) and x.ndim > 1:
                x = x.mT if x.ndim == 3 else x[:, None]
            if x.shape != ours.shape:
                raise InputError(
                    f"The checkpoint's {prefix}.{part} is missing, or has a shape that TD-MPC2's "
                    "has not. Only the authors' own networks, with 101 bins, can be imported."
                )
            ours.copy_(x)
