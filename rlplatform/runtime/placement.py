"""Which of a run's processes go where, and what they reserve."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from rlplatform.config.base import Config
from rlplatform.core.devices import gpu_share, named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.experiment.interface import Resources

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster

SMALLEST_SHARE = 1e-4  # of a GPU, that Ray can reserve


@dataclass(frozen=True)
class Placement:
    config: Config
    device: str  # the setting, with `auto` resolved
    resources: Resources  # what the experiment declares
    learner: "Bundle | None"  # what it, or each rank, reserves. None keeps it in this process.
    workers: "list[Bundle]"  # what the workers that it spawns reserve
    remote: bool  # If True, the learner may be on another node, so it opens its data itself.
    in_a_trial: bool = False

    @property
    def device_in_worker(self) -> str:
        """Ray shows a worker only the GPUs that it was given, and numbers them from 0."""
        return self.config.device.partition(":")[0] if "cuda" in self.device else self.device

    def gpus_for_worker(self, asked: float) -> float:
        """A trial has reserved its workers' part of a GPU, which may be less than they ask for."""
        shared = self.in_a_trial and self.resources.gpus < 1
        return min(asked, SMALLEST_SHARE) if shared else asked

    @property
    def bundles(self) -> "list[Bundle]":
        learners = [self.learner] * max(1, self.resources.ranks) if self.learner else []
        return learners + self.workers


def place(config: Config, cluster: "Cluster | None", in_a_trial: bool = False) -> Placement:
    """`cluster` is None for an embedded Ray. Tune has already placed a trial's own process."""
    multi_node, settings = bool(cluster and cluster.is_multi_node), config._placement()
    # A robot, or a device such as `cuda:1`, ties the learner to this machine.
    pinned = has_a_robot(config) or config.device not in ("auto", "cpu", "cuda")
    device, on_a_gpu = device_for(config, None if pinned else cluster)
    experiment = registry.experiment_class(config.experiment)
    needed = experiment.resources(config.model_copy(update={"device": device}))
    if count := needed.workers:
        each = nonzero({"CPU": needed.cpus / count, "GPU": gpu_share(needed.gpus, count)})
        workers = [each | (settings.collectors if multi_node else {})] * count if each else []
    else:  # Only totals are known. Pieces of at most one CPU or GPU fit wherever the workers do.
        totals = {"CPU": needed.cpus, "GPU": needed.gpus}
        workers = [{k: x / math.ceil(x)} for k, x in totals.items() for _ in range(math.ceil(x))]

    extra = settings.learner if multi_node else {}
    no_cpus_here = cluster and not cluster.this_node.get("CPU")
    learner = None
    if needed.ranks and config.runtime == "ray":
        if cluster:
            refuse_numbered_gpu(named_device(device), "ranks")
        learner = nonzero({"CPU": config.threads, "GPU": int(device.startswith("cuda"))} | extra)
        if needed.ranks > 1 and learner.get("GPU", 0) % 1:
            raise InputError(
                "placement.learner gives each rank part of a GPU, and NCCL refuses two ranks on "
                "one. Give each a whole GPU, or set workers=1."
            )
    elif multi_node and not (pinned or in_a_trial) and (on_a_gpu or extra or no_cpus_here):
        gpus = round(1 - needed.gpus % 1, 4) if on_a_gpu else 0  # Its workers have the rest.
        learner = nonzero({"CPU": config.threads, "GPU": gpus} | extra)
    remote = multi_node and learner is not None
    return Placement(config, device, needed, learner, workers, remote, in_a_trial)


def refuse_numbered_gpu(device: torch.device, processes: str) -> None:
    """An embedded Ray is started with only the GPU that was named. A cluster has all of its own."""
    if device.index:
        raise InputError(
            f"device is {device}, but a Ray cluster chooses the GPUs of {processes} itself. Set "
            "device=cuda, or unset RAY_ADDRESS to run on that GPU of this machine."
        )


def nonzero(bundle: "Bundle") -> "Bundle":
    return {kind: amount for kind, amount in bundle.items() if amount}


def has_a_robot(config: Config) -> bool:
    return getattr(getattr(config, "env", None), "exclusive", False)


def device_for(config: Config, cluster: "Cluster | None") -> tuple[str, bool]:
    """The device, and whether it is a GPU that Ray must find on one of the nodes."""
    if cluster and cluster.is_multi_node and config.device in ("auto", "cuda"):
        if cluster.total("GPU") or (config.device == "cuda" and cluster.autoscales):
            return "cuda", True
        if config.device == "auto" and not cluster.this_node.get("CPU"):
            return "cpu", False
    return str(named_device(config.device)), False
