"""What a sweep's trial reserves, and how many of them run at once."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from rlplatform.config.base import Config
from rlplatform.core import machine
from rlplatform.core.devices import named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.runtime.placement import device_for, has_a_robot
from rlplatform.runtime.session import refuse_ranks, starts_its_own

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster
    from rlplatform.sweeps.config import Budget

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slots:
    """The most that any trial needs, each as CPUs and GPUs."""

    own: tuple[float, float]  # the trial's process
    actors: tuple[float, float]  # in the trial's placement group
    ranks: tuple[float, float]  # in Ray Train's own
    concurrency: int | None
    device: torch.device
    sharing: bool  # whether the trial's own GPU may shrink to fit `concurrency`
    rank_count: int = 0
    learner: "Bundle" = field(default_factory=dict)  # what `placement` adds, on a cluster
    collectors: "Bundle" = field(default_factory=dict)  # for all of a trial's

    @property
    def group(self) -> tuple["Bundle", "Bundle"]:
        """What Tune reserves for the trial's process, and for its actors."""
        own = _bundle(*self.own) | ({} if self.rank_count else self.learner)
        return own, _bundle(*self.actors) | (self.collectors if any(self.actors) else {})

    @property
    def bundles(self) -> list["Bundle"]:
        rank = _bundle(*(each / (self.rank_count or 1) for each in self.ranks)) | self.learner
        return [*self.group, *[rank] * self.rank_count]

    @property
    def total(self) -> tuple[float, float]:
        cpus, gpus = map(sum, zip(self.own, self.actors, self.ranks, strict=True))
        return cpus, gpus

    def __str__(self) -> str:
        return "{:g} CPU(s) and {:g} GPU(s)".format(*self.total)

    def within(self, cpus: float, gpus: float, stretch: int = 1) -> "Slots":
        """With the concurrency that fits. One that was asked for may `stretch` the CPUs."""
        own, (need_cpus, need_gpus) = self.own, self.total
        if self.sharing and self.concurrency and gpus:
            own = (own[0], math.floor(100 / math.ceil(self.concurrency / gpus)) / 100 or 0.01)
            need_gpus += own[1] - self.own[1]
        on_gpus = gpus // need_gpus if need_gpus else math.inf
        if 0 < need_gpus < 1:  # A share lies whole on one GPU.
            on_gpus = gpus * int(1 / need_gpus + 1e-6)
        most = int(min(stretch * cpus // need_cpus, on_gpus))
        if not most:
            raise InputError(
                f"A trial needs {self}, and there are {cpus:g} and {gpus:g}. Lower `workers` or "
                "`threads`, change the device or budget.gpus, or add nodes."
            )
        if self.concurrency and self.concurrency > most:
            log.warning("Only %d trials fit at once, and not %d.", most, self.concurrency)
        count = min(self.concurrency or max(1, int(cpus // need_cpus)), most)
        return replace(self, own=own, concurrency=count, sharing=False)


def _bundle(cpus: float, gpus: float) -> "Bundle":
    return {kind: amount for kind, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


def slots_for(
    configs: Sequence[Config], budget: "Budget", cluster: "Cluster | None" = None
) -> Slots:
    """On a Ray of our own they are final. A cluster's are known only once it is joined."""
    configs = [each.model_copy(update={"device": device_for(each, cluster)[0]}) for each in configs]
    devices = {named_device(config.device) for config in configs}
    asked = configs[0]._placement() if cluster and cluster.is_spread else None
    learner, rank_count = dict(asked.learner if asked else {}), 0
    own_gpus, own_cpus = learner.pop("GPU", None), learner.pop("CPU", 0)
    device = max(devices, key=lambda each: each.type == "cuda")
    on_gpu = device.type == "cuda"
    needs: list[tuple[float, ...]] = []
    for config in configs:
        needed = registry.experiment_class(config.experiment).resources(config)
        refuse_ranks(config, needed.ranks)
        spawns = (needed.cpus, needed.gpus) if config.runtime == "ray" else (0, 0)
        if needed.ranks > 1:  # The trial's process only waits, and a CPU for it could deadlock.
            each = own_cpus or config.threads, own_gpus or int(on_gpu)
            rank_count = max(rank_count, needed.ranks)
            needs.append((0, 0, 0, 0, *(needed.ranks * each[i] + spawns[i] for i in (0, 1))))
        else:  # A learner and its collectors take turns, so they count once.
            share = budget.gpus or own_gpus or on_gpu * max(0.01, 1 - spawns[1])
            needs.append((max(own_cpus, config.threads - spawns[0]), share, *spawns, 0, 0))
    most = [max(column) for column in zip(*needs, strict=True)]
    own, actors, ranks = zip(most[::2], most[1::2], strict=True)
    concurrency = budget.concurrency
    if any(map(has_a_robot, configs)):
        if (concurrency or 1) > 1:
            raise InputError("env.exclusive allows one trial at a time. Set budget.concurrency=1.")
        concurrency = 1
    workers = max(config.workers for config in configs)
    collectors = {k: workers * x for k, x in asked.collectors.items()} if asked else {}
    sharing = bool(own[1]) and not (budget.gpus or own_gpus)
    slots = Slots(own, actors, ranks, concurrency, device, sharing, rank_count, learner, collectors)
    if not starts_its_own():
        return slots
    gpus = torch.cuda.device_count() if device.index is None else 1
    return slots.within(
        max(machine.cores(), min(slots.total[0] / 2, os.cpu_count() or 1)), gpus, stretch=2
    )
