"""`planner.budget_ms`: timing plans of growing size on this machine, to find the largest that fits.

A plan's time does not depend on the weights, so it is measured on an untrained policy.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from rlplatform.algorithms.tdmpc.config import PlannerConfig, TDMPCConfig
from rlplatform.core import machine
from rlplatform.core.devices import choose_device, torch_threads
from rlplatform.core.timing import median_milliseconds
from rlplatform.rl.policy import Policy
from rlplatform.storage.cache import digest

log = logging.getLogger(__name__)
FEWEST_SAMPLES = 8
HEADROOM = 2  # A core of a shared machine has spells in which it is 1.6 times as slow.


def fit_to_budget(
    config: TDMPCConfig, make_policy: Callable[[TDMPCConfig], Policy], training: bool
) -> dict[str, Any]:
    """The settings `planner.fitted.*`, or none if those in the config still hold.

    Training keeps its choice on any machine, so that it can be resumed and repeated exactly.
    """
    planner, budget = config.planner, config.planner.budget_ms
    if not (budget and planner.enabled):
        return {}
    costly = "horizon", "iterations", "samples", "policy_samples", "uncertainty", "int8"
    settings = digest([config.precision, *(getattr(planner, key) for key in costly)])[:8]
    unchanged = (planner.fitted.budget_ms, planner.fitted.settings) == (budget, settings)
    if unchanged and training:
        return {}
    device = choose_device("cpu" if config.collector_device == "cpu" else config.device)
    processor = f"{machine.processor()}, {config.threads} thread(s)"
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    if unchanged and planner.fitted.processor == processor:
        return {}

    def milliseconds(size: tuple[int, int]) -> float:
        trial = config.model_copy(update={"planner": planner._shrunk(*size), "compile": False})
        return _time_action(make_policy(trial).to(device).eval())

    with torch.random.fork_rng([device] * (device.type == "cuda")), torch_threads(config.threads):
        chosen, taken = (0, 1), milliseconds((0, 1))
        misses = 0
        for size in sizes(planner):
            if (measured := milliseconds(size)) * HEADROOM <= budget:
                chosen, taken, misses = size, measured, 0
            elif (misses := misses + 1) == 2:  # One alone may come from a busy moment.
                break
    _announce(planner._shrunk(*chosen), budget, taken)
    fitted = {
        "budget_ms": budget,
        "settings": settings,
        "processor": processor,
        "iterations": chosen[0],
        "samples": chosen[1],
    }
    return {f"planner.fitted.{key}": value for key, value in fitted.items()}


def sizes(planner: PlannerConfig) -> list[tuple[int, int]]:
    """Rounds and samples, up to the planner's own. Each is about 1.4 times the work of the last.

    The rounds shrink as the cube root of the work, and the samples make up the rest.
    """
    fewest, share = min(FEWEST_SAMPLES, planner.samples), 1.0
    found = [(planner.iterations, planner.samples)]
    while found[-1] != (1, fewest):
        share /= 2**0.5
        work = share * planner.iterations * planner.samples
        rounds = max(1, min(round(planner.iterations * share ** (1 / 3)), int(work / fewest)))
        found.append((rounds, min(max(fewest, round(work / rounds)), planner.samples)))
    return list(dict.fromkeys(reversed(found)))


def _time_action(policy: Policy) -> float:
    """The median milliseconds from an observation to an action on the host."""
    policy = policy.for_task(policy.tasks[0]) if policy.tasks else policy
    policy.set_step(2**40)  # A horizon that follows a schedule has then reached its end.
    observation = tree_map(lambda x: x[:1], policy.example_inputs()[0])
    policy(observation)
    return median_milliseconds(lambda: policy(observation)[0].cpu(), at_least=3)


def _announce(planner: PlannerConfig, budget: float, taken: float) -> None:
    if planner.enabled:
        keys = "iterations", "samples", "policy_samples", "elites"
        choice = " ".join(f"planner.{key}={getattr(planner, key)}" for key in keys)
        log.info(f"A budget of {budget:g} ms allows {choice}, which takes {taken:.1f} ms.")
    elif taken * HEADROOM <= budget:
        log.warning(f"No plan fits in {budget:g} ms, so the policy acts alone, in {taken:.1f} ms.")
    else:
        log.warning(
            f"Even the policy alone takes {taken:.2f} ms, so some actions will miss the budget of "
            f"{budget:g} ms. Use a smaller model, or `rlplatform export --compiled`."
        )
