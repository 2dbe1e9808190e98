"""Reserving all of a run's workers at once, so that two jobs cannot each hold half of theirs."""

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplatform.runtime.cluster import Bundle, fits
from rlplatform.runtime.placement import Misfit, Placement, in_pieces

KINDS = ("CPU", "GPU")  # that `Resources` declares
ANY_BUNDLE = -1


class Gang:
    """Gives each worker a seat in a placement group.

    A learner in an actor, or a rank, is in that group already, ahead of the workers. A learner in
    the driver reserves nothing, and makes the group when it spawns its first worker.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement, self._seated = placement, list[Bundle]()
        self._free = [dict(bundle) for bundle in placement.workers]
        self._made: PlacementGroup | None = None

    def seat(self, worker: Bundle) -> PlacementGroupSchedulingStrategy | str | None:
        """Ray's scheduling strategy for a worker. Raises `Misfit` if the group must change."""
        placement = self._placement
        if not placement.gang:
            return None
        index = next((i for i, free in enumerate(self._free) if fits([worker], [free])), None)
        if index is None:
            if any(self._left()[kind] >= 0.01 for kind in KINDS if kind in worker):
                raise Misfit(self._bundles_with(worker))
            return "DEFAULT"  # It is more than the experiment declared, so it waits on its own.
        free = self._free[index]
        free |= {kind: free.get(kind, 0) - amount for kind, amount in worker.items()}
        self._seated.append(worker)
        if placement.learner is None:
            self._made = self._made or ray.util.placement_group(placement.workers)
            return PlacementGroupSchedulingStrategy(self._made, index)
        index += len(placement.bundles) - len(placement.workers)
        if placement.resources.ranks > 1 and not placement.led:
            index = ANY_BUNDLE  # Any rank may spawn, and none knows which seats the others took.
        group = ray.util.get_current_placement_group()
        assert group
        return PlacementGroupSchedulingStrategy(group, index)

    def release(self) -> None:
        if self._made:
            ray.util.remove_placement_group(self._made)

    def _left(self) -> Bundle:
        return {kind: sum(free.get(kind, 0) for free in self._free) for kind in KINDS}

    def _bundles_with(self, worker: Bundle) -> list[Bundle]:
        """Seats for the workers so far, and then for as many like this one as the totals allow."""
        left = self._left()
        shared = [kind for kind in KINDS if kind in worker and left[kind] >= 0.01]
        count = max(1, min(int(left[kind] / worker[kind] + 1e-6) for kind in shared))
        rest = {kind: round(left[kind] - count * worker.get(kind, 0), 4) for kind in KINDS}
        spare = in_pieces({kind: amount for kind, amount in rest.items() if amount >= 0.01})
        return [*self._seated, *[worker] * count, *spare]
