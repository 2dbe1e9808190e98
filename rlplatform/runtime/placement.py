"""Which of a run's processes go where, and what they reserve."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from rlplatform.config.base import Config
from rlplatform.core.devices import gpu_share, named_device
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.experiment.interface import LedExperiment, Resources

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster

SMALLEST_SHARE = 1e-4  # of a GPU, that Ray can reserve
# What a rank reserves of its GPU, if workers need the rest. Over half, so no two ranks share one.
RANKS_SHARE = 0.51


class Misfit(Exception):
    """The workers have other sizes than were reserved. Its argument is the bundles that fit."""


@dataclass(frozen=True)
class Placement:
    config: Config
    device: str  # the setting, with `auto` resolved
    resources: Resources  # what the experiment declares
    learner: "Bundle | None"  # what it, or each rank, reserves. None keeps it in this process.
    workers: "list[Bundle]"  # what the workers that it spawns reserve
    remote: bool  # If True, the learner may be on another node, so it opens its data itself.
    in_a_trial: bool = False
    gang: bool = False  # The workers are reserved all at once, since other jobs may want the nodes.
    led: bool = False  # Only rank 0 runs the loop, and spawns workers.

    @property
    def device_in_worker(self) -> str:
        """Ray shows a worker only the GPUs that it was given, and numbers them from 0."""
        return self.config.device.partition(":")[0] if "cuda" in self.device else self.device

    def gpus_for_worker(self, asked: float) -> float:
        """A trial has reserved its workers' part of a GPU, which may be less than they ask for."""
        shared = self.in_a_trial and self.resources.gpus < 1
        return min(asked, SMALLEST_SHARE) if shared else _granted(asked, self.resources)

    @property
    def bundles(self) -> "list[Bundle]":
        learners = [self.learner] * max(1, self.resources.ranks) if self.learner else []
        return learners + self.workers


def place(config: Config, cluster: "Cluster | None", in_a_trial: bool = False) -> Placement:
    """`cluster` is None for an embedded Ray. Tune has already placed a trial's own process."""
    multi_node, settings = bool(cluster and cluster.is_multi_node), config._placement()
    # A robot that takes turns with it, or a device such as `cuda:1`, ties the learner to here.
    takes_turns = has_a_robot(config) and not config.env.realtime  # type: ignore[attr-defined]
    pinned = takes_turns or config.device not in ("auto", "cpu", "cuda")
    device, on_a_gpu = device_for(config, None if pinned else cluster)
    experiment = registry.experiment_class(config.experiment)
    needed = experiment.resources(config.model_copy(update={"device": device}))

    extra = settings.learner if multi_node else {}
    no_cpus_here = cluster and not cluster.this_node.get("CPU")
    learner = None
    if needed.ranks and config.runtime == "ray":
        if cluster:
            refuse_numbered_gpu(named_device(device), "ranks")
        gpus = device.startswith("cuda") * (RANKS_SHARE if shares_a_ranks_gpu(needed) else 1)
        learner = nonzero({"CPU": config.threads, "GPU": gpus} | extra)
        if needed.ranks > 1 and extra.get("GPU", 0) % 1:
            raise InputError(
                "placement.learner gives each rank part of a GPU, and NCCL refuses two ranks on "
                f"one. Give each a whole GPU, or set {ranks_key(config)}=1."
            )
    elif multi_node and not (pinned or in_a_trial) and (on_a_gpu or extra or no_cpus_here):
        gpus = round(1 - needed.gpus % 1, 4) if on_a_gpu else 0  # Its workers have the rest.
        learner = nonzero({"CPU": config.threads, "GPU": gpus} | extra)
    remote = multi_node and learner is not None

    if count := needed.workers:
        gpus = _granted(gpu_share(needed.gpus, count), needed)
        each = nonzero({"CPU": needed.cpus / count, "GPU": gpus})
        workers = [each | (settings.collectors if multi_node else {})] * count if each else []
    else:
        learners = [learner] * max(1, needed.ranks) if learner else []
        workers = _from_totals(needed, learners, cluster)
    # Tune has reserved the workers of a trial with its process, unless ranks spawn them.
    gang = bool(cluster and workers and (learner is not None or not in_a_trial))
    led = issubclass(experiment, LedExperiment)
    return Placement(config, device, needed, learner, workers, remote, in_a_trial, gang, led)


def _from_totals(
    needed: Resources, learners: "list[Bundle]", cluster: "Cluster | None"
) -> "list[Bundle]":
    """One bundle holds workers of any size. If no node is large enough, the totals are cut up."""
    totals = nonzero({"CPU": needed.cpus, "GPU": _granted(needed.gpus, needed)})
    if cluster and totals and (needed.gpus < 1 or needed.gpus % 1 == 0):  # Ray refuses 1.5 GPUs.
        from rlplatform.runtime.cluster import fits

        if fits([*learners, totals], cluster.nodes):
            return [totals]
    return in_pieces(totals)


def in_pieces(totals: "Bundle") -> "list[Bundle]":
    """Pieces of at most one CPU or GPU, which fit wherever the workers do."""
    return [{k: x / math.ceil(x)} for k, x in totals.items() for _ in range(math.ceil(x))]


def shares_a_ranks_gpu(needed: Resources) -> bool:
    """Workers that ask for at most half a GPU get it beside a rank, and need none of their own."""
    return needed.ranks > 1 and 0 < needed.gpus <= 0.5


def _granted(gpus: float, needed: Resources) -> float:
    """Beside a rank, half a GPU shrinks to what the rank has left."""
    return gpu_share(2 * (1 - RANKS_SHARE) * gpus, 1) if shares_a_ranks_gpu(needed) else gpus


def ranks_key(config: Config) -> str:
    """The setting that gives the number of ranks."""
    return "learners" if getattr(config, "learners", 1) != 1 else "workers"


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
