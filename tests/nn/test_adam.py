import shutil
from copy import deepcopy

import pytest
import torch

from rlplatform.nn.adam import Adam
from rlplatform.nn.graphs import Graphs
from tests.helpers import assert_identical


def test_it_goes_on_from_torchs_state_as_torch_does_and_skips_without_a_trace():
    torch.manual_seed(0)
    theirs, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    torchs = torch.optim.Adam(theirs.parameters(), 0.1, fused=True)
    for _ in range(3):  # The first state is empty.
        ours = deepcopy(theirs)
        ours.zero_grad()
        optimizer = Adam((ours.parameters(), 0.1))
        optimizer.restore(torchs.state_dict()["state"])
        assert not optimizer.minimise(ours(x * torch.nan).sum(), 1e9)[0]
        assert not optimizer.minimise(ours(x).sum(), 1e9, only_if=False)[0]
        assert optimizer.minimise(ours(x).square().sum(), 1e9)[0]
        torchs.zero_grad()
        theirs(x).square().sum().backward()
        torchs.step()
        assert_identical(ours.state_dict(), theirs.state_dict())
        assert_identical(optimizer.state, torchs.state_dict()["state"])


@pytest.mark.integration
def test_compiled_to_real_kernels_it_takes_the_same_steps(caplog):
    torch.manual_seed(0)
    layers = [layer := torch.nn.Linear(3, 2, bias=False), deepcopy(layer)]
    plain, fast = (Adam((each.parameters(), 0.1)) for each in layers)
    graphs = Graphs()
    for x in (torch.randn(5, 3), torch.full((5, 3), torch.nan), torch.randn(5, 3)):
        expected = plain.minimise(layers[0](x).square().sum(), 1)
        found = graphs.run(lambda x: fast.minimise(layers[1](x).square().sum(), 1), x)
        torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close([layers[1].weight, fast.state], [layers[0].weight, plain.state])
    assert ("torch.compile failed" in caplog.text) == (not shutil.which("g++"))
