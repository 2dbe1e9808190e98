"""The operator's keys, read from the terminal without waiting for Enter."""

import os
import select
import sys
import termios
import tty
from contextlib import suppress

SUCCESS, FAILURE, DISCARD, PAUSE = "s", "f", "d", " "
HELP = (
    "Press s if the episode has succeeded, f if it has failed, d to discard it, and the space bar "
    "to pause. Ctrl-C stops."
)


class Keyboard:
    """Without a terminal, or in one's background, no key is ever pressed."""

    def __init__(self) -> None:
        self._terminal = terminal()
        if self._terminal is not None:
            self._before = termios.tcgetattr(self._terminal)
            tty.setcbreak(self._terminal)

    @property
    def present(self) -> bool:
        return self._terminal is not None

    def pressed(self, wait: float = 0) -> str:
        """The keys since the last call. Arrow keys and the like are ignored."""
        if self._terminal is None or not select.select([self._terminal], [], [], wait)[0]:
            return ""
        with suppress(OSError):
            if typed := os.read(self._terminal, 1024):
                return typed.partition(b"\x1b")[0].decode(errors="ignore").lower()
        self._terminal = None  # It has been closed.
        return ""

    def close(self) -> None:
        if self._terminal is not None:
            with suppress(termios.error):
                termios.tcsetattr(self._terminal, termios.TCSAFLUSH, self._before)


def terminal() -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        if os.tcgetpgrp(descriptor := sys.stdin.fileno()) == os.getpgrp():
            return descriptor
    return None
