"""Refusing more workers, threads and environments than this machine can hold."""

import logging
from collections.abc import Sequence

from rlplatform.config.base import Config
from rlplatform.core import machine
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.runtime.placement import ranks_key
from rlplatform.runtime.session import refuse_ranks, starts_its_own

log = logging.getLogger(__name__)
# For each core. These are generous, since an environment may spend most of its time waiting.
THREADS, LOCAL_WORKERS, ENVIRONMENTS = 16, 128, 1024
PROCESS_BYTES = 250 * 10**6  # the least that a worker takes, once it has imported torch
_OR_A_CLUSTER = "or set RAY_ADDRESS to use a cluster."


def refuse_too_much(config: Config) -> None:
    """A cluster may hold more than this machine, so it is checked once it has been joined."""
    needed = registry.experiment_class(config.experiment).resources(config)
    refuse_ranks(config, needed.ranks)
    if not starts_its_own():
        return
    cores, memory, workers = machine.cores(), machine.memory(), needed.workers or 0

    def at_most(each: int, amount: float, asked: str, remedy: str) -> None:
        if amount > each * cores:
            raise InputError(
                f"{asked}, and this machine's {cores} core(s) allow {each * cores}. "
                f"Lower {remedy}, {_OR_A_CLUSTER}"
            )

    at_most(THREADS, config.threads, f"threads is {config.threads}", "it")
    if config.runtime == "local":
        at_most(LOCAL_WORKERS, workers, f"workers is {workers}", "it")
    else:
        asked = f"The workers need {needed.cpus:g} CPU threads"
        at_most(THREADS, needed.cpus, asked, "`workers` or `threads`")
        if (processes := workers + needed.ranks) > max(1, memory // PROCESS_BYTES):
            key = ranks_key(config) if needed.ranks > workers else "workers"
            raise InputError(
                f"{processes} workers need at least {processes * PROCESS_BYTES / 1e9:.3g} GB of "
                f"memory, and this machine has {memory / 1e9:.3g} GB. Lower `{key}`, "
                f"{_OR_A_CLUSTER}"
            )
    count = workers * getattr(config, "envs_per_worker", 1)
    at_most(ENVIRONMENTS, count, f"workers × envs_per_worker is {count}", "either")


def trials_in_memory(configs: Sequence[Config], concurrency: int) -> int:
    """Lower a sweep's concurrency to what this machine's memory holds."""
    if not starts_its_own():
        return concurrency
    on_ray = (config for config in configs if config.runtime == "ray")
    needs = (registry.experiment_class(each.experiment).resources(each) for each in on_ray)
    processes = 1 + max(((each.workers or 0) + each.ranks for each in needs), default=0)
    most = max(1, machine.memory() // (processes * PROCESS_BYTES))
    if concurrency > most:
        log.warning("Only %d trials fit in memory at once, and not %d.", most, concurrency)
    return min(concurrency, most)
