"""`compile` and `precision`, against the plain computation. With a GPU, on that too."""

import json
import pickle
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import reduce

import numpy as np
import pytest
import torch
import torch._inductor.config
from gymnasium.spaces import Box, Dict

import rlplatform
from benchmarks import gpu
from rlplatform.algorithms.tdmpc.experiment import AGENTS
from rlplatform.experiment.request import resolve
from rlplatform.nn.transfer import Upload
from rlplatform.rl.agent import Batch
from rlplatform.tdmpc import FOWMAgent
from tests.algorithms.tdmpc.test_agent import agent_for, everything, updated
from tests.helpers import ROOT, TINY, assert_identical, assert_same_run, checkpoints, tdmpc_config

pytestmark = pytest.mark.integration
devices = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
KINDS = {
    "fowm": {"absorbing": True, "model.frames": 2, "loss.expectile": "linear(0.5, 0.9, 5)"},
    "original": {"variant": "original", "model.layer_norm": False},
    "tdmpc2": {"variant": "tdmpc2", "model.termination": True},
    "bmpc": {"variant": "bmpc", "loss.policy_value": 1, "reanalysis": {"every": 1, "windows": 2}},
}
SMALL = {
    "horizon": 2,
    "model": {"latent": 8, "hidden": 16, "encoder_hidden": 8, "q_count": 3},
    "planner": {"iterations": 1, "samples": 8, "policy_samples": 2, "elites": 3},
    "planner.min_std": "linear(1, 0.1, 4)",
}
# These read a value on the host, or copy one from it, and so cannot be part of a CUDA graph.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "index_put")


class WithExtraLoss(FOWMAgent):
    """A user's loss has to be part of the graph too."""

    def extra_losses(self, batch, latents):
        return {"size": latents.square().mean()}


def make(device="cpu", **settings):
    torch.manual_seed(0)
    config = tdmpc_config(**SMALL | settings)
    seen = {"state": Box(-1, 1, (3,))}
    if config.model.frames > 1:
        seen["image"] = Box(0, 255, (1, 21, 21), np.uint8)
    policy = agent_for(config, Dict(seen), shake=0.1).policy.to(device)
    return policy, (AGENTS | {"fowm": WithExtraLoss})[config.variant](config, policy)


def batch(policy, seed):
    random, frames = np.random.default_rng(seed), policy.config.model.frames
    seen = {"state": random.normal(size=(1, 3, 5, 3)).astype("f")}
    if frames > 1:
        seen["image0"] = random.integers(256, size=(1, 2 + frames, 5, 1, 21, 21), dtype=np.uint8)
    ended = random.random((1, 2, 5)) < 0.3
    numbers = (random.random((1, *shape), "f") for shape in ((2, 5, 2), (2, 5), (5,)))
    action, reward, weight = numbers
    extras = {name: random.random((1, 2, 5, *x), "f") for name, x in policy.extra_shapes.items()}
    mask = ended.cumsum(1) - ended == 0
    arrays = Batch(seen, action, reward, ended, mask, weight, ended, extras)
    return Upload(arrays, policy.step.device).batch(0)


def decide(policy, count, seed):
    torch.manual_seed(seed)
    pictures = torch.randint(256, (count, 1, 21, 21), dtype=torch.uint8)
    return policy({"state": torch.randn(count, 3), "image": pictures})


def assert_never_waits(graph):
    assert not [n.target for n in graph.graph.nodes if any(w in str(n.target) for w in WAITING)]


@devices
@pytest.mark.parametrize("kind", KINDS)
def test_an_update_is_one_graph_and_does_what_the_plain_one_does(kind, device, graphs):
    (policy, plain), (_, fast) = (make(device, compile=c, **KINDS[kind]) for c in (False, True))
    for step in range(6):
        expected, found = (updated(a, batch(policy, step), step, step) for a in (plain, fast))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(everything(fast), everything(plain), atol=1e-4, rtol=1e-3)

    before, broken = everything(fast), batch(policy, 0)
    broken.reward[0, 0] = torch.inf
    assert updated(fast, broken, 6, 6) == (None, {})
    assert_identical(everything(fast), before)
    assert len(graphs) == (2 if kind == "bmpc" else 1)  # Its reanalysis is a graph of its own.
    for graph in graphs:
        assert_never_waits(graph)


