"""How long a call takes on this machine."""

import statistics
import time
from collections.abc import Callable

CALLS, SECONDS = 25, 0.5  # A call is repeated this often, or for this long.


def median_milliseconds(call: Callable[[], object], at_least: int = 1) -> float:
    """Make one call first, since the first is slower than the rest."""
    times: list[float] = []
    while len(times) < at_least or (len(times) < CALLS and sum(times) < SECONDS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)
