import time
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from rlplatform.core.stopping import Stop
from rlplatform.runtime.local_context import LocalContext
from rlplatform.supervised import trainer as module
from rlplatform.supervised.config import SupervisedConfig
from rlplatform.supervised.trainer import Trainer, choose_precision, map_sharded

CPU = torch.device("cpu")


def load(step, part):
    return {"x": torch.randn(7, 3, generator=torch.Generator().manual_seed(step))[part]}


def trainer(load=load, loss=lambda model, batch: model(batch["x"])[:, 0] ** 2, **settings):
    torch.manual_seed(0)
    config, model = SupervisedConfig(experiment="x", batch_size=7, **settings), nn.Linear(3, 1)
    return closing(Trainer(config, LocalContext(CPU, Stop()), model, [(model, 0.01)], load, loss))


def test_accumulating_uneven_parts_equals_one_batch():
    with trainer() as whole, trainer(accumulate=3) as parted:
        for _ in range(5):
            assert parted.update()["train/loss"] == pytest.approx(whole.update()["train/loss"])
        torch.testing.assert_close(parted.model.state_dict(), whole.model.state_dict())


def test_products_through_onednn_give_the_same_updates(request):
    with trainer() as plain:
        products = request.getfixturevalue("onednn_products")
        with trainer() as fast:
            for _ in range(5):
                assert fast.update()["train/loss"] == pytest.approx(plain.update()["train/loss"])
            torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict())
    assert len(products) == 5 * 2


def test_without_momentum_every_weight_moves_by_the_learning_rate():
    with trainer(betas=[0, 0], weight_decay=0) as each:
        for _ in range(3):
            before = each.model.weight.detach().clone()
            each.update()
            torch.testing.assert_close((each.model.weight - before).abs(), torch.full((1, 3), 0.01))


def test_gradients_are_unscaled_and_then_clipped():
    with trainer(grad_clip=1e-3) as plain, trainer(grad_clip=1e-3, precision="fp16") as scaled:
        scaled._scaler = torch.GradScaler("cpu", init_scale=256)
        norm = plain.update()["train/grad_norm"]
        assert scaled.update()["train/grad_norm"] == pytest.approx(norm, rel=0.01)
        clipped = nn.utils.get_total_norm([p.grad for p in scaled.model.parameters()])
        assert float(clipped) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("auto", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_autocast_and_the_scaler_follow_one_decision(precision, dtype):
    seen = []

    def loss(model, batch):
        seen.append(model(batch["x"])[:, 0])
        return seen[-1]

    with trainer(loss=loss, precision=precision) as each:
        each.update()
        assert seen[0].dtype == dtype == choose_precision(precision, CPU)
        assert bool(each.state_dict()["scaler"]) == (dtype == torch.float16)


def test_the_wait_for_a_batch_is_timed_apart_from_the_computation(monkeypatch):
    clock = [0.0]

    def passing(seconds, function):
        def call(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return call

    monkeypatch.setattr(module, "PREFETCH", 0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with trainer(passing(5, load), passing(2, lambda model, batch: model(batch["x"]))) as each:
        metrics = each.update()
    assert (metrics["time/wait"], metrics["time/update"]) == (5, 2)


def test_divergence_fails_with_a_remedy():
    broken = trainer(loss=lambda model, batch: model(batch["x"]) / 0)
    with broken as each, pytest.raises(FloatingPointError, match="Lower `lr`"):
        each.update()


def test_an_odd_set_is_mapped_once_and_in_order():
    found = map_sharded(torch.from_numpy, np.arange(11), 4, LocalContext(CPU, Stop()))
    assert found.tolist() == list(range(11))
