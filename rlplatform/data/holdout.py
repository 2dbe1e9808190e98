"""Choosing the episodes that are held out of training."""

import logging

from rlplatform.core.errors import InputError
from rlplatform.storage import cache

log = logging.getLogger(__name__)


def hold_out(episodes: list[int], share: float | None, has_env: bool) -> list[int]:
    """Choose the held-out episodes. They do not depend on the seed, so runs can be compared."""
    if not (wanted := (0 if has_env else 0.1) if share is None else share):
        return []
    if len(episodes) == 1:
        if share:
            raise InputError("dataset.holdout needs two episodes or more. Set it to 0.")
        log.warning("The dataset has one episode, so none is held out to report losses on.")
        return []
    count = min(max(1, round(wanted * len(episodes))), len(episodes) - 1)
    return sorted(sorted(episodes, key=cache.digest)[:count])
