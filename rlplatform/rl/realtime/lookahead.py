"""Planning in a thread while the last plan is carried out, so that no step waits for the policy."""

import math
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, ThreadPool
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from rlplatform.core.errors import InputError
from rlplatform.rl.realtime.planners import Planner

MARGIN = 1.25  # A plan may take this many times as long as it did when it was timed.


class Plan(NamedTuple):
    start: int  # the decision whose observation it was made from, and that its first action is for
    actions: np.ndarray
    seconds: float


class Lookahead:
    def __init__(self, planner: Planner, fps: float, repeat: int) -> None:
        self._planner, self._fps, self._repeat = planner, fps, repeat
        self._thread = ThreadPool(1)  # Unlike an executor's, it cannot keep the process alive.
        self._seen: deque[Any] = deque(maxlen=planner.frames)
        self._pending: AsyncResult[Plan] | None = None
        self._plan = Plan(0, np.zeros(0), 0.0)
        self._asked_for, self._asked_at = 0, 0.0
        self._new_seconds = 0.0
        self._valid_from = 0  # A plan from before this decision has been overtaken by a correction.

    def measure(self, example: Any) -> float:
        """The seconds that a plan takes. A policy that cannot keep the rate is refused."""
        began, plans = 0.0, list[Plan]()
        while len(plans) < 3 or (len(plans) < 12 and time.monotonic() < began + 2):
            plans.append(self._thread.apply(self._make, (0, [example] * self._planner.frames, 0)))
            began = began or time.monotonic()  # The first one may have been compiled.
        seconds, length = median(each.seconds for each in plans[1:]), len(plans[-1].actions)
        # The next plan is begun when one has arrived, and has to arrive before that one runs out.
        decisions = (length + 1) // 2
        allowed = decisions * self._repeat / self._fps / MARGIN
        if seconds > allowed:
            slower = seconds / allowed
            raise InputError(
                f"The policy takes {1e3 * seconds:.3g} ms to decide, and at {self._fps:g} steps a "
                f"second it may take {1e3 * allowed:.3g} ms, so it is {slower:.2g} times too slow. "
                f"Nothing has moved. It would keep env.fps={_rounded_down(self._fps / slower)}, or "
                f"env.action_repeat={math.ceil(self._repeat * slower)}, if it were trained for "
                f"that. {self._planner.remedy}"
            )
        return seconds

    def begin(self, seed: int, observation: Any, check: Callable[[], None]) -> None:
        """Make an episode's first plan, and wait for it. `check` raises to give up."""
        self._seen.extend([observation] * self._planner.frames)
        self._valid_from = 0
        self._ask(0, seed)
        assert self._pending
        while not self._pending.ready():
            check()
            self._pending.wait(0.01)

    def observe(self, step: int, observation: Any, corrected: bool) -> None:
        """Take what the robot sees before `step`, and begin a new plan if it is time for one."""
        decision, within = divmod(step, self._repeat)
        if corrected:  # The old plan would lead back to where the person has just come from.
            self._valid_from = decision + bool(within)
        if within:
            return
        self._seen.append(observation)
        self._receive()
        lead = math.ceil(MARGIN * self._plan.seconds * self._fps / self._repeat)
        every = min(self._planner.replan_every, len(self._plan.actions) - lead)
        due = decision >= self._asked_for + every or self._asked_for < self._valid_from
        if due and not self._pending:
            self._ask(decision)

    def action(self, step: int, deadline: float) -> np.ndarray | None:
        """A plan's last action stands for one decision more. After that, the policy has stalled."""
        decision, soon = step // self._repeat, self._asked_at + self._plan.seconds < deadline
        if self._pending and step == self._asked_for * self._repeat and soon:
            self._pending.wait(max(0.0, deadline - time.monotonic()))
        self._receive()
        start, actions, _ = self._plan
        if decision - start > len(actions) or start < self._valid_from:
            return None
        return actions[min(decision - start, len(actions) - 1)]

    def pop_seconds(self) -> float:
        """How long the plan took that has arrived since the last call, or 0."""
        seconds, self._new_seconds = self._new_seconds, 0.0
        return seconds

    def close(self) -> None:
        if self._pending:
            self._pending.wait(5)  # Torch aborts a process that ends in the middle of its work.
        self._thread.terminate()

    def _ask(self, decision: int, seed: int = 0) -> None:
        skipped = max(0, decision - self._asked_for - 1)
        self._asked_for, self._asked_at = decision, time.monotonic()
        arguments = decision, list(self._seen), skipped, seed
        self._pending = self._thread.apply_async(self._make, arguments)

    def _make(self, decision: int, seen: list[Any], skipped: int, seed: int = 0) -> Plan:
        began = time.perf_counter()
        if not decision:
            self._planner.begin(seed)
        return Plan(decision, self._planner.plan(seen, skipped), time.perf_counter() - began)

    def _receive(self) -> None:
        if self._pending and self._pending.ready():
            self._plan, self._pending = self._pending.get(), None
            self._new_seconds = self._plan.seconds


def _rounded_down(rate: float) -> str:
    return str(int(rate)) if rate >= 1 else f"{0.95 * rate:.2g}"
