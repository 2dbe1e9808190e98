"""Ray Tune places a sweep's legs, reuses their processes, and notices when one dies.

Its own restore works from a stale snapshot, and repeats or loses trials. So it is never used: each
start makes a new Tuner, and the sweep's ledger says what there is to do.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol

from rlplatform.config.base import Config
from rlplatform.core.stopping import Stop
from rlplatform.experiment.interface import Resources
from rlplatform.runtime.session import connected, joined, starts_its_own
from rlplatform.runtime.slots import Slots, slots_for
from rlplatform.runtime.temporary import quieten_for_now, set_for_now
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    from rlplatform.sweeps.config import Budget

log = logging.getLogger(__name__)


class Driver(Protocol):
    stop: Stop

    def next(self) -> tuple[str, Any] | None:
        """A name, and the argument of a leg. None if there is nothing to start now."""

    def record(self, name: str, outcome: Any) -> None:
        """What the leg returned, or None if its process died."""

    def tick(self) -> None:
        """Called several times a second."""


@contextmanager
def slots_in_reach(
    configs: Sequence[Config], budget: "Budget", folder: Store, wanted: bool
) -> Iterator[Slots]:
    """A cluster is joined, and has room for a trial, if any is `wanted`."""
    if starts_its_own() or not wanted:
        yield slots_for(configs, budget)
        return
    with joined():
        from rlplatform.runtime.cluster import Cluster, ResourceRequest
        from rlplatform.runtime.shared_storage import refuse_unshared

        for _ in range(2):  # The first nodes may be the only way to learn what the nodes are like.
            slots = slots_for(configs, budget, cluster := Cluster.look())
            cluster.refuse(slots.bundles)
            ResourceRequest(slots.bundles, configs[0]._placement().wait_seconds).wait(lambda: False)
        refuse_unshared(folder, configs)
        cpus, gpus = cluster.total("CPU"), cluster.total("GPU")
        if cluster.grows and not cluster.possible:
            cpus, gpus = (each * (budget.concurrency or 1) for each in (cpus, gpus))
        yield slots.within(cpus, gpus)


def run_segments(driver: Driver, work: Callable[[Any], Any], slots: Slots, seconds: float) -> None:
    """Until none is under way and the driver has no next. Lost nodes get `seconds` to return."""
    with ExitStack() as stack:
        if starts_its_own():
            needed = Resources(cpus=slots.total[0] * (slots.concurrency or 1))
            visible = str(slots.device) if slots.device.index is not None else "cpu"  # all GPUs
            stack.enter_context(connected(needed, 1, visible))
        from rlplatform.runtime.cluster import ResourceRequest
        from rlplatform.runtime.tuner import fit

        log.info("Up to %d trial(s) run at once, each with %s.", slots.concurrency, slots)
        for name, value in _QUIET.items():
            set_for_now(stack, os.environ, name, value)
        quieten_for_now(stack, logging.CRITICAL, "ray.tune", "ray.air", "ray.train")
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        scratch = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback((room := ResourceRequest(slots.bundles, seconds)).withdraw)
        fit(driver, work, slots, scratch, room)


_QUIET = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner whatever the verbosity.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
