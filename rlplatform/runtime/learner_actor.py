"""Running a single learner in an actor, when it belongs on another node than its driver's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplatform.runtime.cluster import as_options
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.ray_context import RayContext
from rlplatform.runtime.relay import DriverLink, Job


@contextmanager
def start_learner(job: Job, placement: Placement) -> Iterator[Callable[[], bool]]:
    with ExitStack() as stack:
        options = as_options(placement.learner or {})
        if placement.workers:
            # Reserve the workers with the learner, or many jobs' learners could fill the nodes.
            group = ray.util.placement_group(placement.bundles)
            stack.callback(ray.util.remove_placement_group, group)
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0, True)
        actor: Any = ray.remote(LearnerActor)
        stack.callback(ray.kill, learner := actor.options(**options).remote())
        call = learner.run.remote(job)
        yield lambda: not ray.wait([call], timeout=0)[0]


class LearnerActor:
    def run(self, job: Job) -> None:
        with DriverLink(job.mailbox, reports=True) as link:
            try:
                function, placement, device = job.open()
                with closing(RayContext(device, link, placement)) as context:
                    result = function(context, link.report)
                link.succeed(result)
            except Exception as error:
                link.fail(error, "the learner")
