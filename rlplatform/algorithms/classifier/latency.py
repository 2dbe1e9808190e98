"""The wall-clock time that a model takes for one frame."""

import time
from collections.abc import Callable

import numpy as np
import torch

WARM_UP, TIMED = 10, 100


@torch.no_grad()
def measure_latency(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Return statistics of the call's duration, in milliseconds."""
    times = []
    for _ in range(WARM_UP + TIMED):
        began = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(1e3 * (time.perf_counter() - began))
    kept = np.array(times[WARM_UP:])
    median, p95 = np.percentile(kept, [50, 95])
    return {"mean": kept.mean(), "median": median, "std": kept.std(), "p95": p95}
