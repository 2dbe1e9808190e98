"""Seeds derived from a run's seed, a purpose and a counter, so that they need not be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed for one purpose, such as `derive_seed(seed, "episode", 12)`.

    Some simulators keep their seed in a signed 32-bit integer, hence the width.
    """
    digest = hashlib.blake2s("/".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big") >> 1


def global_generators() -> dict[str, Any]:
    """The state of the process-wide generators, which users' code may draw from."""
    import torch

    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def restore_global_generators(state: dict[str, Any]) -> None:
    import torch

    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for index, cuda in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(cuda, index)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the process-wide generators for a block, and put them back after it."""
    import torch

    before = global_generators()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        yield
    finally:
        restore_global_generators(before)
