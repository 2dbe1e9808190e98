"""What a sweep's trial reserves, how many trials run at once, and the Ray that they run on."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from rlplatform.config.base import Config
from rlplatform.core import machine
from rlplatform.core.devices import choose_device, named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.experiment.interface import Resources
from rlplatform.runtime.placement import (
    device_for,
    has_a_robot,
    place,
    refuse_numbered_gpu,
    shares_a_ranks_gpu,
)
from rlplatform.runtime.session import connected, joined, refuse_ranks, starts_its_own
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster
    from rlplatform.runtime.tuner import JobSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slots:
    """The most that any trial of a sweep needs. Each pair is CPUs and GPUs."""

    own: tuple[float, float]  # for the trial's process
    actors: tuple[float, float]  # for the workers that it spawns, in its placement group
    ranks: tuple[float, float]  # for all its ranks and their workers, in Ray Train's group
    concurrency: int | None
    device: torch.device
    can_share_gpu: bool  # The trial's share of a GPU may shrink to fit `concurrency`.
    gang: "list[Bundle]"  # the bundles of Ray Train's group: the ranks, and their workers
    learner: "Bundle"  # what `placement.learner` adds on a cluster
    collectors: "Bundle"  # what `placement.collectors` adds, for all of a trial's collectors

    @property
    def group(self) -> tuple["Bundle", "Bundle"]:
        """What Tune reserves for the trial's process, and for its actors."""
        own = _bundle(*self.own) | ({} if self.gang else self.learner)
        return own, _bundle(*self.actors) | (self.collectors if any(self.actors) else {})

    @property
    def bundles(self) -> list["Bundle"]:
        return [*self.group, *self.gang]

    @property
    def total(self) -> tuple[float, float]:
        cpus, gpus = map(sum, zip(self.own, self.actors, self.ranks, strict=True))
        return cpus, round(gpus, 4)

    def __str__(self) -> str:
        return "{:g} CPU(s) and {:g} GPU(s)".format(*self.total)

    def sharing(self, share: float) -> "Slots":
        """Reserve this much of a GPU in all, for the trial's process and its actors."""
        actors = self.actors[1] and max(math.floor(1e3 * share * self.actors[1]) / 1e3, 0.005)
        own = self.own[0], round(share - actors, 3)
        return replace(self, own=own, actors=(self.actors[0], actors), can_share_gpu=False)

    def within(self, cpus: float, gpus: float, oversubscription: int = 1) -> "Slots":
        """Settle the concurrency. Only one that the user set may oversubscribe the CPUs."""
        if self.can_share_gpu and self.concurrency and gpus:
            share = math.floor(100 / math.ceil(self.concurrency / gpus)) / 100 or 0.01
            return self.sharing(share).within(cpus, gpus, oversubscription)
        need_cpus, need_gpus = self.total
        on_gpus = gpus // need_gpus if need_gpus else math.inf
        if 0 < need_gpus < 1:  # A share cannot be split between two GPUs.
            on_gpus = gpus * int(1 / need_gpus + 1e-6)
        most = int(min(oversubscription * cpus // need_cpus, on_gpus))
        if not most:
            raise InputError(
                f"A trial needs {self}, and there are {cpus:g} and {gpus:g}. Lower `workers` or "
                "`threads`, change the device or budget.gpus, or add nodes."
            )
        if self.concurrency and self.concurrency > most:
            log.warning("Only %d trials fit at once, and not %d.", most, self.concurrency)
        count = min(self.concurrency or max(1, int(cpus // need_cpus)), most)
        return replace(self, concurrency=count, can_share_gpu=False)


def _bundle(cpus: float, gpus: float) -> "Bundle":
    return {kind: amount for kind, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


def _size(bundles: Sequence["Bundle"]) -> list[float]:
    return [sum(each.get(kind, 0) for each in bundles) for kind in ("GPU", "CPU")]


def slots_for(
    configs: Sequence[Config],
    concurrency: int | None = None,
    gpu_share: float | None = None,
    cluster: "Cluster | None" = None,
) -> Slots:
    """For an embedded Ray the result is final. For a cluster, `within` has yet to be applied."""
    configs = [each.model_copy(update={"device": device_for(each, cluster)[0]}) for each in configs]
    devices = {named_device(config.device) for config in configs}
    asked = configs[0]._placement() if cluster and cluster.is_multi_node else None
    learner, gang = dict(asked.learner if asked else {}), list["Bundle"]()
    own_gpus, own_cpus = learner.pop("GPU", None), learner.pop("CPU", 0)
    device = max(devices, key=lambda each: each.type == "cuda")
    on_gpu = device.type == "cuda"
    needs: list[tuple[float, ...]] = []  # CPUs and GPUs for the process, its actors and its ranks
    for config in configs:
        needed = registry.experiment_class(config.experiment).resources(config)
        refuse_ranks(config, needed.ranks)
        spawns = (needed.cpus, needed.gpus) if config.runtime == "ray" else (0, 0)
        if needed.ranks > 1:  # The trial's process only waits, and a CPU for it could deadlock.
            each = own_cpus or config.threads, own_gpus or int(on_gpu)
            gang = max(gang, place(config, cluster, in_a_trial=True).bundles, key=_size)
            spawns = spawns[0], 0 if shares_a_ranks_gpu(needed) else spawns[1]
            needs.append((0, 0, 0, 0, *(needed.ranks * each[i] + spawns[i] for i in (0, 1))))
        else:  # A learner and its collectors take turns, so they count once.
            share = gpu_share or own_gpus or (max(0.01, 1 - spawns[1]) if on_gpu else 0)
            needs.append((max(own_cpus, config.threads - spawns[0]), share, *spawns, 0, 0))
    most = [max(column) for column in zip(*needs, strict=True)]
    own, actors, ranks = zip(most[::2], most[1::2], strict=True)
    if any(map(has_a_robot, configs)):
        if (concurrency or 1) > 1:
            raise InputError("env.exclusive allows one trial at a time. Set budget.concurrency=1.")
        concurrency = 1
    workers = max(config.workers for config in configs)
    collectors = {k: workers * x for k, x in asked.collectors.items()} if asked else {}
    slots = Slots(own, actors, ranks, concurrency, device, False, gang, learner, collectors)
    if own[1] and actors[1] < 1 and (gpu_share or not own_gpus):
        slots = replace(slots.sharing(gpu_share or 1), can_share_gpu=not gpu_share)
    if not starts_its_own():
        refuse_numbered_gpu(device, "trials")
        return slots
    choose_device(str(device))
    cpus = max(machine.cores(), min(slots.total[0] / 2, os.cpu_count() or 1))
    gpus = torch.cuda.device_count() if device.index is None else 1
    return slots.within(cpus, gpus, oversubscription=2)


@contextmanager
def available_slots(
    configs: Sequence[Config], concurrency: int | None, gpu_share: float | None, folder: Store
) -> Iterator[Slots]:
    """If there is a cluster, join it and wait until its nodes can hold a trial."""
    if starts_its_own():
        yield slots_for(configs, concurrency, gpu_share)
        return
    with joined():
        from rlplatform.runtime.cluster import Cluster, ResourceRequest
        from rlplatform.runtime.shared_storage import refuse_unshared

        for _ in range(2):  # An autoscaled cluster may show its resources only once a node is up.
            slots = slots_for(configs, concurrency, gpu_share, cluster := Cluster.current())
            cluster.check_fits(slots.bundles)
            ResourceRequest(slots.bundles, configs[0]._placement().wait_seconds).wait(lambda: False)
        refuse_unshared(folder, configs)
        cpus, gpus = cluster.total("CPU"), cluster.total("GPU")
        if cluster.autoscales and not cluster.startable:
            cpus, gpus = (each * (concurrency or 1) for each in (cpus, gpus))
        yield slots.within(cpus, gpus)


def run_jobs(source: "JobSource", slots: Slots, wait_seconds: float) -> None:
    """Run jobs on Tune. If no cluster was joined, start a Ray that is large enough for them."""
    needed = Resources(cpus=slots.total[0] * (slots.concurrency or 1))
    device = "cpu" if slots.device.index is None else str(slots.device)  # "cpu" hides no GPU.
    with connected(needed, 1, device) if starts_its_own() else nullcontext():
        from rlplatform.runtime.tuner import run_on_tune

        run_on_tune(source, slots, wait_seconds)
