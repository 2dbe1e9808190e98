"""When compiling fails, the function runs as it is."""

import sys
from copy import deepcopy

import pytest
import torch

from rlplatform.nn.graphs import Graphs
from tests.helpers import assert_identical


@pytest.mark.integration
def test_a_trace_that_fails_after_a_backward_pass_leaves_no_fake_gradients(caplog):
    def update(layer, x):
        loss = layer(x).square().sum()
        loss.backward()
        if loss > 0:  # A trace cannot branch on a value.
            layer.weight.data -= 0.1 * layer.weight.grad
        return loss.detach()

    plain, graphs = torch.nn.Linear(3, 2), Graphs()
    compiled = deepcopy(plain)
    for x in torch.randn(2, 5, 3):
        assert graphs.run(lambda x: update(compiled, x), x) == update(plain, x)
    assert "torch.compile failed" in caplog.text
    assert_identical(compiled.state_dict(), plain.state_dict())
    assert_identical(compiled.weight.grad, plain.weight.grad)


def test_a_compiler_that_cannot_be_imported_only_gives_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch._inductor.cpp_builder", None)
    assert Graphs().run(torch.neg, torch.ones(2)).tolist() == [-1, -1]
    assert "torch.compile failed" in caplog.text
