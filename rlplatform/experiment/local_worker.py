"""A worker that is a plain object in this process, so that a call runs as it is made."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlplatform.core.faults import exits_as_errors
from rlplatform.experiment.interface import Future

log = logging.getLogger(__name__)


class LocalWorker:
    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        self._factory, self._args = factory, args
        self.target = factory(*args)

    @exits_as_errors()
    def call(self, method: str, *args: Any) -> Future:
        return _Finished(getattr(self.target, method)(*args))

    def restart(self) -> None:
        self.close()
        self.target = self._factory(*self._args)

    def close(self) -> None:
        try:
            if hasattr(self.target, "close"):
                with exits_as_errors():
                    self.target.close()
        except Exception as error:  # The run still has to be saved.
            log.warning("Closing %s raised %r.", type(self.target).__name__, error)


@dataclass(eq=False)
class _Finished:
    value: Any

    def done(self) -> bool:
        return True

    def cancel(self) -> None:
        pass

    def result(self) -> Any:
        return self.value
