"""The hooks that built-in experiments use work for a user's experiment too."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import rlplatform
from examples.regression import Regression
from rlplatform import InputError, Metric, Setup
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import SINE, rows, summary

HOOKED = SINE | {"experiment": f"{__name__}:Hooked"}


class Tally:
    count = 0

    def add(self):
        self.count += 1
        return self.count

    def close(self):
        raise OSError("stuck")


class Hooked(Regression):
    """It reads a file before the run starts, keeps it as a shard, and restarts a worker."""

    @classmethod
    @contextmanager
    def open_inputs(cls, config, start):
        with Path("opened.txt").open("a") as notes:
            print(start.purpose, start.resumed, file=notes)
        metric = Metric("eval/loss", "max", ranked=False)
        yield Setup(partial(cls, config, table=torch.arange(3)), metric, "abc", {"toy": "A toy."})

    @classmethod
    def predict_files(cls, model, paths):
        return {"files": len(paths)}, f"{len(paths)} files"

    def __init__(self, config, context, table):
        super().__init__(config, context)
        self.context, self.table, self.key, self.worker = context, table, None, context.spawn(Tally)

    def advance(self, target):
        if self.step == 7:
            self.worker.restart()
        (call,) = self.context.wait([self.worker.call("add")])
        step, metrics = super().advance(target)
        return step, metrics | {"total/calls": call.done() and call.result()}

    def save(self, checkpoint):
        super().save(checkpoint)
        if self.key:
            checkpoint.keep_shard(self.key)
        self.key = self.key or checkpoint.write_shard("table", self.table)
        checkpoint.write("key", self.key)

    def load(self, checkpoint):
        super().load(checkpoint)
        self.key = checkpoint.read("key")


def test_inputs_shards_workers_and_predict(call):
    first = rlplatform.run(HOOKED, steps=10)
    assert [row["total/calls"] for row in rows(first)[1:]] == [5, 3]
    result = rlplatform.run(HOOKED)
    assert Path("opened.txt").read_text().splitlines() == ["train False", "train True"]
    assert (summary(result)["data_fingerprint"], result.caveats) == ("abc", {"toy": "A toy."})
    assert summary(result)["best_step"] == 40
    last = checkpoint_manager.last(Store.open(result))
    assert last.read_shard(last.read("key")).tolist() == [0, 1, 2]
    assert len(list(Path(result, "replay").iterdir())) == 1
    assert "Closing Tally raised" in Path(result, "log.txt").read_text()
    assert call("predict", result.run, "a", "b")[:2] == (0, "2 files\n")


def test_predict_needs_predict_files(call):
    status, _, error = call("predict", rlplatform.run(SINE, steps=0).run, "a")
    assert status == 2 and "defines predict_files" in error


class NoAgent(rlplatform.rl.OffPolicyExperiment):
    pass


class WrongConfig(Regression):
    Config = dict


class NoMetric(Regression):
    metric = "eval/loss"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"experiment": NoAgent}, "must also define make_agent, make_policy"),
        ({"experiment": WrongConfig}, r"must be a subclass of rlplatform\.Config"),
        ({"experiment": NoMetric}, "must name the metric"),
        ({"base": "tdmpc", "space": {}}, "is a sweep"),
        ({"presett": "tdmpc"}, "check the spelling"),
        (3, "Give a preset's name"),
    ],
)
def test_a_config_that_names_no_whole_experiment_is_explained(config, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(config)
