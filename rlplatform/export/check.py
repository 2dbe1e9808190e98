"""Comparing a file with its source model, on random inputs with the same noise, and timing it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rlplatform.core.errors import InputError
from rlplatform.core.timing import median_milliseconds
from rlplatform.export import onnx_model
from rlplatform.export.overrides import RecordNoise, StableTopK
from rlplatform.export.signature import arguments_from, named, named_outputs, rows
from rlplatform.nn.portable import Call

BATCHES = (1, 3, 9)
TOLERANCE = 1e-3  # absolute, and relative
# Rounding can swap two candidates that a planner scores equally, which changes that row entirely.
# Each batch size therefore gets a few tries to find a batch in which every row agrees.
TRIES = 8

Inputs = Mapping[str, Tensor]
# Runs the source model and the exported file on the same inputs, and returns both their outputs.
RunBoth = Callable[[Inputs], tuple[Sequence[Tensor], Sequence[Tensor]]]


def check_module(file: str, module: Callable[..., Any], call: Call) -> dict[str, Any]:
    """For a file that torch loads."""

    def both(inputs: Inputs) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        with torch.random.fork_rng(devices=[]):
            expected = _outputs(call, call.source, inputs)
        return expected, _outputs(call, module, inputs)

    found, one = _compare(file, call, both), arguments_from(call, _inputs(call, 1))
    return found | {"milliseconds": median_milliseconds(lambda: module(*one))}


def check_onnx(data: bytes, call: Call, draws: int) -> dict[str, Any]:
    run = onnx_model.from_bytes(data)

    def both(inputs: Inputs) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        with RecordNoise() as recorded, StableTopK():
            expected = _outputs(call, call.source, inputs)
        drawn = recorded.array(len(next(iter(inputs.values()))))
        return expected, run({**inputs, "noise": drawn} if drawn.numel() else inputs)

    found, one = _compare("model.onnx", call, both), dict(_inputs(call, 1))
    one |= {"noise": torch.randn(1, draws)} if draws else {}
    return found | {"milliseconds": median_milliseconds(lambda: run(one))}


def _outputs(call: Call, function: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    copies = {name: x.clone() for name, x in inputs.items()}  # A model may change its inputs.
    return list(named_outputs(call, function(*arguments_from(call, copies))).values())


def _compare(file: str, call: Call, both: RunBoth) -> dict[str, Any]:
    tried, agreed, largest = 0, 0, 0.0
    for batch in BATCHES:
        for _ in range(TRIES):
            close, difference = _agreement(*both(_inputs(call, batch)), batch)
            tried, agreed = tried + batch, agreed + int(close.sum())
            if close.all():
                largest = max(largest, difference)
                break
        else:
            raise InputError(
                f"{file} differs from the run's model, by {difference:.3g} on a batch of {batch}, "
                "so nothing was written. A model can be exported if its answer comes only from its "
                "inputs, its weights and torch's generator: not from NumPy's or Python's, and not "
                "from earlier calls."
            )
    return {"rows": tried, "agreed": agreed, "largest_difference": largest}


def _agreement(
    expected: Sequence[Tensor], found: Sequence[Tensor], batch: int
) -> tuple[Tensor, float]:
    """Which rows [B] agree in every output, and the largest difference in any."""
    close, largest = torch.ones(batch, dtype=torch.bool), 0.0
    for ours, theirs in zip(expected, found, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return torch.zeros_like(close), float("inf")
        if ours.numel():
            margin = TOLERANCE if ours.is_floating_point() else 0
            ours, theirs = ours.double(), theirs.double()
            same = theirs.isclose(ours, margin, margin, equal_nan=True)
            close &= same.reshape(batch, -1).all(1) if ours.shape[:1] == (batch,) else same.all()
            largest = max(largest, float((theirs - ours).nan_to_num().abs().max()))
    return close, largest


def _inputs(call: Call, batch: int) -> Inputs:
    examples = {name: rows(x, batch) for name, x in named(call.arguments).items()}
    varied = {name: _vary(call, name, x) for name, x in examples.items()}
    if call.outputs:
        return varied
    # A user's model declares no input ranges. If it rejects random values, use its examples.
    with suppress(Exception):
        _outputs(call, call.source, varied)
        return varied
    return examples


def _vary(call: Call, name: str, x: Tensor) -> Tensor:
    shape = list(x.shape)
    if name in call.any_resolution and shape[0] > 1:
        shape[1:3] = (max(8, int(side * (0.5 + torch.rand(())))) for side in shape[1:3])
    if name not in call.ranges and x.dtype != torch.uint8:
        return x + torch.randn_like(x) if x.is_floating_point() else x
    low, high = call.ranges.get(name, (0, 255))
    # Vary each row's brightness too, or resizing would turn every picture the same grey.
    unit = torch.rand(shape) ** torch.randn(shape[0], *[1] * (x.ndim - 1)).exp()
    if x.is_floating_point():
        return (low + (high - low) * unit).to(x.dtype)
    return (low + (high - low + 1) * unit).floor().clamp(low, high).to(x.dtype)
