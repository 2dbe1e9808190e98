"""The call that is exported from an experiment's predictor, with a name for each tensor."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rlplatform.core.errors import InputError, brief
from rlplatform.nn.portable import Call, Portable


def call_of(model: nn.Module, examples: Any) -> Call:
    if isinstance(model, Portable):
        call = model._exported_call()
    else:
        names = _argument_names(model, examples)
        call = Call(dict(zip(names, examples, strict=True)), model, model)
    arguments = plain(call.arguments, "predictor's example inputs")
    for name, x in named(arguments).items():
        if not (x.ndim and x.shape[0]):
            raise InputError(
                f"predictor's example of {name} has the shape {list(x.shape)}. To be exported, a "
                "model takes a batch on the first axis of every input."
            )
    # From an example of one row, torch would conclude that the batch is always one.
    return replace(call, arguments=pytree.tree_map(lambda x: rows(x, 2), arguments))


def rows(x: Tensor, count: int) -> Tensor:
    """A new tensor of `count` rows, which repeats those of `x`."""
    return x.detach()[torch.arange(count) % x.shape[0]].contiguous()


def plain(value: Any, what: str) -> Any:
    """Convert to built-in containers, since a file that names a class needs that class to load."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: plain(each, what) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(each, what) for each in value)
    raise InputError(
        f"{what} include {brief(value)}, and an export can hold only tensors, in any dicts, lists "
        "and tuples. Have predictor return a module that takes and returns those."
    )


def named(tree: Mapping[str, Any]) -> dict[str, Tensor]:
    """Flatten nested tensors, naming each by the keys and indices that lead to it."""

    def word(step: Any) -> str:
        return str(step.key if isinstance(step, pytree.MappingKey) else step.idx)

    return {"/".join(map(word, path)): x for path, x in pytree.tree_leaves_with_path(tree)}


def arguments_from(call: Call, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The call's arguments, from a value for each named input."""
    leaves = [inputs[name] for name in named(call.arguments)]
    return tuple(pytree.tree_unflatten(leaves, pytree.tree_structure(call.arguments)).values())


def named_outputs(call: Call, result: Any) -> dict[str, Tensor]:
    found = named({"output": plain(result, "The model's outputs")})
    return dict(zip(call.outputs or found, found.values(), strict=True))


def free_axes(call: Call, name: str) -> tuple[int, ...]:
    """The axes of an input that may have any size."""
    return (0, 1, 2) if name in call.any_resolution else (0,)


def _argument_names(model: nn.Module, examples: Any) -> list[str]:
    if not (isinstance(examples, list | tuple) and examples):
        raise InputError(
            f"predictor's example inputs are {brief(examples)}. To export, return a tuple with an "
            "example of each argument, as in: return model, (torch.zeros(2, 3),)"
        )
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[n] if n < len(names) else f"input{n}" for n in range(len(examples))]


def describe_call(call: Call, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Describe the inputs and outputs for model.json. All shapes are for a batch of one."""
    inputs = [
        _tensor(name, x[:1])
        | {"free_axes": free_axes(call, name)}
        | ({"range": call.ranges[name]} if name in call.ranges else {})
        for name, x in named(call.arguments).items()
    ]
    return {"inputs": inputs, "outputs": [_tensor(*each) for each in outputs.items()], **call.about}


def _tensor(name: str, x: Tensor) -> dict[str, Any]:
    return {"name": name, "shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
