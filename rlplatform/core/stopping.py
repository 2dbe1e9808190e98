"""Turning Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0
        self._pid = os.getpid()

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
            # A forked child ignores Ctrl-C, but its parent must still be able to terminate it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self.signal is None:
            self.signal, self._since = number, time.monotonic()
            with suppress(OSError):  # Avoid logging here, as its stream may be in mid-write.
                os.write(2, b"\nSaving, then stopping. Ctrl-C again stops without saving.\n")
        # Wrappers such as `timeout` deliver one signal twice, so a quick repeat is the same one.
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt
