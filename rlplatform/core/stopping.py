"""Turning Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_abandoned: ContextVar[Callable[[], bool]] = ContextVar("abandoned", default=lambda: False)
_saving = ContextVar("saving", default=False)


class Interrupted(KeyboardInterrupt):
    """A signal has ended the work at once, as Ctrl-C does in any Python program."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


class Stop:
    """The first signal is a request, and the second raises `Interrupted`."""

    def __init__(self, at_once: bool = False, quiet: bool = False) -> None:
        """With `at_once`, for work that has nothing to save, the first signal already raises.

        A `quiet` one is for a process whose parent tells the user about the signal.
        """
        self._quiet = quiet
        self.signal: int | None = None
        self._at_once, self._since, self._pid = at_once, 0.0, os.getpid()

    @property
    def requested(self) -> bool:
        return self.signal is not None

    @property
    def exit_status(self) -> int:
        """The exit status that a shell reports for a command that this signal ended."""
        return 128 + (self.signal or signal.SIGINT)

    def pass_on(self) -> None:
        """Raise what the signal would have raised. Call it once everything is saved."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(self.exit_status)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Only the main thread receives signals.
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            _handle_in_a_fork(number)
        elif self.signal is None:
            self.signal, self._since = number, time.monotonic()
            if self._at_once:
                raise Interrupted(number)
            if self._quiet:
                return
            with suppress(OSError):  # Avoid logging here, as its stream may be in mid-write.
                os.write(2, b"\nSaving, then stopping. Ctrl-C again stops without saving.\n")
        # Wrappers such as `timeout` deliver one signal twice, so a quick repeat is the same one.
        elif time.monotonic() - self._since > 1 and (number == signal.SIGINT or not _saving.get()):
            self._since = time.monotonic()
            raise Interrupted(number)


@contextmanager
def saving() -> Iterator[None]:
    """Only Ctrl-C interrupts this block. A scheduler that repeats its SIGTERM wants the save."""
    token = _saving.set(True)
    try:
        yield
    finally:
        _saving.reset(token)


@contextmanager
def abandoning(when: Callable[[], bool]) -> Iterator[None]:
    """Mark work that can be done again later, in which `check` raises once `when()` holds."""
    token = _abandoned.set(when)
    try:
        yield
    finally:
        _abandoned.reset(token)


def check() -> None:
    """Call this in a long loop or wait. Outside `abandoning`, it does nothing."""
    if _abandoned.get()():
        raise InterruptedError("The run is stopping.")


def leave_signals_to_the_driver() -> None:
    """Call this in the main thread of a Ray worker, before it runs users' code.

    The workers of an embedded Ray start with signals blocked, so that they outlive a SIGTERM to
    every process. Their subprocesses would inherit that, and `terminate` could not end them. A
    handler that does nothing protects the worker just as well, and is not inherited.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    worker = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != worker:
            _handle_in_a_fork(number)

    # Ray itself keeps SIGINT blocked in all of its processes.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, []) & {signal.SIGTERM, signal.SIGHUP}
    for number in blocked:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)


def _handle_in_a_fork(number: int) -> None:
    """A forked child ignores Ctrl-C, but its parent must still be able to terminate it."""
    if number == signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