@devices
@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_is_one_graph_that_follows_the_weights_and_the_schedule(kind, device, graphs):
    plain, fast = (make(device, compile=c, **KINDS[kind])[0] for c in (False, True))
    for step in range(6):
        plain.set_step(step)
        for parameter in plain.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        fast.load_state_dict(plain.state_dict())
        expected, found = (decide(policy, 3 + step % 2, step) for policy in (plain, fast))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    (graph,) = graphs
    assert_never_waits(graph)


def test_a_copy_of_a_compiled_policy_plans_with_its_own_weights(graphs):
    policy = make(compile=True, horizon=1, **KINDS["original"])[0]
    before = decide(policy, 1, 0)[1]
    for twin in (deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        twin.model.reward[-1].weight.data *= -50
        assert not torch.allclose(decide(twin, 1, 0)[1], before)
    assert len(graphs) == 3


def test_a_compiled_run_resumes_exactly(graphs):
    settings = {"compile": True, "horizon": 1, "model.layer_norm": False, "variant": "original"}
    whole = rlplatform.run(TINY, name="whole", **settings)
    shutil.rmtree(checkpoints(shutil.copytree(whole, "runs/tiny"))[0])
    resumed = rlplatform.run(TINY, **settings)
    assert 30 < resumed.resumed_from < 190
    assert_same_run(resumed, whole)
    assert len(graphs) == 2 * 3  # for each command: the update, and plans that explore or do not


def test_without_a_compiler_it_says_so_once_and_computes_the_same(caplog):
    with torch._inductor.config.patch({"cpp.cxx": ("/no/compiler",)}):
        (policy, plain), (_, fast) = (make(compile=c, variant="original") for c in (False, True))
        for step in range(2):
            for agent in (plain, fast):
                agent.update(batch(policy, step), step, step)
    assert caplog.text.count("Install a C++ compiler") == 1
    assert_identical(everything(fast), everything(plain))


@devices
def test_bf16_is_near_float32_and_keeps_float32_results(device, graphs, request):
    compile = request.config.getoption("--inductor")
    wide = {"model": SMALL["model"] | {"hidden": 64}, "variant": "original"}
    wide["model"] |= {"layer_norm": False}
    (policy, exact), (rough_policy, rough) = (
        make(device, **wide),
        make(device, precision="bf16", compile=compile, **wide),
    )
    means = [decide(each, 1, 0)[1] for each in (policy, rough_policy)]
    expected, found = (updated(agent, batch(policy, 0), 0, 0) for agent in (exact, rough))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
    assert found[1]["loss"] != expected[1]["loss"]
    assert means[1].dtype == torch.float32 and not torch.equal(*means)


@pytest.mark.parametrize("preset", gpu.PRESETS)
def test_the_gpu_benchmark_has_the_presets_settings(preset):
    config = resolve(preset, {"env.id": "a"}).config
    for key, value in gpu.PRESETS[preset].items():
        assert reduce(getattr, key.split("."), config) == value, key


def test_the_gpu_benchmark_needs_only_torch_einops_and_numpy():
    absent = ["gymnasium", "mlflow", "pyarrow", "pydantic", "ray", "safetensors", "yaml"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        f"runpy.run_path({str(ROOT / 'benchmarks/gpu.py')!r}, run_name='__main__')"
    )
    words = ["--device", "cpu", "--tiny", "--presets", "tdmpc2", "--modes", "bf16", "--json"]
    ratios = json.loads(subprocess.check_output([sys.executable, "-c", program, *words]))["ratios"]
    assert len(ratios) == 2 and min(ratios.values()) > 0


def test_a_compiled_update_leaves_its_products_to_the_compiler(graphs, onednn_products):
    for compile in (True, False):
        policy, agent = make(compile=compile, variant="tdmpc2")
        assert agent.update(batch(policy, 0), 0, 0).applied
        assert bool(onednn_products) != compile
    assert len(graphs) == 1
