"""The learner feeds the agent from the replay worker, and keeps the next batches on their way."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from rlplatform.core.errors import Diverged
from rlplatform.core.means import Means
from rlplatform.core.schedule import value_at
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.experiment.interface import Future, Worker
from rlplatform.nn.learners import ALONE, Learners
from rlplatform.nn.prepare import observation_bytes
from rlplatform.nn.transfer import Upload
from rlplatform.rl.agent import Agent, Batch, Update
from rlplatform.rl.replay import EXTRA, Writes
from rlplatform.rl.tasks import has_dataset

# One call to replay fetches a chunk of this many batches, or as many as fit in these bytes.
CHUNK_UPDATES, CHUNK_BYTES = 16, 8 * 2**20
MOST_FAILURES = 100  # updates in a row that are not finite, after which the run has diverged
MOST_FAILURES_ON_A_ROBOT = 5  # Weights that are about to diverge would drive it at full power.
HELD_OUT_WINDOWS = 1024


class Chunk:
    """Several batches on their way from replay to the device."""

    def __init__(self, sample: Future, device: torch.device, learners: Learners = ALONE) -> None:
        self.sample, self._device, self._learners = sample, device, learners

    @cached_property
    def arrays(self) -> dict[str, Any]:
        return self.sample.result()

    @cached_property
    def upload(self) -> Upload:
        return Upload(self.share(self._learners), self._device)

    def share(self, learners: Learners) -> dict[str, Any]:
        """One learner's part of every batch. Arrays are [batches, B] or [batches, T, B, ...]."""
        fields = {k: self.arrays[k] for k in Batch._fields if k in self.arrays}
        return tree_map(lambda x: learners.share(x, min(x.ndim - 1, 2)), fields)

    def batch(self, k: int) -> Batch:
        return Batch(**self.upload.batch(k))

    def writes(self, k: int, update: Update) -> Writes:
        """What the update on batch `k` changes in replay."""
        first, mask, writes = self.arrays["row"][k], self.arrays["mask"][k], {}
        if update.priorities is not None:
            # A window whose priority reached 0 would never be drawn again.
            priorities = update.priorities.detach().reshape(first.shape).clamp(min=1e-6)
            writes["priority"] = first, priorities.cpu().numpy()
        rows = self.arrays["rows"][k]  # [H, B]
        for name, values in update.extras.items():
            new = values.detach().cpu().numpy()
            changed = mask & ~np.isnan(new).reshape(*mask.shape, -1).any(-1)
            writes[EXTRA + name] = rows[changed], new[changed]
        return writes


def make_updates(
    agent: Agent, upload: Upload, batches: range, step: int | None, learners: Learners
) -> dict[int, Update]:
    """Update on some of a chunk's batches. With no `step`, each update is a step of its own."""
    updates = {}
    for k in batches:
        seed = derive_seed(agent.config.seed, "update", agent.updates)
        batch, at = Batch(**upload.batch(k)), agent.updates if step is None else step
        # A checkpoint holds the global generators of rank 0 alone, so the others' are reseeded.
        with seeded(derive_seed(seed, learners.rank)) if learners.rank else nullcontext():
            updates[k] = update = agent.update(batch, at, seed)
        if not isinstance(update, Update):
            raise TypeError(f"update must return rl.Update(metrics), and returned {update!r}.")
        agent.updates += 1
    return updates


