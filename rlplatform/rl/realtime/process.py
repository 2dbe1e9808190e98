"""The run's side of the robot's process, which a learner on another node can call too."""

import logging
import queue
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.managers import BaseManager
from typing import Any

import cloudpickle

from rlplatform.core import helper_process
from rlplatform.core.errors import Failure
from rlplatform.core.spaces import Position
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.rl.config import Reading
from rlplatform.rl.recorded import RecordedEpisodes
from rlplatform.rl.recording import Recording
from rlplatform.rl.scores import Collected

log = logging.getLogger(__name__)
CLOSING_SECONDS = 60
Address = tuple[tuple[str, int], bytes]  # where the robot is served, and the key to it


class RobotProcess:
    """It shares the terminal, so the operator's keys and Ctrl-C reach the robot first."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            module, descriptor = "rlplatform.rl.realtime.controller", theirs.fileno()
            self._process = helper_process.start_in_the_foreground(module, descriptor)
        self._answers, self._sending = queue.Queue[tuple[str, Any]](), threading.Lock()
        self._busy = self._halted = False
        self._answer: tuple[str, Any] = "result", None
        self._send(sys.path)
        self._listener = threading.Thread(target=self._listen, name="robot", daemon=True)
        self._listener.start()

    def open(self, factory: EnvFactory) -> None:
        self.begin("open", factory)
        self.wait(None)
        self._description = self.result()

    def description(self) -> tuple[EnvInfo, Position | None]:
        return self._description

    def record_in(self, recording: Recording) -> None:
        self._recording, self._recorded = recording, RecordedEpisodes(recording)

    def begin(self, method: str, *arguments: Any) -> None:
        """Start a method of `Controller`. Only one runs at a time."""
        self._busy = True
        self._send((method, cloudpickle.dumps(arguments)))

    def collect(self, seed: int, steps: int) -> None:
        self.begin("collect", self._recording, seed, steps)

    def wait(self, seconds: float | None) -> bool:
        """Returns whether the method has ended."""
        if self._busy:
            with suppress(queue.Empty):
                self._answer, self._busy = self._answers.get(timeout=seconds), False
        return not self._busy

    def has_failed(self) -> bool:
        return self.wait(0) and self._answer[0] == "error"

    def result(self) -> Any:
        kind, value = self._answer
        if kind == "error":
            raise value
        return value

    def offer(self, *arguments: Any) -> None:
        self._send(("offer", cloudpickle.dumps(arguments)))

    def count(self) -> int:
        return self._recorded.count()

    def take(self, number: int, reading: Reading) -> tuple[Collected | None, int]:
        return self._recorded.take(number, reading)

    def halt(self) -> None:
        """Have the robot closed before its next step."""
        self._send(("close",))
        self._halted = True

    def close(self) -> None:
        self.halt()
        try:
            self._process.wait(CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("The robot's process did not end, and was killed. Check the robot.")
        finally:
            self._process.kill()
            self._process.wait()
        self._listener.join(1)
        self._connection.close()

    def _send(self, message: Any) -> None:
        with self._sending, suppress(OSError):  # The listener reports that it has gone.
            if not self._halted:
                self._connection.send(message)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                kind, value = cloudpickle.loads(self._connection.recv_bytes())
                if kind == "log":
                    log.log(value[0], "%s", value[1])
                else:
                    self._answers.put((kind, value))
        status = self._process.wait()
        cause = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        error = Failure(
            f"The robot's process ended {cause}. Check the robot. Every episode that it saved is "
            "in the recording, so repeat the command to go on."
        )
        self._answers.put(("error", error))


@contextmanager
def served(robot: RobotProcess, host: str) -> Iterator[Address]:
    """Let a learner on another node call the robot. Only a caller that has the key is heard."""
    kind: Any = type("Manager", (BaseManager,), {})
    kind.register("robot", lambda: robot)
    server = kind((host, 0), key := secrets.token_bytes(32)).get_server()
    server.stop_event = threading.Event()

    def accept() -> None:  # `serve_forever` would spin once it is closed, and replace sys.stdout.
        with suppress(OSError, AttributeError):
            while True:
                caller = server.listener.accept()
                threading.Thread(target=server.handle_request, args=[caller], daemon=True).start()

    threading.Thread(target=accept, name="robot's server", daemon=True).start()
    try:
        yield server.address, key
    finally:
        server.stop_event.set()
        server.listener.close()


def connect(address: Address) -> RobotProcess:
    """What stands in for the robot on the learner's node."""
    kind: Any = type("Manager", (BaseManager,), {})
    kind.register("robot")
    try:
        (manager := kind(*address)).connect()
    except OSError as error:
        host, port = address[0]
        raise Failure(
            f"The learner's node cannot reach the robot's at {host}:{port}: {error}. Let the "
            "cluster's nodes connect to each other on any port."
        ) from None
    return manager.robot()
