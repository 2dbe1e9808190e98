"""Where a run's work is done: in this process, in an actor, or in ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from rlplatform.config.base import Config
from rlplatform.core.stopping import Stop
from rlplatform.runtime.placement import place
from rlplatform.runtime.session import connected, context_here, joined, starts_its_own
from rlplatform.storage.store import Store

if TYPE_CHECKING:
    from rlplatform.runtime.cluster import Cluster, ResourceRequest


@contextmanager
def open_executor(config: Config, in_a_trial: bool) -> Iterator["Executor"]:
    """A cluster is joined at once, as its nodes decide where the data is opened.

    A Ray of our own is started only when there is work for it, after every check.
    """
    with ExitStack() as stack:
        cluster = None
        if config.runtime == "ray" and not starts_its_own():
            stack.enter_context(joined())
            from rlplatform.runtime.cluster import Cluster

            cluster = Cluster.look()
        yield Executor(config, cluster, in_a_trial, stack)


class Executor:
    def __init__(
        self, config: Config, cluster: "Cluster | None", in_a_trial: bool, stack: ExitStack
    ) -> None:
        self._config, self._cluster, self._in_a_trial = config, cluster, in_a_trial
        self._stack = stack
        self.placed = place(config, cluster, in_a_trial)

    def secure(self, run: Store) -> None:
        """Wait for a cluster's nodes, and refuse what they lack. A sweep has done so already."""
        if not self._cluster or self._in_a_trial:
            return
        from rlplatform.runtime.cluster import Cluster, say_if_busy
        from rlplatform.runtime.sharing import refuse_unshared

        self._cluster.refuse(self.placed.bundles)
        self._room().wait(lambda: False)
        if self._cluster.grows and not self._cluster.possible and self.placed.apart:
            self.placed = place(self._config, Cluster.look())  # Now it is known what they are like.
        refuse_unshared(run.parent, [self._config] * self.placed.apart)
        say_if_busy(self.placed.bundles)

    def do(self, work: Callable[..., Any], stop: Stop, tell: Callable[..., None]) -> Any:
        """Call `work(context, tell)`, and return what it does."""
        config, placed = self._config, self.placed
        if config.runtime == "ray" and starts_its_own():
            self._stack.enter_context(connected(placed.needed, config.threads, placed.device))
            from rlplatform.runtime.cluster import Cluster

            Cluster.look().refuse(placed.bundles)  # Ray may not see a GPU that torch does.
        if self._cluster:
            self._room().wait(lambda: stop.requested)
        if not placed.learner:
            with context_here(config, placed, stop) as context:
                return work(context, tell)
        room = self._room()
        if placed.needed.ranks:
            from rlplatform.runtime.train import train_on_ranks

            return train_on_ranks(work, config, placed, room, stop, tell)
        from rlplatform.runtime.learner import train_in_an_actor

        return train_in_an_actor(work, config, placed, room, stop, tell)

    def _room(self) -> "ResourceRequest":
        from rlplatform.runtime.cluster import ResourceRequest

        return ResourceRequest(self.placed.bundles, self._config._placement().wait_seconds)
