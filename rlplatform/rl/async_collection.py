"""Asynchronous collection: each collector starts its next episodes as soon as it is heard from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlplatform.rl.collector import EpisodeResult, Mode
from rlplatform.rl.pool import CollectorPool, RolloutRequest


@dataclass
class _Flight:
    play: RolloutRequest
    taken: int  # plays that had been taken when it began
    updates: int  # that its weights have had


class AsyncCollection:
    """A round is one play by each collector. None is taken more than `max_age` rounds late."""

    def __init__(self, pool: CollectorPool, max_age: int) -> None:
        self._pool, self._most = pool, max_age * pool.size - 1  # plays that may be taken meanwhile
        self._flights: list[_Flight] = []  # oldest first
        self._taken = 0

    def fill(
        self, policy: torch.nn.Module, updates: int, seeds: Callable[[], list[int]], mode: Mode
    ) -> None:
        """Set every idle collector going."""
        busy = {flight.play.collector for flight in self._flights}
        for collector in sorted(set(range(self._pool.size)) - busy):
            play = self._pool.start(collector, policy, seeds(), mode)
            self._flights.append(_Flight(play, self._taken, updates))

    def take(self) -> tuple[list[EpisodeResult], int]:
        """The first play to end, and the updates that its weights had had."""
        allowed = []
        for ahead, flight in enumerate(self._flights):
            allowed.append(flight)
            if self._taken - flight.taken + ahead >= self._most:
                break  # To take a younger one first would leave this one too old.
        play = self._pool.first_done([flight.play for flight in allowed])
        flight = next(flight for flight in allowed if flight.play is play)
        self._flights.remove(flight)
        self._taken += 1
        return self._pool.finish(play), flight.updates
