"""Making model.onnx. The model's random draws become one more input, called `noise`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rlplatform.core.errors import InputError
from rlplatform.export import program
from rlplatform.export.overrides import MatmulResize, RecordNoise, ReplayNoise
from rlplatform.export.signature import free_axes, named
from rlplatform.nn.portable import Call

OPSET = 18
PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def require_packages() -> None:
    # ONNX Runtime reports its use to Microsoft, unless this is set before it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        raise InputError(
            f"--onnx needs {', '.join(missing)}. Install rlplatform's `onnx` extra, or run: "
            f"pip install {' '.join(missing)}"
        )


def noise_size(call: Call) -> int:
    """How many normal draws the model makes for one row."""
    with RecordNoise() as recorded:
        call.source(*call.arguments.values())
    if all(draw.shape[:1] == (2,) for draw in recorded.draws):
        array, before = recorded.array(2), torch.get_rng_state()
        with ReplayNoise(array):
            call.source(*call.arguments.values())
        if torch.get_rng_state().equal(before):
            return array.shape[1]
    raise InputError(
        "The model draws random numbers in a way that cannot become an input of model.onnx. Draw "
        "them with torch.randn or torch.randn_like, with the batch first, or leave out --onnx."
    )


def to_bytes(model: nn.Module, call: Call, draws: int, outputs: list[str]) -> bytes:
    def traced(*arguments: Any) -> Any:
        batch = pytree.tree_leaves(arguments)[0].shape[0]
        given = arguments[-1] if draws else torch.zeros(batch, 0)
        with ReplayNoise(given), MatmulResize():
            return call.traced(*arguments[: len(call.arguments)])

    extra = {"noise": torch.zeros(2, draws)} if draws else {}
    if extra.keys() & call.arguments.keys():
        raise InputError("model.onnx takes its draws as `noise`. Rename the model's own argument.")
    noisy = replace(call, arguments={**call.arguments, **extra}, traced=traced)
    inputs = list(named(noisy.arguments))
    graph = program.trace(model, noisy)
    converted = torch.onnx.export(
        graph,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert converted
    converted.model.graph.sort()  # Older exporters leave a branch's inputs after the branch.
    labels = {}
    for name, value in zip(inputs, converted.model.graph.inputs, strict=True):
        for axis in free_axes(call, name):
            labels[str(value.shape[axis])] = ("batch", f"{name}/height", f"{name}/width")[axis]  # type: ignore[index]
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # The exporter's notes contain local paths.
    proto = converted.model_proto
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for side in info.type.tensor_type.shape.dim:
            if side.dim_param in labels:
                side.dim_param = labels[side.dim_param]
    return proto.SerializeToString()


def from_bytes(data: bytes) -> Callable[[Mapping[str, Tensor]], list[Tensor]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Log nothing, since errors are raised anyway.
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        arrays = {name: x.numpy() for name, x in inputs.items()}
        return [torch.from_numpy(each) for each in session.run(None, arrays)]

    return run
