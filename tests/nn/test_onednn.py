import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rlplatform.nn import onednn
from rlplatform.nn.layers import EnsembleLinear

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.cat([x, x], -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("lead", [(7,), (2, 7)])
def test_a_layer_and_two_derivatives_equal_torchs(onednn_products, view, lead):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((*lead, 5), (3, 5), (3,))]

    def results():
        y = F.linear(*map(view, inputs)).tanh_()
        first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    expected = results()
    with onednn.fastest_products(nn.Linear(5, 3))():
        assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert onednn_products


def test_an_ensemble_and_its_gradients_equal_torchs(onednn_products):
    torch.manual_seed(0)
    layer, x = EnsembleLinear(3, 5, 4), torch.randn(7, 5, requires_grad=True)
    nn.init.normal_(layer.bias)

    def results():
        y = layer(x.expand(2, -1, -1), only=torch.tensor([2, 0]))
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    expected = results()
    with onednn.fastest_products(layer)():
        assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert len(onednn_products) == 2 * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_torchs_gradients(onednn_products, reentrant):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    x = torch.randn(5, 5, requires_grad=True)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    with onednn.fastest_products(model)():
        y = checkpoint(model, x, use_reentrant=reentrant)
    y.square().sum().backward()
    assert_close([each.grad for each in model.parameters()], list(expected))


def test_the_input_of_a_frozen_layer_may_be_changed_in_place(onednn_products):
    layer, x = nn.Linear(5, 5).requires_grad_(False), torch.randn(7, 5, requires_grad=True)
    with onednn.fastest_products(layer)():
        hidden = x.clone()
        hidden += layer(hidden)
    hidden.sum().backward()
    assert_close(x.grad, 1 + layer.weight.sum(0).expand(7, -1))


def test_a_compiler_sees_only_torchs_own_product(onednn_products):
    layer, x = nn.Linear(5, 3), torch.randn(7, 5)
    with onednn.fastest_products(layer)():
        seen = [make_fx(layer)(x).code]
        torch.compile(layer, backend=lambda graph, _: seen.append(graph.code) or graph)(x)
    assert len(seen) == 2 and all("mkldnn" not in code for code in seen)


class Special(torch.Tensor):
    pass


def test_what_onednn_cannot_do_is_left_to_torch(onednn_products, monkeypatch):
    layer, x = nn.Linear(5, 3), torch.randn(7, 5)
    with onednn.fastest_products(layer)():
        assert_close(torch.func.jacrev(layer)(x[0]), layer.weight)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
        assert F.linear(x, layer.weight[0]).shape == (7,)
        assert_close(layer(x.to_sparse()), x @ layer.weight.T + layer.bias)
        assert layer(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)).is_nested
        assert type(layer(x.as_subclass(Special))) is Special
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
        assert_close(tangent, x @ layer.weight.T)
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.mkldnn, "enabled", False)
            layer(x)
        with pytest.raises(RuntimeError, match="batch2"):
            torch.baddbmm(torch.ones(2, 1, 3), x.expand(2, -1, -1), torch.ones(1, 5, 3))
        assert layer.double()(x.double()).dtype == torch.float64
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer.float()(x[:, :4])
    assert not onednn_products
