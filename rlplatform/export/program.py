"""Tracing a call with `torch.export`, and making model.pt2."""

import inspect
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from rlplatform.export.signature import arguments_from, free_axes, named, plain
from rlplatform.nn.portable import Call


class _Recorded(nn.Module):
    """Wraps a function that uses `model`'s weights as a module with the given argument names."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], names: list[str]) -> None:
        super().__init__()
        self.model = model

        def forward(*arguments: Any) -> Any:
            # This cast does nothing now, but it leaves a cast and a dtype check in the graph.
            typed = pytree.tree_map(lambda x: x.to(x.dtype), arguments)
            return plain(function(*typed), "The model's outputs")

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def trace(model: nn.Module, call: Call) -> ExportedProgram:
    inputs = named(call.arguments)
    free = {name: dict.fromkeys(free_axes(call, name), Dim.DYNAMIC) for name in inputs}
    program = torch.export.export(
        _Recorded(model, call.traced, list(call.arguments)),
        tuple(call.arguments.values()),
        dynamic_shapes=arguments_from(call, free),
        strict=False,
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It contains local paths.
    return program


def to_bytes(model: nn.Module, call: Call) -> bytes:
    program = trace(model, call)
    _cast_to_floats(program)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def from_bytes(data: bytes) -> nn.Module:
    return torch.export.load(io.BytesIO(data)).module()


def _cast_to_floats(program: ExportedProgram) -> None:
    """Let a floating-point input have any type, such as a simulator's float64.

    The others keep their check: a picture from 0 to 1 that was cast to uint8 would be black.
    """
    user_inputs = program.graph_signature.user_inputs
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in user_inputs and node.meta["val"].is_floating_point():
            for user in list(node.users):
                if user.target is torch.ops.aten._assert_tensor_metadata.default:
                    program.graph.erase_node(user)
    program.graph_module.recompile()
