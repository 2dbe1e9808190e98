"""Users' experiments with workers, whose processes note the placement group that they are in."""

import json
from pathlib import Path

import ray

from examples.regression import Regression
from rlplatform import Resources


class Seat:
    def describe(self):
        if group := ray.util.get_current_placement_group():
            return {"group": group.id.hex(), "cpus": [each["CPU"] for each in group.bundle_specs]}
        return None


class Totals(Regression):
    """It declares only totals, and its workers are unequal."""

    sizes = (2, 1)

    @classmethod
    def resources(cls, config):
        return Resources(cpus=3)

    def __init__(self, config, context):
        super().__init__(config, context)
        workers = [context.spawn(Seat, cpus=size) for size in self.sizes]
        found = [Seat().describe(), *(each.call("describe").result() for each in workers)]
        Path(config.storage, config.name, f"seats{context.rank}.json").write_text(json.dumps(found))


class Understated(Totals):
    sizes = (2, 1, 1)


class Ranked(Totals):
    """Each of its ranks has a worker."""

    sizes = (1,)

    @classmethod
    def resources(cls, config):
        return Resources(cpus=2, workers=2, ranks=2)


def seats(run):
    return [each for file in Path(run).glob("seats*.json") for each in json.loads(file.read_text())]
