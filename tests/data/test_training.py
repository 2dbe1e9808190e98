"""Every experiment that reads robot data trains on each layout of demonstrations."""

import numpy as np
import pytest

import rlplatform
from tests.algorithms.classifier import samples as classifier
from tests.algorithms.imitation import samples as imitation
from tests.data import layouts
from tests.helpers import TINY

pytestmark = pytest.mark.integration
LENGTHS = [6] * 6
WRITERS = {
    "zarr": lambda: layouts.buffer("set", LENGTHS, reward=np.tile(np.eye(6)[-1], 6)),
    "robomimic": lambda: layouts.robomimic("set/lift.hdf5", LENGTHS).parent,
    "aloha": lambda: layouts.aloha("set", LENGTHS, jpeg=True, reward=True),
    "maniskill": lambda: layouts.maniskill("set/trajectory.h5", LENGTHS).parent,
}


@pytest.mark.parametrize("format", WRITERS)
def test_each_experiment_trains(format):
    path = {"dataset.path": str(WRITERS[format]())}
    offline = {"env.id": None, "env.kwargs": {}, "steps": 0, "offline_steps": 3}
    offline |= {"model.image_size": 20}
    label = {"dataset.label": "success" if format == "maniskill" else None}  # Its reward is dense.
    results = [
        imitation.train(path, steps=3),
        classifier.train(**path | label, steps=3),
        rlplatform.run(TINY, **path | offline),
    ]
    assert [result.status for result in results] == ["finished"] * 3
