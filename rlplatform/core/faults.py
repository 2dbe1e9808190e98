"""Telling faults apart: a dead process, which a restart may cure, or an error in the code."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlplatform.core.errors import Diverged, Failure, InputError, first_line

_INTACT = "rlplatform_state_is_intact"  # the attribute that marks an error


class WorkerDied(Failure):
    """A process that the run needs has died."""


class NodesUnavailable(Failure):
    """The nodes that the run waited for did not come."""


@contextmanager
def exits_as_errors(kind: type[BaseException] = SystemExit) -> Iterator[None]:
    """Turn `sys.exit()` in users' code into an error, since its status of 0 would mean success.

    A worker passes `BaseException`, as Ray takes a `KeyboardInterrupt` for a cancelled call.
    """
    try:
        yield
    except kind as error:
        if isinstance(error, Exception) or is_rays_exit(error):
            raise
        did = f"raised {error!r}"
        if isinstance(error, SystemExit):
            did = f"called sys.exit({'' if error.code is None else repr(error.code)})"
        raise RuntimeError(f"Your code {did} before the work was done.") from error


def is_rays_exit(error: BaseException) -> bool:
    """Whether Ray is ending this worker, for example because its node is shutting down."""
    return hasattr(error, "ray_terminate_msg")


@contextmanager
def leaves_state_intact() -> Iterator[None]:
    """Mark work that changes nothing of the learner's, so that the run can save after its error."""
    try:
        yield
    except BaseException as error:
        mark_intact(error, not isinstance(error, Diverged | KeyboardInterrupt))
        raise


def mark_intact(error: BaseException, intact: bool) -> None:
    vars(error)[_INTACT] = intact


def is_intact(error: BaseException) -> bool:
    """Whether a checkpoint that is taken after this error is as good as any other."""
    return vars(error).get(_INTACT, False)


def is_worker_death(error: BaseException) -> bool:
    if (ray := sys.modules.get("ray.exceptions")) and isinstance(error, ray.RayError):
        in_the_code = isinstance(error, ray.RayTaskError | ray.GetTimeoutError)
        return not (in_the_code or getattr(error, "actor_init_failed", False))
    return isinstance(error, WorkerDied)


def copy_to_send(error: BaseException, where: str) -> BaseException:
    """A copy that another process can unpickle and raise, with the traceback here as a note."""
    import cloudpickle

    try:
        sent = WorkerDied(cause_of(error)) if is_worker_death(error) else error
        copy = cloudpickle.loads(cloudpickle.dumps(sent))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(copy, InputError):
        copy.add_note(f"In {where}:\n{''.join(traceback.format_exception(error))}")
    return copy


def cause_of(error: BaseException) -> str:
    """Describe a worker's death in one line. Ray's own long message goes to the log instead."""
    if isinstance(error, Failure):
        return first_line(error).rstrip(".")
    if "OutOfMemory" in type(error).__name__:
        return "A worker was ended because its node ran out of memory"
    return "A worker died"
