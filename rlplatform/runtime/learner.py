"""A learner that is no data-parallel group, on a node other than its driver's."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplatform.config.base import Config
from rlplatform.core.devices import choose_device
from rlplatform.core.stopping import Stop
from rlplatform.runtime import relay
from rlplatform.runtime.cluster import ResourceRequest, as_options
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.session import RayContext

log = logging.getLogger(__name__)


def train_in_an_actor(
    work: Callable[..., Any],
    config: Config,
    placed: Placement,
    room: ResourceRequest,
    stop: Stop,
    tell: Callable[..., None],
) -> Any:
    """Call `work(context, tell)` there, and return what it does."""
    with ExitStack() as stack:
        job = stack.enter_context(relay.posted((work, config, placed)))
        stack.callback(room.withdraw)
        options = as_options(placed.learner or {})
        if placed.exact:  # Otherwise, many jobs' learners could leave no room for any collector.
            group = ray.util.placement_group(placed.bundles)
            stack.callback(ray.util.remove_placement_group, group)
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0, True)
        actor: Any = ray.remote(LearnerActor)
        stack.callback(ray.kill, learner := actor.options(**options).remote())
        call = learner.run.remote(job)
        return relay.follow(job, lambda: not ray.wait([call], timeout=0)[0], room, stop, tell)


class LearnerActor:
    def run(self, job: relay.Job) -> None:
        with relay.Link(job.mailbox, speaks=True) as link:
            try:
                work, config, placed = job.open()
                torch.set_num_threads(config.threads)
                device = device_here(config, placed)
                with closing(RayContext(device, link, config, placed)) as context:
                    result = work(context, link.send)
                link.succeed(result)
            except Exception as error:
                link.fail(error, "the learner")


def device_here(config: Config, placed: Placement) -> torch.device:
    device = choose_device(config.device if placed.device.startswith("cuda") else placed.device)
    if placed.device == "cuda" and device.type != "cuda":
        log.warning(
            "This node declares a GPU that torch %s cannot use, so the CPU does the work. Check "
            "the driver and torch's build there.",
            torch.__version__,
        )
    return device
