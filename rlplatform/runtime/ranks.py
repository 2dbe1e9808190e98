"""One rank of a data-parallel run, inside a Ray Train worker."""

import logging
import os
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
from ray import cloudpickle
from ray.exceptions import RayError
from torch import distributed

from rlplatform.errors import InputError
from rlplatform.runs.store import ReadOnlyStore, Store
from rlplatform.runtime.actors import enter
from rlplatform.runtime.session import RayContext
from rlplatform.stopping import Stop

T = TypeVar("T")
Message = tuple[str, tuple[Any, ...]]  # a method of the driver's reporter, and its arguments
RENDEZVOUS = "RLPLATFORM_RENDEZVOUS"
POST_SECONDS = 0.2


class Mailbox:
    """An actor between the ranks and the driver. It dies with the driver, and they with it."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop = False
        self._outcome: tuple[str, Any] | None = None

    def post(self, messages: list[Message]) -> bool:
        self._messages += messages
        return self._stop

    def conclude(self, kind: str, value: Any) -> None:
        self._outcome = self._outcome or (kind, value)

    def is_concluded(self) -> bool:
        return self._outcome is not None

    def collect(self, stop: bool) -> tuple[list[Message], tuple[str, Any] | None]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages, self._outcome


class RankContext(RayContext):
    def __init__(self, device: torch.device, run: Store, link: "_Link") -> None:
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        super().__init__(device, run if self.rank == 0 else None, Stop())
        self.run = run if self.rank == 0 else ReadOnlyStore.of(run)
        self._link, self._stopping = link, False
        # Small messages go over the CPU, where they do not wait for a GPU's queue.
        self._group = distributed.new_group(backend="gloo") if device.type == "cuda" else None

    @property
    def stopping(self) -> bool:
        return self._stopping

    def agree(self, wish: bool) -> bool:
        flags = torch.tensor([wish, self._link.stop], dtype=torch.int32)
        distributed.all_reduce(flags, group=self._group)
        self._stopping = bool(flags[1])
        return bool(flags[0])

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        module = module.to(self.device)
        if self.world_size == 1:
            return module
        # Otherwise DDP regroups gradients after its first step, which changes the order of a sum
        # over three ranks or more, and so the last bits of a resumed run.
        return torch.nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=self.world_size > 2
        )


class _Link(logging.Handler):
    """Stands for the driver's reporter: rank 0's calls and logs are sent on in batches."""

    def __init__(self, mailbox: Any, speaks: bool) -> None:
        super().__init__()
        self.stop = False
        self._mailbox, self._speaks = mailbox, speaks
        self._queue: list[Message] = []
        self._sending, self.ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_posting, name="link", daemon=True).start()

    def send(self, method: str, *args: Any) -> None:
        if self._speaks:
            self._queue.append((method, args))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())

    def post(self) -> None:
        with self._sending:
            messages = [self._queue.pop(0) for _ in range(len(self._queue))]
            self.stop = ray.get(self._mailbox.post.remote(messages))

    def _keep_posting(self) -> None:
        try:
            while not self.ended.wait(POST_SECONDS):
                self.post()
        except RayError:
            if not self.ended.is_set():
                os._exit(1)  # The driver is gone, and another process may take the run over.


def run_rank(job: dict[str, Any]) -> None:
    """Raising has Ray Train start every rank again, so only a lost peer may raise."""
    from ray.train import get_context
    from ray.train.torch import get_device

    mailbox, train = job["mailbox"], get_context()
    try:
        if ray.get(mailbox.is_concluded.remote()):
            return
    except RayError:
        return
    link, log = _Link(mailbox, train.get_world_rank() == 0), logging.getLogger("rlplatform")
    log.addHandler(link)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        enter(job["path"], job["directory"])
        torch.set_num_threads(job["threads"])
        device = get_device() if job["device"].type == "cuda" else job["device"]
        if not distributed.is_initialized():
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                Path(os.environ[RENDEZVOUS]).as_uri(),
                world_size=train.get_world_size(),
                rank=train.get_world_rank(),
            )
        context = RankContext(device, job["run"], link)
        try:
            result = cloudpickle.loads(ray.get(job["work"]))(context, context.run, link.send)
        finally:
            context.close()
        if context.rank == 0:
            link.post()
            ray.get(mailbox.conclude.remote("result", result))
    except Exception as error:
        if _lost_a_peer(error) and not ray.get(mailbox.is_concluded.remote()):
            time.sleep(10)  # Train will soon end this rank itself, and then prints no traceback.
            raise
        link.post()
        ray.get(mailbox.conclude.remote("error", _portable(error, train.get_world_rank())))
    finally:
        link.ended.set()
        log.removeHandler(link)
        with suppress(Exception):  # A peer that waits in a collective is then released.
            distributed.destroy_process_group()


def _lost_a_peer(error: Exception) -> bool:
    named = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return named or isinstance(error, distributed.DistError)


def _portable(error: Exception, rank: int) -> Exception:
    """The error as the driver will raise it, with this process's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(copy, InputError):
        copy.add_note(f"In rank {rank}:\n{trace}")
    return copy
