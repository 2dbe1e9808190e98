"""A time limit on a call into users' code, such as an environment's `step`."""

import faulthandler
import logging
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from rlplatform.core.errors import Failure
from rlplatform.core.faults import exits_as_errors

log = logging.getLogger(__name__)
T = TypeVar("T")
GRACE_SECONDS = 60  # How long after the limit a process that is stuck in compiled code exits.
_TICKS = 10
_armed_at: float | None = None  # None in a process that must not be ended


class Hung(Failure):
    """A call took longer than its limit."""


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that a retry loop in the user's code does not swallow it."""


@contextmanager
def expendable() -> Iterator[None]:
    """Mark this process as replaceable, so that it exits if it hangs in compiled code."""
    global _armed_at
    _armed_at = 0.0
    try:
        yield
    finally:
        if _armed_at:
            faulthandler.cancel_dump_traceback_later()
        _armed_at = None


@exits_as_errors()
def time_limited(call: Callable[[], T], seconds: float | None, describe: Callable[[str], str]) -> T:
    """Run `call`. If it takes too long, raise `Hung` with `describe(line)` of where it was stuck.

    There is no limit outside the main thread, or in a program that uses SIGALRM itself.
    """
    global _armed_at
    ours = threading.current_thread() is threading.main_thread()
    if not (seconds and ours and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL):
        return call()
    if _armed_at is not None and time.monotonic() > _armed_at + 1:  # Arming starts a thread.
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
        _armed_at = time.monotonic()
    ticks = 0

    def tick(number: int, frame: FrameType | None) -> None:
        """Count timer ticks, not seconds, so that a suspension or a debugger is not a hang."""
        nonlocal ticks
        stack = traceback.extract_stack(frame)
        ticks += not any(
            each.filename.endswith("/bdb.py") or "pydevd" in each.filename for each in stack
        )
        if ticks >= _TICKS:
            message = describe(f"{stack[-1].filename}:{stack[-1].lineno}")
            if ticks == 2 * _TICKS:
                log.warning("%s It catches every exception, so it cannot be ended.", message)
            raise _TimeIsUp(message)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, seconds / _TICKS, seconds / _TICKS)
    try:
        return call()
    except _TimeIsUp as late:
        raise Hung(str(late)).with_traceback(late.__traceback__) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
