"""Where a run's learner works: in this process, in an actor on another node, or in ranks.

Ray is imported only where it is needed, so that `runtime=local` never loads it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlplatform.config.base import Config
from rlplatform.core.devices import choose_device, torch_threads
from rlplatform.core.stopping import Stop, abandoning
from rlplatform.runtime.local_context import LocalContext
from rlplatform.runtime.placement import Placement, has_a_robot, place
from rlplatform.runtime.session import connected, joined, starts_its_own
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Bundle, Cluster


class Executor:
    def __init__(self, config: Config, in_a_trial: bool, stack: ExitStack) -> None:
        """Joins a cluster at once, since its nodes decide where the data is opened."""
        self._config, self._in_a_trial, self._stack = config, in_a_trial, stack
        self._cluster = None
        if config.runtime == "ray" and not starts_its_own():
            stack.enter_context(joined())
            self._cluster = _current_cluster()
        self.placement = place(config, self._cluster, in_a_trial)
        # A robot must not start moving again without a person there.
        self.restarts = 0 if has_a_robot(config) else config._recovery().restarts

    @property
    def host(self) -> str:
        """The address at which the cluster's other nodes reach this one."""
        from ray.util import get_node_ip_address

        return get_node_ip_address()

    def check_cluster(self, run: Store) -> None:
        """Wait for a cluster's nodes, and refuse what they lack. A sweep has done so already."""
        if not (cluster := self._cluster) or self._in_a_trial:
            return
        from rlplatform.runtime.cluster import say_if_busy
        from rlplatform.runtime.shared_storage import refuse_unshared

        cluster.check_fits(self.placement.bundles)
        self.start(Stop())
        if cluster.autoscales and not cluster.startable and self.placement.remote:
            self.placement = place(self._config, _current_cluster())  # It has nodes by now.
        refuse_unshared(run.parent, [self._config] if self.placement.remote else [])
        say_if_busy(self.placement.bundles)

    def start(self, stop: Stop) -> None:
        """Wait for the cluster's nodes, or start an embedded Ray if none is running yet."""
        config, placement = self._config, self.placement
        if self._cluster:
            from rlplatform.runtime.cluster import ResourceRequest

            request = ResourceRequest(placement.bundles, config._placement().wait_seconds)
            request.wait(lambda: stop.requested)
        elif config.runtime == "ray" and starts_its_own():
            embedded = connected(placement.resources, config.threads, placement.device)
            with abandoning(lambda: stop.requested):
                self._stack.enter_context(embedded)
            _current_cluster().check_fits(placement.bundles)  # Ray may miss a GPU that torch sees.

    def regroup(self, workers: "list[Bundle]") -> None:
        """From the next start on, reserve these bundles for the workers."""
        self.placement = replace(self.placement, workers=workers)
        _current_cluster().check_fits(self.placement.bundles)

    def run_remotely(
        self, function: Callable[..., Any], stop: Stop, report: Callable[[Any], None]
    ) -> Any:
        """Call `function(context, report)` in an actor or in each rank, and return its result."""
        from rlplatform.runtime.relay import run_remotely

        if self.placement.resources.ranks:
            from rlplatform.runtime.ray_train import start_ranks

            return run_remotely(start_ranks, function, self.placement, stop, report)
        from rlplatform.runtime.learner_actor import start_learner

        return run_remotely(start_learner, function, self.placement, stop, report)


@contextmanager
def context_here(placement: Placement, stop: Stop) -> Iterator[LocalContext]:
    """The context for a learner in this process."""
    context = LocalContext(choose_device(placement.config.device), stop)
    if placement.config.runtime == "ray":
        from rlplatform.runtime.ray_context import RayContext

        context = RayContext(context.device, stop, placement)
    with torch_threads(placement.config.threads), closing(context):
        yield context


@contextmanager
def open_context(config: Config, stop: Stop) -> Iterator[LocalContext]:
    """The context for an experiment that is built in this process and writes nothing."""
    placement = place(config, None)
    with ExitStack() as stack:
        if config.runtime == "ray":
            stack.enter_context(connected(placement.resources, config.threads, placement.device))
            _current_cluster().check_fits(placement.workers)
        yield stack.enter_context(context_here(placement, stop))


def _current_cluster() -> "Cluster":
    from rlplatform.runtime.cluster import Cluster

    return Cluster.current()
