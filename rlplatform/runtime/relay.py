"""Passing events, logs and stops between a run's driver and a learner in other processes."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.exceptions import RayError

from rlplatform.core.devices import choose_device
from rlplatform.core.faults import WorkerDied, copy_to_send, exits_as_errors
from rlplatform.core.stopping import Stop
from rlplatform.runtime.actors import Mailbox
from rlplatform.runtime.cluster import ResourceRequest, on_node
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.worker_environment import WorkerEnvironment

log = logging.getLogger(__name__)
POST_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    """What the learner's process is given."""

    mailbox: Any
    environment: WorkerEnvironment
    pickled: Any  # a reference to the function and the placement, in Ray's object store

    def open(self) -> tuple[Callable[..., Any], Placement, torch.device]:
        """Set this process up, and return the function to call, its placement and its device."""
        self.environment.enter()  # Unpickling may import users' modules.
        function, placement = cloudpickle.loads(ray.get(self.pickled))
        torch.set_num_threads(placement.config.threads)
        device = choose_device(placement.device_in_worker)
        if placement.device == "cuda" and device.type != "cuda":
            log.warning(
                "This node declares a GPU that torch %s cannot use, so the CPU does the work. "
                "Check the driver and torch's build there.",
                torch.__version__,
            )
        return exits_as_errors(BaseException)(function), placement, device

    def has_outcome(self) -> bool:
        return bool(ray.get(self.mailbox.has_outcome.remote()))


def run_remotely(
    start: Callable[[Job, Placement], AbstractContextManager[Callable[[], bool]]],
    function: Callable[..., Any],
    placement: Placement,
    stop: Stop,
    report: Callable[[Any], None],
) -> Any:
    """Call `function(context, report)` in other processes, and return or raise what it does.

    `start` starts those processes, and gives a function that says whether they are still running.
    """
    with ExitStack() as stack:
        actor: Any = ray.remote(num_cpus=0)(Mailbox)
        stack.callback(ray.kill, mailbox := actor.options(scheduling_strategy=on_node()).remote())
        request = ResourceRequest(placement.bundles, placement.config._placement().wait_seconds)
        stack.callback(request.withdraw)
        pickled = ray.put(cloudpickle.dumps((function, placement)))
        job = Job(mailbox, WorkerEnvironment.here(), pickled)
        is_running, has_reported = stack.enter_context(start(job, placement)), False
        while True:
            running = is_running()  # Checked first, so that a learner's last messages are read.
            messages, outcome = ray.get(mailbox.collect.remote(stop.requested))
            for message in map(cloudpickle.loads, messages):
                if isinstance(message, logging.LogRecord):
                    log.log(message.levelno, "%s", message.msg)
                else:
                    has_reported = True
                    report(message)
            if outcome:
                if isinstance(result := cloudpickle.loads(outcome), BaseException):
                    raise result
                return result
            if not running:
                raise WorkerDied("A worker died")
            if not has_reported:
                request.check()
                if stop.requested:
                    raise InterruptedError("The workers had not started.")
            time.sleep(POST_SECONDS)


class DriverLink(logging.Handler, Stop):
    """The learner's end. A thread sends events and logs in batches, and learns of a stop."""

    def __init__(self, mailbox: Any, reports: bool) -> None:
        logging.Handler.__init__(self)
        Stop.__init__(self)
        self._mailbox, self._reports, self._stop = mailbox, reports, False
        self._queue: list[bytes] = []
        self._sending, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "DriverLink":
        logger = logging.getLogger("rlplatform")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        threading.Thread(target=self._keep_posting, name="link", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        logging.getLogger("rlplatform").removeHandler(self)

    @property
    def requested(self) -> bool:
        return self._stop

    def report(self, event: object) -> None:
        if self._reports:
            self._queue.append(cloudpickle.dumps(event))

    def emit(self, record: logging.LogRecord) -> None:
        self.report(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    def succeed(self, result: object) -> None:
        self._post(cloudpickle.dumps(result))

    def fail(self, error: BaseException, where: str) -> None:
        self._post(cloudpickle.dumps(copy_to_send(error, where)))

    def _post(self, outcome: bytes | None = None) -> None:
        with self._sending:
            messages = [self._queue.pop(0) for _ in range(len(self._queue))]
            self._stop = ray.get(self._mailbox.post.remote(messages, outcome))

    def _keep_posting(self) -> None:
        try:
            while not self._ended.wait(POST_SECONDS):
                self._post()
        except RayError:
            if not self._ended.is_set():
                os._exit(1)  # The driver has died or given up, and another may now own the run.
