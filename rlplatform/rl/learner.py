"""Feeding the agent from the replay worker, with the next batches always on their way."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rlplatform.algorithms.tdmpc.agent import Agent
from rlplatform.algorithms.tdmpc.batch import Batch
from rlplatform.core.means import Means
from rlplatform.core.schedule import value_at
from rlplatform.core.seeding import derive_seed
from rlplatform.experiment.interface import Future, Worker
from rlplatform.nn.transfer import Upload

CHUNK_UPDATES = 16  # batches fetched in one call,
CHUNK_BYTES = 8 * 2**20  # or as many as fit in this
MOST_SKIPS = 100  # in a row
HELD_OUT_WINDOWS = 1024
Priorities = tuple[np.ndarray, np.ndarray]  # rows, and their new values


class Chunk:
    """Batches on their way: from replay, and then to the device."""

    def __init__(self, drawn: Future, device: torch.device) -> None:
        self._drawn, self._device = drawn, device

    @cached_property
    def arrived(self) -> tuple[np.ndarray, Upload]:
        """The windows' rows in replay [batches, B], and the batches."""
        arrays = self._drawn.result()
        wanted = {key: arrays[key] for key in Batch._fields if key in arrays}
        return arrays.get("row"), Upload(wanted, self._device)

    def batch(self, k: int) -> Batch:
        return Batch(**self.arrived[1].batch(k))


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
        self.unsent: Priorities | None = None  # from the last whole chunk
        self.recent: Priorities | None = None  # from the chunk in progress
        self._clock = 0.0  # when the wait for the next chunk began

    def pretrain(self, target: int, means: Means, stopping: Callable[[], bool]) -> None:
        """Update on the dataset until there have been `target` updates, or pause early.

        Where it pauses changes nothing: a chunk that is left halfway is drawn again.
        """
        size, upcoming, self._clock = self.config.batch_size, None, time.perf_counter()
        while self.updates < target:
            first = self.updates - self.updates % self.chunk
            stop = min(first + self.chunk, target)
            whole = stop == first + self.chunk
            current = upcoming or self._request(first, self.chunk, size)
            sent = self._send_priorities() if whole else None
            upcoming = self._request(stop, self.chunk, size) if stop < target else None
            batches = range(self.updates - first, stop - first)
            self._train(current, upcoming, sent, batches, None, means)
            if whole:
                self.unsent, self.recent = self.recent, None
            if stopping():
                return

    def end_pretraining(self) -> None:
        for _ in range(2):
            if sent := self._send_priorities():
                sent.result()
            self.unsent, self.recent = self.recent, None

    def catch_up(self, step: int, means: Means, stopping: Callable[[], bool]) -> bool:
        """Run the updates that are owed, and return True, or pause early and return False."""
        config, self._clock = self.config, time.perf_counter()
        share = value_at(config.replay.demo_share, step)
        demos = math.floor(share * config.batch_size + 1e-9) if config.replay.balanced else None

        def request(update: int, owed: float) -> Chunk | None:
            return self._request(update, min(self.chunk, int(owed)), demos) if owed >= 1 else None

        upcoming = request(self.updates, self.owed)
        while upcoming:
            count = min(self.chunk, math.floor(self.owed))
            current, sent = upcoming, self._send_priorities()
            upcoming = request(self.updates + count, self.owed - count)
            self._train(current, upcoming, sent, range(count), step, means)
            self.owed, self.unsent, self.recent = self.owed - count, self.recent, None
            if upcoming and stopping():
                return False
        if sent := self._send_priorities():
            sent.result()
        return True

    def held_out_losses(self, step: int, seed: int) -> dict[str, float]:
        means, size = Means(), min(self.config.batch_size, HELD_OUT_WINDOWS)
        for number in range(min(16, HELD_OUT_WINDOWS // size)):
            draw = derive_seed(seed, "held out", number)
            batch = Chunk(self.replay.call("sample_held_out", draw, size), self.agent.device).batch(
                0
            )
            means.add({f"eval/{k}": v for k, v in self.agent.losses(batch, step, draw).items()})
        return means.pop()

    def state_dict(self) -> dict[str, Any]:
        keys = ("owed", "updates", "skips_in_a_row", "unsent", "recent")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in self.state_dict().keys() & state.keys():
            setattr(self, key, state[key])

    def _request(self, update: int, count: int, demos: int | None) -> Chunk:
        seed = derive_seed(self.config.seed, "replay", update)
        mixing = [demos] if self.config.dataset.path else []
        drawn = self.replay.call("sample", seed, count, self.config.batch_size, *mixing)
        return Chunk(drawn, self.agent.device)

    def _send_priorities(self) -> Future | None:
        unsent, self.unsent = self.unsent, None
        return self.replay.call("set_priorities", *unsent) if unsent else None

    def _train(
        self,
        chunk: Chunk,
        upcoming: Chunk | None,
        sent: Future | None,
        batches: range,
        step: int | None,
        means: Means,
    ) -> None:
        """Update on some of a chunk's batches. Offline, each update is a step of its own."""
        config, (drawn, _), started = self.config, chunk.arrived, []
        arrived = time.perf_counter()
        for k in batches:
            seed = derive_seed(config.seed, "update", self.updates)
            at = self.updates if step is None else step
            started.append((drawn[k], at, self.agent.update(chunk.batch(k), at, seed)))
            self.updates += 1
        if upcoming and self.agent.device.type == "cuda":
            _ = upcoming.arrived  # It is copied while the device works through those updates.
        rows, priorities = [], []
        for row, at, update in started:
            priority, metrics = update.read()
            self.skips_in_a_row = self.skips_in_a_row + 1 if priority is None else 0
            if priority is not None:
                rows.append(row)
                priorities.append(priority)
                if config.variant == "fowm":
                    metrics["expectile"] = value_at(config.loss.expectile, at)
                if config.dataset.path:
                    metrics["demo_batch_size"] = int((row < 0).sum())
                means.add({f"train/{name}": value for name, value in metrics.items()})
        if rows:
            new = np.concatenate(rows), torch.cat(priorities).cpu().numpy()
            old = self.recent or (new[0][:0], new[1][:0])
            self.recent = np.concatenate([old[0], new[0]]), np.concatenate([old[1], new[1]])
        computed = time.perf_counter() - arrived
        if sent:
            sent.result()
        now = time.perf_counter()
        waited, self._clock = now - self._clock - computed, now
        means.add({"time/wait": waited / len(batches), "time/update": computed / len(batches)})
        if self.skips_in_a_row >= MOST_SKIPS:
            raise FloatingPointError(
                f"Training has diverged: the last {self.skips_in_a_row} updates had a loss or a "
                "gradient that was not finite. Lower `lr`, or set reward_scale=auto and "
                "model.normalize_states=true."
            )
