"""Nested state, such as an optimiser's, as one safetensors file with no pickle in it.

Tensors and arrays are the file's tensors. The structure around them is JSON in its header.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch


def encode(state: Any) -> bytes:
    tensors: dict[str, torch.Tensor] = {}

    def store(tensor: torch.Tensor, path: str) -> str:
        while path in tensors or path in ("", "__metadata__"):
            path += "_"
        tensors[path] = tensor
        return path

    def visit(value: Any, path: str) -> Any:
        def child(key: object) -> str:
            return f"{path}/{key}" if path else str(key)

        if isinstance(value, torch.Tensor):
            # A copy, because safetensors refuses tensors that share memory.
            copy = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": store(copy.contiguous(), path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": store(torch.from_numpy(np.array(value, order="C")), path)}
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return {"scalar": store(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, Mapping):
            return {"dict": [[visit(k, path), visit(v, child(k))] for k, v in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [visit(item, child(index)) for index, item in enumerate(value)]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(
            f"A checkpoint cannot hold the {type(value).__name__} at {path or 'the top'!r}. Use "
            "tensors, arrays, numbers, text, lists and dicts, such as a module's state_dict()."
        )

    structure = json.dumps(visit(state, ""))
    data = safetensors.torch.save(tensors, metadata={"structure": structure})
    tensors.clear()  # `visit` refers to itself, and would hold them until garbage is collected.
    return data


def decode(data: bytes) -> Any:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    tensors = safetensors.torch.load(data)

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {visit(key): visit(value) for key, value in content}
        if kind in ("list", "tuple"):
            items = [visit(item) for item in content]
            return items if kind == "list" else tuple(items)
        if kind == "tensor":
            return tensors[content]
        return tensors[content].numpy() if kind == "array" else tensors[content].numpy()[()]

    state = visit(json.loads(header["__metadata__"]["structure"]))
    tensors.clear()  # as in `encode`
    return state
