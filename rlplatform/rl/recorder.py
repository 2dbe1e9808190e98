"""Writing a recording as its episodes are played. A thread does the work, so no step waits."""

import queue
import threading
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from filelock import FileLock, Timeout

from rlplatform.core.errors import Failure, InputError, first_line
from rlplatform.core.spaces import Spaces
from rlplatform.data.dataset import Columns
from rlplatform.data.formats.lerobot_writer import LeRobotWriter, Quality
from rlplatform.data.stats import CORRECTED
from rlplatform.envs.checked import CheckedEnv, Step
from rlplatform.envs.robot import lock_file
from rlplatform.rl import recording as columns
from rlplatform.rl.recording import Recording, as_stored, column_names, unusable
from rlplatform.rl.rollout import Rollout, stacked

MOST_WAITING = 300  # frames that are not written yet. With more, steps wait, and are late.
LARGEST_EXACT = 128 * 128  # pixels of a picture that a robot's recording keeps without loss
_EXTRAS = {
    columns.VERDICT: bool,
    columns.EVALUATION: bool,
    columns.OVERRIDDEN: bool,
    columns.STALLED: bool,
    columns.LATE: np.float32,
    columns.INTERVAL: np.float32,
    columns.PLANNING: np.float32,
}
_TYPES = {"action": np.float32, "next.reward": np.float32} | _EXTRAS


class Recorder:
    def __init__(self, recording: Recording, quality: Quality | None = None) -> None:
        """It goes on after the last episode that the folder holds whole."""
        self._recording, self._names = recording, column_names(recording.spaces)
        pictures = [x.picture_shape for x in recording.spaces.inputs if x.kind == "image"]
        if not quality:
            quality = "live" if any(h * w > LARGEST_EXACT for _, h, w in pictures) else "exact"
        # A killed run's robot may still be saving its last episode.
        self._lock = FileLock(lock_file(str(recording.folder.resolve())), 30, thread_local=False)
        try:
            self._lock.acquire()
            self._writer = LeRobotWriter(
                recording.folder, recording.fps, recording.origin, recording.joints, None, quality
            )
            self._writer.resume()
        except Timeout:
            raise InputError(
                f"Another process is recording into {recording.folder}. Use another folder."
            ) from None
        except OSError as error:
            self._lock.release()
            raise unusable(recording.folder, error) from None
        self.episodes = self._writer.episodes  # that have ended, even if they are not saved yet
        self._work: queue.Queue[Callable[[], None] | None] = queue.Queue(MOST_WAITING)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._write, name="recorder", daemon=True)
        self._thread.start()

    def see(self, observation: Any) -> None:
        """Add the observation of the next frame. The caller must not change it afterwards."""
        self._later(partial(self._add, observation))

    def end_episode(self, outcomes: Columns) -> None:
        self._later(partial(self._writer.end_episode, self._recording.task, outcomes))
        self._later(self._writer.save)
        self.episodes += 1

    def discard(self) -> None:
        self._later(self._writer.close)

    def wait(self) -> None:
        """Return once every episode that has ended is on the disk."""
        self._work.join()
        self._check()

    def close(self) -> None:
        """Save the episodes that have ended, and drop the one in progress."""
        if self._thread.is_alive():
            self._work.put(self._writer.close)
            self._work.put(None)
            self._thread.join()
            self._lock.release()
            self._check()

    def _add(self, observation: Any) -> None:
        inputs = self._recording.spaces.inputs
        self._writer.add({self._names[each.name]: as_stored(each, observation) for each in inputs})

    def _later(self, work: Callable[[], None]) -> None:
        self._check()
        self._work.put(work)

    def _check(self) -> None:
        if self._error:
            raise Failure(
                f"Cannot write to {self._recording.folder}: {first_line(self._error)}. The "
                "episodes before this one are safe. Free some space, and repeat the command."
            ) from self._error

    def _write(self) -> None:
        while work := self._work.get():
            try:
                if not self._error:
                    work()
            except Exception as error:
                self._error = error
            self._work.task_done()
        self._work.task_done()


class RecordedEnv(CheckedEnv):
    """It notes each step. An episode is kept only by `end_episode`, and `reset` drops any other."""

    def __init__(
        self, env: gym.Env[Any, Any], env_id: str, spaces: Spaces, recorder: Recorder | None
    ) -> None:
        super().__init__(env, env_id, spaces)
        self.recorder = recorder
        self.frames: list[dict[str, Any]] = []  # Their outcomes can be amended until the end.

    def reset(self, seed: int | None) -> Any:
        if self.frames and self.recorder:
            self.recorder.discard()
        self.frames = []
        self._seen = deepcopy(super().reset(seed))  # A camera may reuse its array.
        return self._seen

    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        if self.recorder:
            self.recorder.see(self._seen)
        self._seen = deepcopy(step.observation)
        executed = action if step.executed_action is None else step.executed_action
        self.frames.append(
            {
                "action": executed.flatten(),
                "next.reward": step.reward,
                "next.done": False,
                "next.terminated": step.terminated,
                "next.success": bool(step.success),
                CORRECTED: bool(step.corrected),
                columns.OVERRIDDEN: not np.array_equal(executed, action),
            }
        )
        return step._replace(observation=self._seen)

    def end_rollout(self, rollout: Rollout, repeat: int, evaluation: bool) -> None:
        """End an episode that a collector has played, with what its classifier made of it."""
        judged = rollout.result.classifier_return is not None
        for step, frame in enumerate(self.frames):
            ends_a_decision = (step + 1) % repeat == 0 or frame is self.frames[-1]
            frame[columns.VERDICT] = (
                judged and ends_a_decision and rollout.rewards[step // repeat] > 0
            )
            frame[columns.EVALUATION] = evaluation
        self.frames[-1]["next.terminated"] = rollout.terminated
        self.end_episode()
        if self.recorder:
            self.recorder.wait()

    def end_episode(self, extras: bool = True) -> Columns:
        """Returns its columns, without the observations. `extras` saves our own columns too."""
        self.frames[-1]["next.done"] = True
        rows: list[Any] = [dict.fromkeys(_EXTRAS, 0) | frame for frame in self.frames]
        outcomes = {
            name: values.astype(_TYPES.get(name, bool)) for name, values in stacked(rows).items()
        }
        self.frames = []
        if self.recorder:
            self.recorder.end_episode(
                {k: x for k, x in outcomes.items() if extras or k not in _EXTRAS}
            )
        return outcomes
