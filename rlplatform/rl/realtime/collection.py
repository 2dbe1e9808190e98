"""Collection in real time, as the learner sees it. The robot never waits for any of this.

The robot writes its episodes to the recording, and the learner reads them from there. A run that is
resumed therefore learns from every episode that was saved, in just the way that a live one does.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from rlplatform.config.base import budget
from rlplatform.core import stopping
from rlplatform.core.errors import Diverged
from rlplatform.core.faults import leaves_state_intact
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import Context
from rlplatform.rl.batched_policy import Mode
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.policy import Policy
from rlplatform.rl.pool import weights_of
from rlplatform.rl.recorded import result_of
from rlplatform.rl.scores import Collected, summarise

log = logging.getLogger(__name__)
OFFER_SECONDS = 1.0  # between two sets of weights, while the learner trains
POLL_SECONDS = 0.02


class RealTimeCollection:
    def __init__(
        self,
        config: OffPolicyConfig,
        context: Context,
        inputs: TaskInputs,
        make_policy: Callable[[], Policy],
    ) -> None:
        assert inputs.robot_process
        self._config, self._context, self._robot = config, context, inputs.robot_process
        self._reading = inputs.reading(config)
        self.episodes = self._recorded = 0  # the episodes learned from, and the next to read
        self._mode: Mode = "evaluate" if inputs.evaluating else "explore"
        self._offered_at, self._closed = 0.0, threading.Event()
        threading.Thread(target=self._pass_on_a_stop, name="stop", daemon=True).start()

        device = "cpu" if config.collector_device == "cpu" else config.device
        pickled = cloudpickle.dumps((make_policy, inputs.reward_model))
        last_step = budget(config)  # A planner's horizon may grow with the step.
        self._call("prepare", pickled, device, config.threads, last_step, self._mode, inputs.limit)
        if not inputs.evaluating:
            log.info("A run in real time cannot be repeated or resumed bit for bit.")

    def collect(self, policy: Policy, step: int, updates: int) -> Collected:
        """Wait for the next episode. The robot goes on by itself until the budget is spent."""
        self._mode = "random" if self._config._acts_at_random(step) else "explore"
        self._offer(policy)
        robot = self._robot
        with self._waiting():
            while True:
                # These are asked first, so that the robot's last episode cannot be missed.
                resting, failed = robot.wait(0), robot.has_failed()
                found, self._recorded = robot.take(self._recorded, self._reading)
                left = budget(self._config) - step - (found.steps if found else 0)
                if resting and not failed and left > 0 and not self._has_episode():
                    robot.collect(self._config.seed, left)
                if found:
                    self.episodes += 1
                    return found
                if failed:
                    robot.result()  # It raises the robot's error.
                stopping.check()
                time.sleep(POLL_SECONDS)

    def interrupts(self, policy: Policy) -> bool:
        """Called between updates. Returns whether the learner should turn to the robot now."""
        if time.monotonic() > self._offered_at + OFFER_SECONDS:
            self._offer(policy)
        return self._has_episode() or self._robot.has_failed()

    def evaluate(self, policy: Policy, seed: int, diagnose: object) -> dict[str, float]:
        """Only `rlplatform eval` asks for this, and it makes no diagnostics."""
        self._offer(policy)
        seeds = [derive_seed(seed, episode) for episode in range(self._config.eval_episodes)]
        played = self._call("evaluate", seeds)
        return summarise([result_of(each, self._reading.classifier) for each in played], "eval")

    def state_dict(self) -> dict[str, Any]:
        """Its keys are part of the run format."""
        return {"episodes": self.episodes, "recorded": self._recorded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes, self._recorded = state["episodes"], state.get("recorded", 0)

    def close(self) -> None:
        self._closed.set()

    def _has_episode(self) -> bool:
        return self._robot.count() > self._recorded

    def _offer(self, policy: Policy) -> None:
        if not all(each.isfinite().all() for each in policy.parameters()):
            raise Diverged(
                "Training has diverged: the policy's weights are not finite, and were not sent to "
                "the robot. Lower `lr`, and repeat the command."
            )
        self._robot.offer(weights_of(policy), self._mode)
        self._offered_at = time.monotonic()

    def _call(self, method: str, *arguments: Any) -> Any:
        self._robot.begin(method, *arguments)
        with self._waiting():
            while not self._robot.wait(POLL_SECONDS):
                stopping.check()
            return self._robot.result()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with stopping.abandoning(lambda: self._context.stopping), leaves_state_intact():
            yield

    def _pass_on_a_stop(self) -> None:
        """The learner sees a stop only between its updates, and the arm must not wait for that."""
        while not self._closed.wait(POLL_SECONDS):
            if self._context.stopping:
                return self._robot.halt()
