"""Telling a dead process or node, which a restart may cure, from an error in the code."""

import sys

from rlplatform.core.errors import Failure, first_line


class WorkerDied(Failure):
    """A process that the run needs has died."""


class NodesUnavailable(Failure):
    """The nodes that the run waited for did not come."""


def is_worker_death(error: BaseException) -> bool:
    if (ray := sys.modules.get("ray.exceptions")) and isinstance(error, ray.RayError):
        in_the_code = isinstance(error, ray.RayTaskError | ray.GetTimeoutError)
        return not (in_the_code or getattr(error, "actor_init_failed", False))
    return isinstance(error, WorkerDied)


def cause_of(error: BaseException) -> str:
    """Describe a worker's death in one line. Ray's own long message goes to the log instead."""
    if isinstance(error, Failure):
        return first_line(error).rstrip(".")
    if "OutOfMemory" in type(error).__name__:
        return "A worker was ended because its node ran out of memory"
    return "A worker died"
