"""The context of `runtime=local`: workers are plain objects, and a call runs as it is made."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rlplatform.experiment import Future, Worker
from rlplatform.runs.store import Store
from rlplatform.stopping import Stop

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class _Done:
    value: Any

    def is_done(self) -> bool:
        return True

    def result(self) -> Any:
        return self.value


@dataclass
class LocalWorker:
    target: Any

    def call(self, method: str, *args: Any) -> Future:
        return _Done(getattr(self.target, method)(*args))


class LocalContext:
    rank = 0
    world_size = 1

    def __init__(self, device: torch.device, stop: Stop) -> None:
        self.device, self._stop = device, stop
        self.step = 0
        self.run: Store | None = None  # where media go, if anywhere
        self._objects: list[Any] = []

    @property
    def stopping(self) -> bool:
        return self._stop.requested

    def agree(self, wish: bool) -> bool:
        """Whether any rank wishes it. Ranks also learn of a stop here, all at the same point."""
        return wish

    def gather(self, value: T) -> list[T]:
        return [value]

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return module.to(self.device)

    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> Worker:
        self._objects.append(factory(*args))
        return LocalWorker(self._objects[-1])

    def save_media(self, name: str, data: bytes) -> None:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} cannot name a file. Use one such as 'samples.png'.")
        if self.run is not None:
            self.run.write(f"media/step{self.step:09d}-{name}", data)

    def close(self) -> None:
        for target in self._objects:
            try:
                getattr(target, "close", lambda: None)()
            except Exception as error:
                log.warning("Closing %s raised %r.", type(target).__name__, error)
