"""The link between a run's driver and a learner, or ranks, in other processes."""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from rlplatform.core.errors import InputError
from rlplatform.core.faults import WorkerDied, cause_of, is_worker_death
from rlplatform.core.stopping import Stop
from rlplatform.runtime.cluster import ResourceRequest, on_node
from rlplatform.runtime.mailbox import Mailbox, Message
from rlplatform.runtime.worker_environment import WorkerEnvironment

POST_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    """What another process is given. It can open `work` once it has entered the surroundings."""

    mailbox: Any
    surroundings: WorkerEnvironment
    work: Any

    def open(self) -> Any:
        self.surroundings.enter()
        return cloudpickle.loads(ray.get(self.work))


@contextmanager
def posted(work: object) -> Iterator[Job]:
    actor: Any = ray.remote(num_cpus=0)(Mailbox)
    mailbox = actor.options(scheduling_strategy=on_node()).remote()
    try:
        yield Job(mailbox, WorkerEnvironment.here(), ray.put(cloudpickle.dumps(work)))
    finally:
        ray.kill(mailbox)


def follow(
    job: Job,
    is_going: Callable[[], bool],
    room: ResourceRequest,
    stop: Stop,
    tell: Callable[..., None],
) -> Any:
    """In the driver: pass news and stops on, until there is an outcome or nobody to give one."""
    started = False
    while True:
        going = is_going()
        messages, outcome = ray.get(job.mailbox.collect.remote(stop.requested))
        for method, arguments in messages:
            started |= method == "started"
            tell(method, *arguments)
        if outcome and outcome[0] == "error":
            raise outcome[1]
        if outcome:
            return outcome[1]
        if not going:
            raise WorkerDied("A worker died")
        if not started:
            room.check()
            if stop.requested:
                raise InterruptedError("The workers had not started.")
        time.sleep(POST_SECONDS)


class Link(logging.Handler, Stop):
    """Stands for the driver's reporter and its signals. Calls and logs are sent on in batches."""

    def __init__(self, mailbox: Any, speaks: bool) -> None:
        logging.Handler.__init__(self)
        Stop.__init__(self)
        self._mailbox, self._speaks, self._stop = mailbox, speaks, False
        self._queue: list[Message] = []
        self._sending, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "Link":
        log = logging.getLogger("rlplatform")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False
        threading.Thread(target=self._keep_posting, name="link", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        logging.getLogger("rlplatform").removeHandler(self)

    @property
    def requested(self) -> bool:
        return self._stop

    def send(self, method: str, *args: Any) -> None:
        if self._speaks:
            self._queue.append((method, args))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())

    def succeed(self, result: Any) -> None:
        self._post()
        ray.get(self._mailbox.conclude.remote("result", result))

    def fail(self, error: BaseException, where: str) -> None:
        self._post()
        ray.get(self._mailbox.conclude.remote("error", _portable(error, where)))

    def _post(self) -> None:
        with self._sending:
            messages = [self._queue.pop(0) for _ in range(len(self._queue))]
            self._stop = ray.get(self._mailbox.post.remote(messages))

    def _keep_posting(self) -> None:
        try:
            while not self._ended.wait(POST_SECONDS):
                self._post()
        except RayError:
            if not self._ended.is_set():
                os._exit(1)  # The driver is gone or has moved on, and the run may be another's.


def _portable(error: BaseException, where: str) -> BaseException:
    """The error as the driver will raise it, with this process's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = cloudpickle.loads(
            cloudpickle.dumps(WorkerDied(cause_of(error)) if is_worker_death(error) else error)
        )
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(copy, InputError):
        copy.add_note(f"In {where}:\n{trace}")
    return copy
