"""The context of `runtime=local`: workers are plain objects, and a call runs as it is made."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from rlplatform.core.stopping import Stop
from rlplatform.experiment.interface import Future, Worker
from rlplatform.experiment.local_worker import LocalWorker
from rlplatform.storage.store import Store

T = TypeVar("T")


class LocalContext:
    rank = 0
    world_size = 1
    in_step = False  # whether other ranks run the same loop, and wait for this one in it

    def __init__(self, device: torch.device, stop: Stop) -> None:
        self.device, self._stop = device, stop
        self.step = 0
        self.run: Store | None = None  # Media are saved here, unless it is None.
        self._episodes: list[dict[str, Any]] = []  # how each of the last evaluation's went
        self._workers: list[Any] = []

    @property
    def stopping(self) -> bool:
        return self._stop.requested

    def any_rank(self, condition: bool) -> bool:
        """Whether it holds in any rank. Here, all ranks also learn of a stop at the same step."""
        return condition

    def gather(self, value: T) -> list[T]:
        return [value]

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return module.to(self.device)

    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> Worker:
        self._workers.append(LocalWorker(factory, *args))
        return self._workers[-1]

    def wait(self, futures: Sequence[Future]) -> list[Future]:
        return list(futures)

    def save_media(self, name: str, data: bytes) -> None:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} cannot name a file. Use one such as 'samples.png'.")
        if self.run is not None:
            self.run.write(f"media/step{self.step:09d}-{name}", data)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
