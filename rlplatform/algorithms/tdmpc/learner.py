"""Feeding the agent from the replay worker, with the next batches always on their way."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlplatform.algorithms.tdmpc.agent import Agent, Batch
from rlplatform.experiment import Future, Worker
from rlplatform.runs.metrics import Means
from rlplatform.seeding import derive_seed

CHUNK_UPDATES = 16  # batches fetched in one call,
CHUNK_BYTES = 8 * 2**20  # or as many as fit in this
MOST_SKIPS = 100  # in a row


class Learner:
    """Runs updates in chunks. Chunk c+1 is drawn while chunk c trains.

    So c+1 sees the priorities from c-1 and not those from c. This lag is the same in both runtimes
    and across a pause, which is what makes their results equal.
    """

    def __init__(self, agent: Agent, replay: Worker, observation_bytes: int) -> None:
        self.agent, self.replay, self.config = agent, replay, agent.config
        window = self.config.horizon + self.config.model.frames
        batch_bytes = self.config.batch_size * window * observation_bytes
        self.chunk = max(1, min(CHUNK_UPDATES, CHUNK_BYTES // batch_bytes))
        self.owed = 0.0  # updates that collected decisions have earned
        self.updates = self.skips_in_a_row = 0
        self.unsent: tuple[np.ndarray, np.ndarray] | None = None  # the last chunk's priorities

    def catch_up(self, step: int, means: Means, stopping: Callable[[], bool]) -> bool:
        """Run the updates that are owed, and return True, or pause early and return False."""
        upcoming = self._request(self.updates, self.owed)
        while upcoming:
            began = time.perf_counter()
            count = min(self.chunk, math.floor(self.owed))
            current, sent = upcoming, self._send_priorities()
            upcoming = self._request(self.updates + count, self.owed - count)
            chunk = current.result()
            arrived = time.perf_counter()
            self._train(chunk, step, means)
            trained = time.perf_counter()
            if sent:
                sent.result()
            waited = arrived - began + time.perf_counter() - trained
            means.add({"time/wait": waited / count, "time/update": (trained - arrived) / count})
            if upcoming and stopping():
                return False
        if sent := self._send_priorities():
            sent.result()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("owed", "updates", "skips_in_a_row", "unsent")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in self.state_dict():
            setattr(self, key, state[key])

    def _request(self, update: int, owed: float) -> Future | None:
        if owed < 1:
            return None
        seed, count = derive_seed(self.config.seed, "replay", update), min(self.chunk, int(owed))
        return self.replay.call("sample", seed, count, self.config.batch_size)

    def _send_priorities(self) -> Future | None:
        unsent, self.unsent = self.unsent, None
        return self.replay.call("set_priorities", *unsent) if unsent else None

    def _train(self, chunk: dict[str, Any], step: int, means: Means) -> None:
        rows, priorities = [], []
        for row, batch in zip(chunk["row"], self._batches(chunk), strict=True):
            seed = derive_seed(self.config.seed, "update", self.updates)
            priority, metrics = self.agent.update(batch, step, seed)
            self.updates, self.owed = self.updates + 1, self.owed - 1
            self.skips_in_a_row = self.skips_in_a_row + 1 if priority is None else 0
            if priority is not None:
                rows.append(row)
                priorities.append(priority)
                means.add({f"train/{name}": value for name, value in metrics.items()})
        if rows:
            self.unsent = np.concatenate(rows), torch.cat(priorities).cpu().numpy()
        if self.skips_in_a_row >= MOST_SKIPS:
            raise FloatingPointError(
                f"Training has diverged: the last {self.skips_in_a_row} updates had a loss or a "
                "gradient that was not finite. Lower `lr`, or set reward_scale=auto and "
                "model.normalize_states=true."
            )

    def _batches(self, chunk: dict[str, Any]) -> Iterator[Batch]:
        def load(array: np.ndarray) -> torch.Tensor:
            # A copy: Ray's arrays are read-only, and alignment in memory can change the last bit.
            return torch.tensor(array, device=self.agent.device)

        for k in range(len(chunk["row"])):
            yield Batch(
                {key: load(value[k]) for key, value in chunk["observations"].items()},
                *(
                    load(chunk[key][k])
                    for key in ("action", "reward", "terminated", "mask", "weight")
                ),
            )
