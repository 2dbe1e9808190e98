"""Whole runs on torch's meta device, which stands in for a GPU: no CPU tensor may be mixed in.

A meta tensor has a shape and no values, so whatever is read back from one is made of ones.
"""

import sys
from contextlib import nullcontext
from typing import ClassVar

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rlplatform
from tests.test_cuda import CASES, DIFFUSION, QUIET

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*meta parameter")]
aten, META, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_)  # CUDA takes their indices from the CPU.


class DeviceGenerator(torch.Generator):
    """The meta device has no generators, so a CPU's is noted down in place of one."""

    on_device: ClassVar[dict] = {}  # by address, which is all that reaches an operator

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device) == META:
            cls.on_device[generator._cdata] = generator
        return generator

    def __init__(self, device="cpu"):
        pass


class AsOnCuda(TorchDispatchMode):
    """Raises where CUDA would. By itself, the meta device lets many mixtures pass."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, function.overloadpacket
        operands = (args[0], args[2:]) if kind in INDEXING else (args, kwargs)
        tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors) or kwargs.get("device") == META
        if generator := kwargs.get("generator"):
            assert (generator._cdata in DeviceGenerator.on_device) == on_device, function
        if kind in INDEXING and args[0].is_cpu:
            assert not any(x.is_meta for x in args[1] if x is not None), function
        if not on_device:
            return function(*args, **kwargs)
        self.operations += 1
        if kind is aten._local_scalar_dense:
            return torch.ones((), dtype=args[0].dtype).item()
        if kind is aten._to_copy and kwargs.get("device") == CPU:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if kind is aten.copy_ and args[0].is_cpu:
            return args[0].fill_(1)
        if kind not in (aten._to_copy, aten.copy_):
            strays = [x for x in tensors if x.is_cpu and x.ndim]
            assert not strays, f"{function} is given a CPU tensor {list(strays[0].shape)}"
        if not tensors or function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        # The meta device works shapes out in Python, which is far slower than computing on zeros.
        if function._schema.is_mutable:
            return kwargs.get("out", args[0]) if function._schema.returns else None
        args, kwargs = tree_map_only(torch.Tensor, zeros_on_the_cpu, (args, kwargs))
        result = function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, lambda x: x.to(META), result)


def zeros_on_the_cpu(x):
    return torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x


@pytest.fixture
def as_on_cuda(monkeypatch):
    """The learner, and collectors that share its device, are put on the meta device."""
    monkeypatch.setattr("rlplatform.runtime.executor.choose_device", lambda setting: META)
    monkeypatch.setattr("rlplatform.rl.pool.named_device", lambda setting: META)
    monkeypatch.setattr(torch, "Generator", DeviceGenerator)
    monkeypatch.setattr(torch, "autocast", lambda *settings: nullcontext())
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda _: True)
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    monkeypatch.setattr(optimizers, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    with AsOnCuda() as mode:
        yield mode


@pytest.mark.parametrize("case", [case for case in CASES if case != "compiled"])
def test_a_run_trains_evaluates_and_resumes_with_no_cpu_tensor_mixed_in(case, as_on_cuda):
    config, settings = CASES[case]
    settings = QUIET | {key: x() if callable(x) else x for key, x in settings.items()}
    settings |= {"name": "it", "device": "cpu"}
    if "offline_steps" in settings:
        settings |= {"offline_steps": 2, "env.max_episode_steps": 3, "eval_episodes": 1}
        settings |= {"warmup_steps": 0, "horizon": 2}
    if config == DIFFUSION:
        settings |= {"sampler.steps": 2, "uncertainty.windows": 1}
    settings.pop("latency", None)
    rlplatform.run(config, steps=2, **settings)
    assert rlplatform.run(config, steps=5, **settings).resumed_from
    assert as_on_cuda.operations > 100


def test_a_mixture_is_caught(as_on_cuda):
    x = torch.ones(2, 2, device=META)
    with pytest.raises(AssertionError, match="is given a CPU tensor"):
        x @ torch.ones(2, 2)
    with pytest.raises(AssertionError):
        torch.randn(2, generator=torch.Generator(), device=META)
