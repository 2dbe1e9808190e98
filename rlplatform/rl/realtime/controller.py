"""The program of the robot's own process, which `RobotProcess` starts and sends its calls to.

It stops the robot, and saves the episodes that have ended, as soon as the run's process has gone.
"""

import logging
import os
import queue
import signal
import sys
import threading
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from rlplatform.core.devices import choose_device
from rlplatform.core.faults import copy_to_send, exits_as_errors
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.spaces import Position
from rlplatform.core.stopping import SIGNALS, Stop
from rlplatform.data.dataset import Columns
from rlplatform.envs.factory import EnvFactory, EnvInfo
from rlplatform.rl.batched_policy import Mode
from rlplatform.rl.realtime.loop import ControlLoop, limits_of, open_robot
from rlplatform.rl.realtime.planners import PolicyPlanner, Weights
from rlplatform.rl.recording import Recording
from rlplatform.rl.reward_model import RewardModel


class Controller:
    def __init__(self, stop: Stop, stack: ExitStack) -> None:
        self._stop, self._stack = stop, stack

    def open(self, factory: EnvFactory) -> tuple[EnvInfo, Position | None]:
        self._config = factory.config
        self._robot, self._info = open_robot(factory, self._stack)
        self._robot.stopping = lambda: self._stop.requested
        return self._info, limits_of(self._robot).position

    def prepare(
        self,
        pickled: bytes,
        device: str,
        threads: int,
        step: int,
        mode: Mode,
        limit: list[float],
    ) -> None:
        """Build the policy and the classifier, and time the policy as it is at `step`."""
        reward_model: RewardModel | None
        make_policy, reward_model = cloudpickle.loads(pickled)
        torch.set_num_threads(threads)
        with seeded(0):  # These weights are replaced before anything moves.
            policy = make_policy().to(choose_device(device))
        policy.set_step(step)
        if reward_model:
            reward_model.model.to(policy.device)
        self._planner = PolicyPlanner(policy, mode)
        loop = ControlLoop(
            self._robot, self._config, self._info, self._planner, limit, reward_model
        )
        self._loop = self._stack.enter_context(closing(loop))

    def offer(self, weights: Weights, mode: Mode) -> None:
        self._planner.offer(weights, mode)

    def collect(self, recording: Recording, seed: int, steps: int) -> None:
        """Record whole episodes, one after the other, until they have that many steps."""
        with self._loop.playing(recording) as recorder:
            assert recorder
            while steps > 0:
                number = recording.origin["first_episode"] + recorder.episodes
                label = f"Episode {recorder.episodes}"
                steps -= len(self._loop.play(derive_seed(seed, "episode", number), label)["action"])

    def evaluate(self, seeds: list[int]) -> list[Columns]:
        with self._loop.playing(None):
            return [self._loop.play(seed, f"Episode {n}") for n, seed in enumerate(seeds)]


class _Link(logging.Handler):
    """The connection to the run's process, which also shows and stores what is logged here."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def send(self, kind: str, value: Any) -> None:
        with self._sending, suppress(OSError):  # The run's process may have been killed.
            self._connection.send_bytes(cloudpickle.dumps((kind, value)))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))

    def listen(self, controller: Controller, calls: "queue.Queue[Any]", stop: Stop) -> None:
        """Weights and a stop take effect at once. Other calls wait for their turn."""
        with suppress(EOFError, OSError):
            while (message := self._connection.recv())[0] != "close":
                if message[0] == "offer":
                    controller.offer(*cloudpickle.loads(message[1]))
                else:
                    calls.put(message)
        stop.signal = stop.signal or signal.SIGTERM
        calls.put(None)


def main() -> None:
    connection, stop, calls = Connection(int(sys.argv[1])), Stop(quiet=True), queue.Queue[Any]()
    sys.path[:], link = connection.recv(), _Link(connection)
    logger = logging.getLogger("rlplatform")
    logger.addHandler(link)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with stop.listening(), ExitStack() as stack:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        controller = Controller(stop, stack)
        threading.Thread(target=link.listen, args=(controller, calls, stop), daemon=True).start()
        while call := calls.get():
            try:
                with exits_as_errors():
                    link.send("result", getattr(controller, call[0])(*cloudpickle.loads(call[1])))
            except BaseException as error:
                link.send("error", copy_to_send(error, "the robot's process"))
                break
    sys.stdout.flush()
    os._exit(0)  # A thread of the robot's own, or a stalled policy, must not hold its port open.


if __name__ == "__main__":
    main()
