"""Where log messages go: to the screen, and to the run's `log.txt`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from rlplatform.core.console import log
from rlplatform.core.errors import InputError

if TYPE_CHECKING:  # Storage loads PyArrow, which `--help` and a mistake in a config do not need.
    from rlplatform.storage.store import Store


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if not getattr(record, "file_only", False):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            with suppress(OSError):  # A closed terminal is no reason to lose a run.
                tqdm.write(prefix + record.getMessage(), file=sys.stderr)


class LogFile(logging.Handler):
    """Holds records back until the run is claimed, and from then on adds them to `log.txt`."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._run: Store | None = None
        self._held, self._uploads = "", ExitStack()

    def attach(self, run: "Store", require_ownership: Callable[[], None]) -> None:
        from rlplatform.storage.uploads import uploading

        self._run = self._uploads.enter_context(uploading(run, require_ownership))

    def detach(self) -> None:
        self._run = None
        with suppress(OSError, InputError):
            self._uploads.close()

    def emit(self, record: logging.LogRecord) -> None:
        self._held += self.format(record) + "\n"
        if self._run is not None:
            with suppress(OSError, InputError):
                self._run.append("log.txt", self._held.encode(errors="backslashreplace"))
                self._held = ""


@contextmanager
def logging_to_console(screen: bool = True) -> Iterator[LogFile]:
    handlers = (_Screen(logging.NOTSET if screen else logging.CRITICAL), file := LogFile())
    level, propagate = log.level, log.propagate
    log.setLevel(level or logging.INFO)
    log.propagate = False
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield file
    finally:
        for handler in handlers:
            log.removeHandler(handler)
        file.detach()
        log.setLevel(level)
        log.propagate = propagate
