import pytest
from torch import nn

from rlplatform.supervised.config import EMAConfig
from rlplatform.supervised.trainer import update_average


def test_the_average_copies_and_then_follows_on_its_period():
    average, trained, found = nn.Linear(1, 1), nn.Linear(1, 1), {}
    for update in range(380, 411):
        trained.bias.data.fill_(update)
        update_average(average, trained, EMAConfig(), update)
        found[update] = average.bias.item()
    assert [found[update] for update in (389, 390, 399)] == [380, 390, 390]
    assert found[400] == found[409] == pytest.approx(390.05)
    assert found[410] == pytest.approx(0.995 * 390.05 + 0.005 * 410)


def test_buffers_are_copied_and_not_averaged():
    average, trained = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    trained.running_mean.fill_(3)
    update_average(average, trained, EMAConfig(), 1000)
    assert average.running_mean.item() == 3
