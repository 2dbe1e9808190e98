"""Ray Tune places a sweep's legs, reuses their processes, and notices when one dies.

Its own restore works from a stale snapshot, and repeats or loses trials. So it is never used: each
start makes a new Tuner, and the sweep's ledger says what there is to do.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch

from rlplatform.experiment import Resources
from rlplatform.runs.store import Store
from rlplatform.runtime.session import connected, quieten_for_now, set_for_now, starts_its_own
from rlplatform.runtime.slots import Slots

log = logging.getLogger(__name__)


class Driver(Protocol):
    def next(self) -> tuple[str, Any] | None:
        """A name, and the argument of a leg. None if there is nothing to start now."""

    def record(self, name: str, outcome: Any) -> None:
        """What the leg returned, or None if its process died."""

    def tick(self) -> None:
        """Called several times a second."""


def run_legs(driver: Driver, work: Callable[[Any], Any], slots: Slots, scratch: Store) -> None:
    """Until none is under way and the driver has no next."""
    ours = starts_its_own()
    needed = Resources(cpus=slots.total[0] * (slots.concurrency or 1) if ours else 0)
    visible = slots.device if slots.device.index is not None else torch.device("cpu")  # all GPUs
    with ExitStack() as stack:
        stack.callback(scratch.delete, "")
        stack.enter_context(connected(needed, 1, visible))
        import ray

        from rlplatform.runtime.tuner import fit

        if not ours:
            have = ray.cluster_resources()
            slots = slots.within(have.get("CPU", 0), have.get("GPU", 0))
        log.info("Up to %d trial(s) run at once, each with %s.", slots.concurrency, slots)
        for name, value in _QUIET.items():
            set_for_now(stack, os.environ, name, value)
        quieten_for_now(stack, logging.CRITICAL, "ray.tune", "ray.air", "ray.train")
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        fit(driver, work, slots, scratch.root, sys.path, str(Path.cwd()))


_QUIET = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner whatever the verbosity.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
