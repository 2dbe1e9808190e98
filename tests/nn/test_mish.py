import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rlplatform.nn.mish import Mish


def test_it_equals_torchs_mish_and_so_do_two_derivatives():
    x = torch.cat([torch.linspace(-30, 30, 601), torch.tensor([-1e4, 1e4])]).requires_grad_()

    def results(mish):
        (first,) = torch.autograd.grad(mish(x).sum(), x)
        (again,) = torch.autograd.grad(mish(x).sum(), x, create_graph=True)
        return mish(x.detach()), mish(x), first, torch.autograd.grad(again[:-2].sum(), x)[0][:-2]

    assert_close(results(Mish()), results(F.mish), atol=2e-6, rtol=1e-6)


def test_torch_func_can_transform_it():
    x = torch.linspace(-3, 3, 5)
    assert_close(torch.func.jacrev(Mish())(x), torch.func.jacrev(F.mish)(x))
