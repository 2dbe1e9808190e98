"""Prioritised replay (Schaul et al., 2016) of windows of consecutive transitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from rlplatform.data.dataset import Columns
from rlplatform.experiment.interface import Checkpoint, Worker
from rlplatform.rl.priorities import Part, Priorities, draw
from rlplatform.rl.ring import PictureSpace, Ring, row_bytes

_OBSERVATION, EXTRA = "observation/", "extra/"  # prefixes of columns' names
_OF_A_TRANSITION = ("action", "reward", "terminated", "unseen")
SHARD_BYTES = 64 * 2**20
MOST_OPEN = 2**17  # unfinished episodes remembered, which is more than any run plays at once
Shard = tuple[int, int, str]  # its first row, the row after its last, and its key in a checkpoint
Writes = dict[str, tuple[np.ndarray, np.ndarray]]  # for `priority` or an extra: rows, new values


@dataclass(frozen=True)
class Episode:
    """T decisions, and the T+1 observations around them."""

    observations: dict[str, np.ndarray]  # each [T+1, ...]
    actions: np.ndarray  # [T, A], in [-1, 1]
    rewards: np.ndarray  # [T], summed over a repeated action
    terminated: bool  # False if it was cut short, so that its last state still has a value
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # each [T, ...], from the policy
    # An episode may come in pieces, each of which starts at the last observation of the one before.
    # They come in order, and share a number that no other episode of the run has.
    number: int | None = None
    ended: bool = True  # False if another piece may follow
    final_unseen: bool = False  # It terminated, and its last observation only stands in for one.
    corrected: np.ndarray | None = None  # [T] of bool: the decisions in which a person took over

    def __len__(self) -> int:
        return len(self.actions)


def as_rows(*episodes: Episode) -> Columns:
    """All columns but the extras. `elapsed` and `remaining` count within a piece."""
    counts = np.array([len(each) for each in episodes])
    piece = np.repeat(np.arange(len(episodes)), counts + 1)
    remaining = (np.cumsum(counts + 1) - 1)[piece] - np.arange(len(piece))
    terminated = (remaining == 1) & np.array([bool(each.terminated) for each in episodes])[piece]
    rows = {
        _OBSERVATION + key: np.concatenate([each.observations[key] for each in episodes])
        for key in episodes[0].observations
    }
    rows["action"] = np.zeros((len(piece), episodes[0].actions.shape[1]), np.float32)
    rows["action"][remaining > 0] = np.concatenate([each.actions for each in episodes])
    rows["reward"] = np.zeros(len(piece), np.float32)
    rows["reward"][remaining > 0] = np.concatenate([each.rewards for each in episodes])
    return rows | {
        "terminated": terminated,
        "unseen": terminated & np.array([bool(each.final_unseen) for each in episodes])[piece],
        "elapsed": (counts[piece] - remaining).astype(np.int32),
        "remaining": remaining.astype(np.int32),
    }


class Replay:
    """A ring of rows. Each holds an observation and the action and reward that followed it.

    An episode of T decisions takes T+1 rows. Rows are numbered from the run's start, and `first`
    to `end` are still held. Only their priorities and extras ever change. A checkpoint therefore
    stores those whole, and of the other columns only the rows that are new.

    A piece of an episode is stored as an episode is, so two rows hold the observation at which two
    pieces meet. `back` is the distance from the later of them to the earlier, and is 0 in other
    rows. `forward` is the same link from its other end, and is derived from `back`.
    """

    def __init__(
        self,
        capacity: int,
        horizon: int,
        alpha: float,
        beta: float,
        frames: int = 1,
        extra_shapes: Mapping[str, tuple[int, ...]] | None = None,
        space: PictureSpace | None = None,
    ) -> None:
        """Each image of a window comes with the `frames - 1` before it."""
        self.capacity, self.horizon, self.frames = capacity, horizon, frames
        self.beta = beta
        self._extra_shapes = {EXTRA + name: x for name, x in (extra_shapes or {}).items()}
        self.first = self.end = 0
        self._ring = Ring(capacity, space)
        self._priority = Priorities(capacity, alpha)  # 0 where no window starts
        self._corrections = Priorities(capacity, alpha)  # the same, and 0 but for corrections
        self._open: dict[int, int] = {}  # each unfinished episode's last row, by its number

    def add(self, episodes: Sequence[Episode]) -> None:
        """Add whole episodes, or pieces of them, at the largest priority that it holds."""
        links = self._link(episodes)
        if not (episodes := [each for each in episodes if len(each)]):
            return
        rows = as_rows(*episodes) | self._extras_as_rows(episodes)
        count = len(rows["reward"])
        rows["back"] = np.zeros(count, np.int64)
        rows["back"][rows["elapsed"] == 0] = links
        rows["corrected"] = np.zeros(count, bool)
        rows["corrected"][rows["remaining"] > 0] = np.concatenate(
            [np.zeros(len(x), bool) if x.corrected is None else x.corrected for x in episodes]
        )
        priority = np.where(rows["remaining"] > 0, self._largest_priority(), 0)
        at_risk = self._stacked_on(np.arange(self.first, self.end + count - self.capacity))
        self._append(rows)
        new = np.arange(self.end - count, self.end)[-self.capacity :]
        self._prioritise(new, priority[-self.capacity :])
        self._drop_orphans(np.concatenate([at_risk, new]))

    def sample(
        self, seed: int, batches: int, size: int, demos: int | None = None
    ) -> dict[str, Any]:
        """Draw K batches of B windows. It changes nothing, and depends only on its arguments.

        Each batch starts with `demos` windows of the dataset and of a person's corrections, if
        there are any, and each part is weighted alone. With None, only priority counts.

        Returns:
            observations: states [K, H+1, B, S], and images [K, H+frames, B, C, h, w].
            action [K, H, B, A]; weight and row [K, B].
            reward, terminated, unseen, mask and rows [K, H, B].
            The mask is 0 past what has arrived of an episode, where its last row is repeated.
        """
        generator, collected = np.random.default_rng(seed), self._collected()
        shown = self._dataset()
        if demos is not None and self._corrections.total:
            shown.append((self._corrections, collected[1]))
        shares = [([*shown, collected], size)]
        if demos is not None and shown:
            shares = [(shown, demos), ([collected], size - demos)]
        drawn = [self._draw(parts, generator.random((batches, n))) for parts, n in shares if n]
        return self._windows(*(np.concatenate(each, 1) for each in zip(*drawn, strict=True)))

    def write(self, writes: Writes) -> None:
        """Change priorities and extras. Rows that have been dropped meanwhile are passed over."""
        for key, (rows, values) in writes.items():
            held = rows >= self.first
            if key == "priority":
                held[held] = self._priority[rows[held]] != 0  # It may have lost its frames.
                self._prioritise(rows[held], values[held])
            elif held.any():
                self._ring.columns[key][rows[held] % self.capacity] = values[held]

    def statistics(self) -> dict[str, Any]:
        """The scale of the states and rewards that it holds."""
        rows = np.arange(self.first, self.end)
        reward = self._take("reward", rows)[self._take("remaining", rows) > 0].astype(np.float64)
        found = {"reward_rms": np.sqrt(np.mean(reward**2)), "reward_max": np.abs(reward).max()}
        if _OBSERVATION + "state" in self._ring.columns:
            unrepeated = rows[self._take("forward", rows) == 0]
            state = self._take(_OBSERVATION + "state", unrepeated).astype(np.float64)
            found |= {"state_mean": state.mean(axis=0), "state_std": state.std(axis=0)}
        return found

    def state_dict(self) -> dict[str, Any]:
        """All that can change, which leaves out the columns that `read` gives."""
        rows = np.arange(self.first, self.end)
        extras = {
            key: self._take(key, rows) for key in self._ring.columns if key in self._extra_shapes
        }
        return extras | {
            "first": self.first,
            "end": self.end,
            "priority": self._priority[rows],
            "open": np.array(list(self._open.items()), np.int64).reshape(-1, 2),
            "row_bytes": sum(map(row_bytes, self._ring.columns.values())),
        }

    def read(self, start: int, stop: int) -> Columns:
        fixed = [key for key in self._ring.columns if key not in ("forward", *self._extra_shapes)]
        return {key: self._take(key, np.arange(start, stop)) for key in fixed}

    def restore_rows(self, start: int, rows: Columns) -> None:
        """Put back what `read` gave, oldest first. `load_state_dict` comes after the last."""
        self.end, count = start, len(rows["reward"])
        self.first = self.first if self._ring.columns else start
        absent = dict.fromkeys(("unseen", "corrected"), np.zeros(count, bool))  # in old runs
        absent["back"] = np.zeros(count, np.int64)
        self._append(absent | self._blank_extras(count) | rows)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self.end = state["first"], state["end"]
        rows = np.arange(self.first, self.end)
        self._prioritise(rows, state["priority"])
        self.write({key: (rows, state[key]) for key in self._extra_shapes if key in state})
        self._open = {int(number): int(row) for number, row in state.get("open", ())}

    def close(self) -> None:
        self._ring.close()

    def _link(self, episodes: Sequence[Episode]) -> list[int]:
        """`back` for the first row of each piece that has decisions, and so takes rows."""
        links, start = [], self.end
        for each in episodes:
            last = None if each.number is None else self._open.pop(each.number, None)
            if count := len(each):
                links.append(0 if last is None else start - last)
                last, start = start + count, start + count + 1
            elif each.terminated:
                raise ValueError("A termination must come in the piece that has its decision.")
            if not each.ended and each.number is not None and last is not None:
                self._open[each.number] = last
        for number in list(islice(self._open, max(0, len(self._open) - MOST_OPEN))):
            del self._open[number]  # It has waited longest, so a resume has abandoned it.
        return links

    def _following(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the next observations. Where there is none, the row stays."""
        rows = rows + (self._take("remaining", rows) > 0)
        return rows + self._take("forward", rows)

    def _preceding(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the observations before. An episode's first row stays."""
        rows = rows - self._take("back", rows)
        return rows - (self._take("elapsed", rows) > 0)

    def _stacked_on(self, rows: np.ndarray) -> np.ndarray:
        """The later rows whose stacks of frames include any of `rows`."""
        found = [rows[rows < self.end]]
        while len(found) < self.frames and len(found[0]):
            found.append(self._following(found[-1]))
        return np.concatenate(found)

    def _drop_orphans(self, rows: np.ndarray) -> None:
        """No window starts at those of `rows` that have lost the earlier frames of their stack."""
        rows = earlier = rows[rows >= self.first]
        for _ in range(self.frames - 1):
            earlier = self._preceding(earlier)
            self._prioritise(rows[earlier < self.first], 0)
            rows, earlier = rows[earlier >= self.first], earlier[earlier >= self.first]

    def _extras_as_rows(self, episodes: Sequence[Episode]) -> Columns:
        columns = self._blank_extras(sum(len(each) + 1 for each in episodes))
        for key, column in columns.items():
            start = 0
            for each in episodes:
                stop = start + len(each)
                if (values := each.extras.get(key.removeprefix(EXTRA))) is not None:
                    column[start:stop], column[stop] = values, values[-1]
                start = stop + 1
        return columns

    def _blank_extras(self, count: int) -> Columns:
        """Rows from random actions or from a dataset have zeros for their extras."""
        return {k: np.zeros((count, *shape), np.float32) for k, shape in self._extra_shapes.items()}

    def _largest_priority(self) -> float:
        return self._priority.largest or 1

    def _prioritise(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        """The tree of corrections takes no memory or time until there is one."""
        if not len(rows):
            return
        self._priority[rows] = values
        corrected = self._ring.take("corrected", rows)
        if self._corrections.total or corrected.any():
            self._corrections.reserve(self._ring.size)
            self._corrections[rows] = np.where(corrected, values, 0)

    def _dataset(self) -> list[Part]:
        return []

    def _collected(self) -> Part:
        return self._priority, range(self.first, self.end)

    def _draw(self, parts: list[Part], uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows [K, B] by priority, and their importance weights."""
        rows, mass = draw(parts, uniform)
        weight = self._unweighted(rows, mass) ** -self.beta  # ∝ (nP)^-β. The constant cancels.
        return rows, (weight / weight.max(axis=1, keepdims=True)).astype(np.float32)

    def _unweighted(self, rows: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """The part of the rows' mass that is a bias, for importance weights to correct."""
        return mass

    def _windows(self, row: np.ndarray, weight: np.ndarray) -> dict[str, Any]:
        steps = [row]
        for _ in range(self.horizon):
            steps.append(self._following(steps[-1]))
        for _ in range(self.frames - 1):
            steps.insert(0, self._preceding(steps[0]))
        with_history = np.stack(steps, 1)  # [K, H+frames, B]
        window = with_history[:, self.frames - 1 :]
        observations = {
            key.removeprefix(_OBSERVATION): self._take(key, with_history if c.ndim == 4 else window)
            for key, c in self._observation_columns().items()
        }
        extras = {k.removeprefix(EXTRA): self._take(k, window[:, :-1]) for k in self._extra_shapes}
        return ({"extras": extras} if extras else {}) | {
            "observations": observations,
            **{key: self._take(key, window[:, :-1]) for key in _OF_A_TRANSITION},
            "mask": window[:, 1:] != window[:, :-1],
            "weight": weight,
            "row": row,
            "rows": window[:, :-1],
        }

    def _observation_columns(self) -> Columns:
        return {key: x for key, x in self._ring.columns.items() if key.startswith(_OBSERVATION)}

    def _take(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._ring.take(key, rows)

    def _append(self, rows: Columns) -> None:
        start, back = self.end, rows["back"]
        self._ring.put(start, rows | {"forward": np.zeros_like(back)})
        self._priority.reserve(self._ring.size)
        self.end += len(back)
        self.first = max(self.first, self.end - self.capacity)
        earlier = np.arange(start, self.end) - back
        linked = (back > 0) & (earlier >= self.first)
        self._ring.columns["forward"][earlier[linked] % self.capacity] = back[linked]


def save_replay(replay: Worker, checkpoint: Checkpoint, shards: list[Shard]) -> list[Shard]:
    """Write the rows that `shards` lack, and return the shards that this checkpoint lists."""
    state = replay.call("state_dict").result()
    shards = [shard for shard in shards if shard[1] > state["first"]]
    for _, _, key in shards:
        checkpoint.keep_shard(key)
    per_shard = max(1, SHARD_BYTES // max(1, state["row_bytes"]))
    for start in range(shards[-1][1] if shards else state["first"], state["end"], per_shard):
        stop = min(start + per_shard, state["end"])
        rows = replay.call("read", start, stop).result()
        shards.append((start, stop, checkpoint.write_shard(f"replay-{start}", rows)))
    checkpoint.write("replay", state | {"shards": shards})
    return shards


def load_replay(replay: Worker, checkpoint: Checkpoint) -> list[Shard]:
    state = checkpoint.read("replay")
    for start, _, key in state["shards"]:
        replay.call("restore_rows", start, checkpoint.read_shard(key)).result()
    replay.call("load_state_dict", state).result()
    return state["shards"]
