"""A classifier that looks at the robot's cameras in a thread, so that no step waits for it."""

from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from rlplatform.rl.recording import VERDICT
from rlplatform.rl.reward_model import RewardModel

Frames = list[dict[str, Any]]


class Judge:
    """A frame that it had no time to look at gets the verdict on the last one that it did."""

    def __init__(self, model: RewardModel, example: Any) -> None:
        self._model, self._thread = model, ThreadPool(1)
        self._thread.apply(model.sees_success, ([example],))  # The first call is the slowest.
        self._pending: tuple[int, AsyncResult[list[bool]]] | None = None

    def begin(self) -> None:
        self._pending = None

    def look(self, frames: Frames, observation: Any) -> None:
        """Judge what the last frame's action has led to, unless an earlier one is being judged."""
        if not self._pending:
            verdict = self._thread.apply_async(self._model.sees_success, ([observation],))
            self._pending = len(frames) - 1, verdict

    def ends_the_episode(self, frames: Frames, wait: bool = False) -> bool:
        """Write any new verdict into `frames`."""
        if len(frames) > 1:
            frames[-1].setdefault(VERDICT, frames[-2].get(VERDICT, False))
        if not (self._pending and (wait or self._pending[1].ready())):
            return False
        (index, verdict), self._pending = self._pending, None
        (success,) = verdict.get()
        for frame in frames[index:]:
            frame[VERDICT] = success
        return success and self._model.settings.terminate

    def close(self) -> None:
        if self._pending:
            self._pending[1].wait(5)
        self._thread.terminate()
