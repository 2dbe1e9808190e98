"""Asynchronous collection: each collector starts its next rollout as soon as it is heard from."""

from collections.abc import Callable

from rlplatform.rl.pool import CollectorPool, RolloutRequest


class AsyncCollection:
    """A round is one rollout by each collector. None is taken more than `max_age` rounds late."""

    def __init__(self, pool: CollectorPool, max_age: int) -> None:
        self._pool, self._taken = pool, 0
        self._most_overtakes = max_age * pool.size - 1
        # Oldest first. Each has the rollouts taken and the updates made when it was started.
        self._running: dict[RolloutRequest, tuple[int, int]] = {}

    def start_idle(self, start: Callable[[int], RolloutRequest], updates: int) -> None:
        """`start` a rollout on every idle collector, with weights that have had `updates`."""
        busy = {request.collector for request in self._running}
        for collector in sorted(set(range(self._pool.size)) - busy):
            self._running[start(collector)] = self._taken, updates

    def take(self) -> tuple[RolloutRequest, int]:
        """The first rollout to end, and the updates that its weights had had."""
        allowed = []
        for older, (request, (taken_then, _)) in enumerate(self._running.items()):
            allowed.append(request)
            if self._taken - taken_then + older >= self._most_overtakes:
                break  # To take a younger one first would leave this one too old.
        request = self._pool.first_done(allowed)
        self._taken += 1
        return request, self._running.pop(request)[1]
