"""How long a model takes over one frame, by the wall clock."""

import time
from collections.abc import Callable

import numpy as np
import torch

WARM_UP, TIMED = 10, 100


@torch.no_grad()
def measure_latency(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """In milliseconds."""
    times = []
    for _ in range(WARM_UP + TIMED):
        began = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(1e3 * (time.perf_counter() - began))
    kept = np.array(times[WARM_UP:])
    figures = {"mean": kept.mean(), "median": np.median(kept), "std": kept.std()}
    return {key: float(x) for key, x in (figures | {"p95": np.percentile(kept, 95)}).items()}