class Learner:
    """Runs updates in chunks. Chunk c+1 is drawn while chunk c trains.

    So c+1 sees what the updates of c-1 wrote to replay, and not what those of c write. This lag is
    the same in both runtimes and across a pause, which is what makes their results equal.
    """

    learners = ALONE

    def __init__(self, agent: Agent, replay: Worker, stopping: Callable[[], bool]) -> None:
        self.agent, self.replay, self.config, self._stopping = agent, replay, agent.config, stopping
        window = self.config.horizon + agent.policy.frames
        batch_bytes = self.config.batch_size * window * observation_bytes(agent.policy.shapes)
        self.chunk_size = max(1, min(CHUNK_UPDATES, CHUNK_BYTES // batch_bytes))
        self.pending_updates = 0.0  # that collected decisions have earned, by `utd`
        self.skipped_updates = self._failures_in_a_row = 0
        self._queued_writes: Writes = {}  # from the last whole chunk, and not yet sent to replay
        self._chunk_writes: Writes = {}  # from the chunk in progress
        self._waiting_since = 0.0

    @property
    def diverging(self) -> bool:
        """Whether the latest update was not finite."""
        return self._failures_in_a_row > 0

    def train_offline(self, target: int, means: Means) -> None:
        """Update on the dataset until there have been `target` updates, or until a stop.

        Where it pauses changes nothing, because a chunk that is left halfway is drawn again.
        """
        size, demos, upcoming = self.chunk_size, self.config.batch_size, None
        self._waiting_since = time.perf_counter()
        while (done := self.agent.updates) < target:
            first = done - done % size
            stop = min(first + size, target)
            whole = stop == first + size
            current = upcoming or self._request(first, size, demos)
            sent = self._send_writes() if whole else None
            upcoming = self._request(stop, size, demos) if stop < target else None
            self._train(current, range(done - first, stop - first), upcoming, sent, None, means)
            if whole:
                self._end_chunk()
            if self._stopping():
                return

    def train_online(self, step: int, means: Means, enough: Callable[[], bool]) -> bool:
        """Make the pending updates and return True, or return False if a stop comes first.

        `enough` is asked after each chunk. If it says so, the rest stay pending for the next round.
        """
        config, demos, self._waiting_since = self.config, None, time.perf_counter()
        if config.replay.balanced:
            demos = math.floor(value_at(config.replay.demo_share, step) * config.batch_size + 1e-9)

        def request(first: int, pending: float) -> Chunk | None:
            count = min(self.chunk_size, int(pending))
            return self._request(first, count, demos) if count else None

        upcoming = request(self.agent.updates, self.pending_updates)
        while upcoming:
            count = min(self.chunk_size, int(self.pending_updates))
            current, sent = upcoming, self._send_writes()
            upcoming = request(self.agent.updates + count, self.pending_updates - count)
            self._train(current, range(count), upcoming, sent, step, means)
            self.pending_updates -= count
            self._end_chunk()
            if upcoming and self._stopping():
                return False
            if enough():
                break
        self.flush_writes()
        return True

    def set_step(self, step: int) -> None:
        self.agent.policy.set_step(step)

    def observe_rewards(self, rewards: np.ndarray) -> None:
        self.agent.observe_rewards(rewards)

    def agent_changed(self) -> None:
        """Called after a change to the agent that no update has made."""

    def flush_writes(self) -> None:
        """Bring replay up to date with every update so far."""
        while self._queued_writes or self._chunk_writes:
            if sent := self._send_writes():
                sent.result()
            self._end_chunk()

    def held_out_losses(self, step: int, seed: int, rows: range | None = None) -> dict[str, float]:
        """On the held-out episodes, or on those within some `rows` of the dataset."""
        means, size = Means(), min(self.config.batch_size, HELD_OUT_WINDOWS)
        for number in range(min(16, HELD_OUT_WINDOWS // size)):
            draw = derive_seed(seed, "held out", number)
            sample = self.replay.call("sample_held_out", draw, size, *([rows] if rows else []))
            chunk = Chunk(sample, self.agent.device)
            means.add(self.agent.held_out_losses(chunk.batch(0), step, draw))
        return {f"eval/{name}": value for name, value in means.pop().items()}

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the run format, which holds the priorities apart from the extras."""
        state: dict[str, Any] = {"owed": self.pending_updates, "updates": self.agent.updates}
        for key, writes in (("unsent", self._queued_writes), ("recent", self._chunk_writes)):
            extras = dict(writes)
            state |= {key: extras.pop("priority", None), f"{key}_extras": extras}
        return state | {"skipped": self.skipped_updates, "skips_in_a_row": self._failures_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def writes(key: str) -> Writes:
            priorities = {"priority": state[key]} if state.get(key) else {}
            return priorities | state.get(f"{key}_extras", {})

        self.pending_updates, self.agent.updates = state["owed"], state["updates"]
        self.skipped_updates, self._failures_in_a_row = state["skipped"], state["skips_in_a_row"]
        self._queued_writes, self._chunk_writes = writes("unsent"), writes("recent")

    def _request(self, first_update: int, count: int, demos: int | None) -> Chunk:
        """Ask for `count` batches, each with `demos` windows that a person showed, if any."""
        seed = derive_seed(self.config.seed, "replay", first_update)
        sample = self.replay.call("sample", seed, count, self.config.batch_size, demos)
        return Chunk(sample, self.agent.device, self.learners)

    def _send_writes(self) -> Future | None:
        writes, self._queued_writes = self._queued_writes, {}
        return self.replay.call("write", writes) if writes else None

    def _end_chunk(self) -> None:
        self._queued_writes, self._chunk_writes = self._chunk_writes, {}

    def _update(self, chunk: Chunk, batches: range, step: int | None) -> dict[int, Update]:
        return make_updates(self.agent, chunk.upload, batches, step, self.learners)

    def _train(
        self,
        chunk: Chunk,
        batches: range,
        upcoming: Chunk | None,
        sent: Future | None,
        step: int | None,
        means: Means,
    ) -> None:
        _ = chunk.upload
        arrived = time.perf_counter()
        updates = self._update(chunk, batches, step)
        if upcoming and self.agent.device.type == "cuda":
            _ = upcoming.upload  # It is copied while the device works through those updates.
        for k, update in updates.items():
            self._record(chunk, k, update, means)
        computing = time.perf_counter() - arrived
        if sent:
            sent.result()
        now = time.perf_counter()
        waiting, self._waiting_since = now - self._waiting_since - computing, now
        means.add({"time/wait": waiting / len(batches), "time/update": computing / len(batches)})
        most = MOST_FAILURES_ON_A_ROBOT if self.config.env.exclusive else MOST_FAILURES
        if self._failures_in_a_row >= most:
            raise Diverged(
                f"Training has diverged: the last {self._failures_in_a_row} updates had a loss, a "
                "gradient or a metric that was not finite. Lower `lr`, or scale the rewards and "
                "states down. In TD-MPC, reward_scale=auto and model.normalize_states=true do that."
            )

    def _record(self, chunk: Chunk, k: int, update: Update, means: Means) -> None:
        """Log an update's metrics, and keep what it has to write to replay."""
        applied = bool(update.applied)
        self.skipped_updates += not applied
        metrics = update.read_metrics() if applied else {}
        means.add({f"train/{name}": value for name, value in metrics.items()})
        if not (applied and all(map(math.isfinite, metrics.values()))):
            self._failures_in_a_row += 1
            return
        self._failures_in_a_row = 0
        if has_dataset(self.config):
            means.add({"train/demo_batch_size": int((chunk.arrays["row"][k] < 0).sum())})
        for column, (rows, values) in chunk.writes(k, update).items():
            earlier = self._chunk_writes.get(column, (rows[:0], values[:0]))
            self._chunk_writes[column] = np.r_[earlier[0], rows], np.r_[earlier[1], values]
