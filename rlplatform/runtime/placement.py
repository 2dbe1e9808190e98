"""Which of a run's processes go where, and what they reserve."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlplatform.config.base import Config
from rlplatform.core.devices import gpu_share, named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.experiment.interface import Resources

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster


@dataclass(frozen=True)
class Placement:
    device: str  # the setting, with `auto` settled
    needed: Resources
    learner: "Bundle | None"  # for it, or for each rank. None keeps it in this process.
    workers: "list[Bundle]"  # those that it spawns
    apart: bool  # The learner may be on another node, so it opens its data itself.
    exact: bool  # `workers` are just what will be spawned, and not only their sum.

    @property
    def bundles(self) -> "list[Bundle]":
        learners = [self.learner] * max(1, self.needed.ranks) if self.learner else []
        return learners + self.workers


def place(config: Config, cluster: "Cluster | None", in_a_trial: bool = False) -> Placement:
    """`cluster` is None for a Ray of our own. A trial's process has been placed already."""
    spread, asked = bool(cluster and cluster.is_spread), config._placement()
    wired, on_a_bare_head = is_wired(config), cluster and not cluster.own.get("CPU")
    device, on_a_gpu = device_for(config, None if wired else cluster)
    experiment = registry.experiment_class(config.experiment)
    needed = experiment.resources(config.model_copy(update={"device": device}))
    extra = asked.learner if spread else {}
    if count := needed.workers:
        each = _nonzero({"CPU": needed.cpus / count, "GPU": gpu_share(needed.gpus, count)})
        workers = [each | (asked.collectors if spread else {})] * count if each else []
    else:  # Pieces of one CPU or GPU are the finest, so this never asks for more than is due.
        totals = {"CPU": needed.cpus, "GPU": needed.gpus}
        workers = [{k: x / math.ceil(x)} for k, x in totals.items() for _ in range(math.ceil(x))]

    learner: Bundle | None = None
    if needed.ranks and config.runtime == "ray":
        learner = {"CPU": config.threads, "GPU": int(device.startswith("cuda"))} | extra
        if needed.ranks > 1 and learner["GPU"] % 1:
            raise InputError(
                "placement.learner gives each rank part of a GPU, and NCCL refuses two ranks on "
                "one. Give each a whole GPU, or set workers=1."
            )
    elif spread and not (wired or in_a_trial) and (on_a_gpu or extra or on_a_bare_head):
        left = round(1 - needed.gpus % 1, 4)  # Its workers have the rest of that GPU.
        learner = {"CPU": config.threads, "GPU": left * on_a_gpu} | extra
    apart = spread and learner is not None
    exact = needed.workers is not None
    return Placement(device, needed, learner and _nonzero(learner), workers, apart, exact)


def _nonzero(bundle: "Bundle") -> "Bundle":
    return {kind: amount for kind, amount in bundle.items() if amount}


def is_wired(config: Config) -> bool:
    """Whether the learner needs this very machine: for its robot, or a device that it names."""
    return has_a_robot(config) or config.device not in ("auto", "cpu", "cuda")


def has_a_robot(config: Config) -> bool:
    return getattr(getattr(config, "env", None), "exclusive", False)


def device_for(config: Config, cluster: "Cluster | None") -> tuple[str, bool]:
    """The device, and whether that is a GPU which Ray is to find."""
    if cluster and cluster.is_spread and config.device in ("auto", "cuda"):
        if cluster.total("GPU") or (config.device == "cuda" and cluster.grows):
            return "cuda", True
        if config.device == "auto" and not cluster.own.get("CPU"):
            return "cpu", False
    return str(named_device(config.device)), False
