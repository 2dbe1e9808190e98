"""Asynchronous collection: each collector starts its next episodes as soon as it is heard from."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlplatform.envs.collector import Mode, Outcome
from rlplatform.envs.pool import Play, Pool


@dataclass
class _Flight:
    play: Play
    taken: int  # plays that had been taken when it began
    updates: int  # that its weights have had


class Stream:
    """A round is one play by each collector. None is taken more than `max_age` rounds late."""

    def __init__(self, pool: Pool, max_age: int) -> None:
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

    def take(self) -> tuple[list[Outcome], int]:
        """The first play to end, and the updates that its weights had had."""
        allowed = []
        for ahead, flight in enumerate(self._flights):
            allowed.append(flight)
            if self._taken - flight.taken + ahead >= self._most:
                break  # To take a younger one first would leave this one too old.
        deadline = time.monotonic() + 1
        while not (done := [flight for flight in allowed if flight.play.is_done()]):
            if time.monotonic() > deadline:
                self._pool.while_waiting()
                deadline += 1
            time.sleep(0.002)
        self._flights.remove(done[0])
        self._taken += 1
        return self._pool.finish(done[0].play), done[0].updates
