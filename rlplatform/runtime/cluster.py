"""The nodes that a cluster has or can start, and waiting until they have room for a run."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import psutil
import ray
import yaml
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlplatform.core.errors import InputError
from rlplatform.core.faults import NodesUnavailable

log = logging.getLogger(__name__)
Bundle = dict[str, float]  # what one process reserves, or what one node has
REMINDER_SECONDS = 60
_MOST_NODES = 1024  # At most this many nodes of one type are counted.


@dataclass(frozen=True)
class Cluster:
    nodes: list[Bundle]
    this_node: Bundle
    autoscales: bool
    startable: list[Bundle]  # the workers that its autoscaler may start, where that is known

    @staticmethod
    def current() -> "Cluster":
        context, nodes = ray.get_runtime_context(), alive_nodes()
        startable = _autoscaled(context.gcs_address, (context.get_node_id(), context.get_job_id()))
        own = nodes.get(context.get_node_id(), {})
        # KubeRay runs its autoscaler in a container of its own, and turns Ray's usual one off.
        kuberay = "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "")
        bare = not any(node.get("CPU") for node in nodes.values())
        return Cluster(list(nodes.values()), own, bool(startable) or kuberay or bare, startable)

    @property
    def is_multi_node(self) -> bool:
        return self.autoscales or len(self.nodes) > 1

    @property
    def largest(self) -> list[Bundle]:
        return [self.this_node, *self.startable] if self.startable else self.nodes

    def total(self, kind: str) -> float:
        """The most of a resource that it has now, or can have."""
        return max(_sum(each)[kind] for each in (self.nodes, self.largest))

    def check_fits(self, bundles: Sequence[Bundle]) -> None:
        """Ray would wait for ever for resources that the cluster will never have."""
        if fits(bundles, self.nodes) or fits(bundles, self.largest):
            return
        if self.autoscales and not self.startable:
            return
        remedy = (
            "Lower `workers`, `threads` or any `learners`, change the device or `placement`, or "
            "add nodes."
        )
        has = "can grow to" if self.autoscales else "has"
        for kind, amount in _sum(bundles).items():
            if amount > self.total(kind) + 1e-6:
                raise InputError(
                    f"The workers need {_amount(kind, amount)}, and the Ray cluster {has} "
                    f"{self.total(kind):g}. {remedy}"
                )
        raise InputError(
            f"The workers need {describe(bundles)}, each on one node, and the cluster's nodes "
            f"cannot hold that. {remedy}"
        )


class ResourceRequest:
    """Resources that a run needs. While the nodes lack them, it asks the autoscaler for more."""

    def __init__(self, bundles: Sequence[Bundle], seconds: float) -> None:
        self.bundles, self._seconds = [each for each in bundles if each], seconds
        self._request: PlacementGroup | None = None
        self._requested_at = self._logged_at = self._checked_at = 0.0

    def wait(self, stopping: Callable[[], bool]) -> None:
        try:
            while not self.check():
                if stopping():
                    raise InterruptedError("The nodes had not come.")
                time.sleep(0.2)
        finally:
            self.withdraw()

    def check(self) -> bool:
        """Whether the nodes are large enough, even if busy. Ray is asked at most once a second."""
        if (now := time.monotonic()) < self._checked_at + 1:
            return not self._request
        self._checked_at = now
        if fits(self.bundles, list(alive_nodes().values())):
            if self._request:
                log.info("The nodes have come, after %.0f s.", now - self._requested_at)
            self.withdraw()
            return True
        if not self._request:
            self._request = ray.util.placement_group(self.bundles)
            self._requested_at, self._logged_at = now, 0
        if (left := self._requested_at + self._seconds - now) <= 0:
            self.withdraw()
            raise NodesUnavailable(
                f"No nodes with {describe(self.bundles)} came in {self._seconds:g} s. `ray status` "
                "may say why. Repeat the command to go on, with a larger placement.wait_seconds "
                "if they are only slow."
            )
        if not self._logged_at or now > self._logged_at + REMINDER_SECONDS:
            log.info("Waiting for nodes with %s, for %.0f s more.", describe(self.bundles), left)
            self._logged_at = now
        return False

    def withdraw(self) -> None:
        if self._request:
            ray.util.remove_placement_group(self._request)
            self._request, self._checked_at = None, 0.0


def alive_nodes() -> dict[str, Bundle]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def on_node(node: str | None = None) -> NodeAffinitySchedulingStrategy:
    """Schedule on the given node, or by default on the node of this process."""
    return NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), False)


def as_options(bundle: Bundle) -> dict[str, object]:
    rest = dict(bundle)
    named = {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0)}
    return named | {"memory": rest.pop("memory", None), "resources": rest}


def fits(bundles: Sequence[Bundle], nodes: Sequence[Bundle]) -> bool:
    """Whether each bundle fits whole on a node. The most demanding bundles are placed first."""
    free = [Counter(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (len(b), b.get("GPU", 0), b.get("CPU", 0)))[::-1]:
        able = (node for node in free if all(node[k] >= x - 1e-6 for k, x in bundle.items()))
        if (node := next(able, None)) is None:
            return False
        node.subtract(bundle)
    return True


def say_if_busy(bundles: Sequence[Bundle]) -> None:
    free = ray.available_resources()
    for kind, amount in _sum(bundles).items():
        if amount > free.get(kind, 0) + 1e-6:
            log.info("Waiting for %s, while other jobs use the cluster.", _amount(kind, amount))


def describe(bundles: Sequence[Bundle]) -> str:
    each = (" and ".join(_amount(*pair) for pair in bundle.items()) for bundle in bundles if bundle)
    return ", and ".join(f"{n} × {text}" if n > 1 else text for text, n in Counter(each).items())


def _amount(kind: str, amount: float) -> str:
    plural = kind in ("CPU", "GPU") and amount != 1
    return f"{amount:g} {kind}s" if plural else f"{amount:g} {kind}"


def _sum(bundles: Sequence[Bundle]) -> Counter[str]:
    return sum(map(Counter, bundles), Counter())


@lru_cache(1)
def _autoscaled(address: str, cache_key: object) -> list[Bundle]:
    """Ray does not publish its autoscaler's node types. On the head, its file can be read."""
    port = address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        if flags.get("--gcs-address", "").endswith(f":{port}") and "--autoscaling-config" in flags:
            with suppress(OSError, yaml.YAMLError, KeyError):
                file = Path(flags["--autoscaling-config"]).expanduser()
                return _workers_in(yaml.safe_load(file.read_text()))
    return []


def _workers_in(config: dict) -> list[Bundle]:
    """Empty, meaning unknown, if any type of node does not declare its resources."""
    most, workers = min(config.get("max_workers", _MOST_NODES), _MOST_NODES), []
    for name, kind in config["available_node_types"].items():
        if name != config["head_node_type"]:
            if not kind.get("resources"):
                return []
            workers += [kind["resources"]] * min(kind.get("max_workers", most), most)
    return workers
