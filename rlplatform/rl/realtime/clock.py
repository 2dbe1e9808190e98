"""When each step of an episode is due. Small delays are made up, so that they do not add up."""

SHORTEST_STEP = 0.9  # periods. After a delay, the clock catches up no faster than this.
PATIENCE = 0.3  # the share of a period that a step waits for a plan that is about to arrive


class Clock:
    def __init__(self, period: float, start: float) -> None:
        self._period = period
        self._tick = start  # when the next step would be due, had none been delayed
        self.due = start

    @property
    def deadline(self) -> float:
        """Until when the next step may wait for its plan."""
        return self._tick + PATIENCE * self._period

    def advance(self, sent_at: float) -> None:
        """Note when a step was sent. Of a long delay, only one period is made up."""
        self._tick = max(self._tick + self._period, sent_at)
        self.due = max(self._tick, sent_at + SHORTEST_STEP * self._period)
