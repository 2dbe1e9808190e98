"""model.json: where a model came from, and how to call it."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from torch import Tensor

import rlplatform
from rlplatform.export.signature import free_axes, named
from rlplatform.nn.portable import Call

FORMAT_VERSION = 1


def describe_call(call: Call, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """`outputs` are those of a batch of one, and every shape is given for such a batch."""
    inputs = [
        _tensor(name, x[:1])
        | {"free_axes": free_axes(call, name)}
        | ({"range": call.ranges[name]} if name in call.ranges else {})
        for name, x in named(call.arguments).items()
    ]
    return {"inputs": inputs, "outputs": [_tensor(*each) for each in outputs.items()], **call.about}


def versions(*packages: str) -> dict[str, str]:
    return {"rlplatform": rlplatform.__version__} | {p: metadata.version(p) for p in packages}


def _tensor(name: str, x: Tensor) -> dict[str, Any]:
    return {"name": name, "shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
