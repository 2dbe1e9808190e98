"""`benchmarks/gpu.py`, with the CPU standing in for the GPU."""

import json
import sys

import pytest
import torch

from benchmarks import gpu

pytestmark = pytest.mark.integration


@pytest.fixture
def benchmark(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--tiny", "--json", *words])
        return gpu.main(), json.loads(capsys.readouterr().out)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # The benchmark changes it.
    return run


def test_every_model_is_checked_and_timed(benchmark):
    status, answer = benchmark("--modes", "eager")
    assert (status, answer["failed"], answer["left_out"]) == (0, [], [])
    assert {key.split()[0] for key in answer["sides"]} == set(gpu.MODELS)
    assert all(side["difference"] < 1e-5 < side["ms"] for side in answer["sides"].values())


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_result_in_a_replayed_call_fails(factor, benchmark, monkeypatch):
    factors = iter([1.0, factor])

    def drifting(device, mode, tiny):
        late = next(factors)
        return {"update": lambda seed: [torch.ones(3) * (late if seed == 5 else 1)]}

    monkeypatch.setitem(gpu.MODELS, "drifting", drifting)
    status, answer = benchmark("--presets", "drifting", "--modes", "eager")
    assert (status, answer["failed"]) == (1, ["drifting update eager"])


def test_what_there_is_no_time_for_is_named(benchmark):
    status, answer = benchmark("--presets", "sac", "--minutes", "0")
    assert (status, answer["left_out"]) == (1, ["sac eager", "sac bf16"])
