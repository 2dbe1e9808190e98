"""Asynchronous collection: each collector starts its next episodes as soon as it is heard from."""

from collections.abc import Callable

from rlplatform.rl.collector import EpisodeResult, Mode
from rlplatform.rl.policy import Policy
from rlplatform.rl.pool import CollectorPool, RolloutRequest


class AsyncCollection:
    """A round is one rollout by each collector. None is taken more than `max_age` rounds late."""

    def __init__(self, pool: CollectorPool, max_age: int) -> None:
        self._pool, self._taken = pool, 0
        self._most_overtakes = max_age * pool.size - 1
        # Oldest first. Each has the rollouts taken and the updates made when it was started.
        self._running: dict[RolloutRequest, tuple[int, int]] = {}

    def start_idle(
        self, policy: Policy, updates: int, seeds: Callable[[], list[int]], mode: Mode
    ) -> None:
        """Give every idle collector a rollout with these weights, which have had `updates`."""
        busy = {request.collector for request in self._running}
        for collector in sorted(set(range(self._pool.size)) - busy):
            self._running[self._pool.start(collector, policy, seeds(), mode)] = self._taken, updates

    def take(self) -> tuple[list[EpisodeResult], int]:
        """The episodes of the first rollout to end, and the updates that its weights had had."""
        allowed = []
        for older, (request, (taken_then, _)) in enumerate(self._running.items()):
            allowed.append(request)
            if self._taken - taken_then + older >= self._most_overtakes:
                break  # To take a younger one first would leave this one too old.
        request = self._pool.first_done(allowed)
        self._taken += 1
        return self._pool.finish(request), self._running.pop(request)[1]
