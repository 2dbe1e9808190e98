"""Data-parallel ranks as plain processes, with the real `RankContext` and no Ray.

Run as a module, it is one such rank.
"""

import os
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from ray import cloudpickle

from rlplatform.core.faults import WorkerDied
from rlplatform.core.stopping import Stop
from rlplatform.runtime.executor import Executor
from rlplatform.runtime.local_context import LocalContext
from rlplatform.runtime.ray_context import RankContext
from tests.forking import Forked
from tests.helpers import PATIENCE


class ContextWithoutRay(RankContext):
    """Its workers are plain objects in the rank's own process."""

    spawn, wait, close = LocalContext.spawn, LocalContext.wait, LocalContext.close


def run_ranks(function, placement, report):
    """Call `function(context, report)` in each rank, and return what rank 0 does."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "job").write_bytes(cloudpickle.dumps((function, placement)))
        ranks = []
        for rank in range(placement.resources.ranks):
            ranks.append(
                stack.enter_context(Forked(["-m", __name__, folder, str(rank)], environment))
            )
            stack.callback(ranks[-1].kill)
        statuses = [rank.wait(PATIENCE) for rank in ranks]
        if min(statuses) < 0:
            raise WorkerDied("A worker died")
        if Path(folder, "error").exists():
            raise cloudpickle.loads(Path(folder, "error").read_bytes())
        assert not any(statuses)
        events, result = cloudpickle.loads(Path(folder, "result0").read_bytes())
    for event in events:
        report(event)
    return result


@contextmanager
def on_gloo():
    """Meanwhile, a run with `runtime=ray` has these ranks in place of Ray Train's."""

    def run_remotely(executor, function, stop, report):
        return run_ranks(function, executor.placement, report)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "start", lambda executor, stop: None)
        patch.setattr(Executor, "check_cluster", lambda executor, run: None)
        patch.setattr(Executor, "run_remotely", run_remotely)
        yield


def _be_a_rank(folder, rank):
    function, placement = cloudpickle.loads(Path(folder, "job").read_bytes())
    torch.set_num_threads(placement.config.threads)
    rendezvous, size = Path(folder, "rendezvous").as_uri(), placement.resources.ranks
    torch.distributed.init_process_group("gloo", rendezvous, None, size, int(rank))
    events = []
    try:
        with closing(ContextWithoutRay(torch.device("cpu"), Stop(), placement)) as context:
            result = function(context, events.append)
    except Exception as error:
        with suppress(FileExistsError), Path(folder, "error").open("xb") as first:
            first.write(cloudpickle.dumps(error))
        raise
    Path(folder, f"result{rank}").write_bytes(cloudpickle.dumps((events, result)))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
