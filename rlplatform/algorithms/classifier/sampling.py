"""Which examples train, which judge, and which go into a batch."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.classifier.classes import Examples
from rlplatform.algorithms.classifier.config import LabelledConfig
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed
from rlplatform.storage import cache


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split_by_episode(examples: Examples, config: LabelledConfig, seed: int) -> Split:
    """The first of a seed's shuffles that has every class in every part."""
    episodes, member = np.unique(examples.episode, return_inverse=True)
    has = np.zeros((len(episodes), len(examples.classes)), bool)
    has[member, examples.label] = True
    sizes = [
        max(1, round(share * len(episodes))) if share else 0
        for share in (config.validation, config.test)
    ]
    parts = 3 if config.test else 2
    generator = np.random.default_rng(derive_seed(seed, "split"))
    for _ in range(1000 * (has.sum(0).min() >= parts)):
        validation, test, train = np.split(generator.permutation(len(episodes)), np.cumsum(sizes))
        if all(has[part].any(0).all() for part in (train, validation, test)[:parts]):
            return Split(
                *(np.flatnonzero(np.isin(member, part)) for part in (train, validation, test))
            )
    unit, rarest = (
        "picture(s) or subfolder(s)" if examples.files else "episode(s)",
        has.sum(0).argmin(),
    )
    raise InputError(
        f"The class {examples.classes[rarest]} occurs in {has[:, rarest].sum()} of {len(episodes)} "
        f"{unit}, and no split puts every class in training, validation"
        f"{' and test' if config.test else ''}. Add more, or change dataset.validation and "
        "dataset.test, which may be 0."
    )


def episode_marks(examples: Examples) -> dict[int, str]:
    """A hash of a few of each episode's pictures, by which it is known in another dataset."""
    frames, marks = cache.load(examples.frames[0])["frames"], {}
    order = np.argsort(examples.episode, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(examples.episode[order])) + 1):
        some = frames[rows[:: -(-len(rows) // 8)]]
        marks[int(examples.episode[rows[0]])] = hashlib.sha256(some.tobytes()).hexdigest()[:16]
    return marks


def as_split(examples: Examples, parts: Mapping[int, str]) -> Split:
    """From the name of each episode's part."""
    named = np.array([parts.get(episode, "") for episode in examples.episode.tolist()])
    return Split(*(np.flatnonzero(named == name) for name in ("train", "validation", "test")))


def parts_of(examples: Examples, split: Split) -> dict[int, str]:
    return {e: name for name, rows in vars(split).items() for e in examples.episode[rows].tolist()}


def boundary(examples: Examples) -> np.ndarray:
    """Of each class, as many frames as the rarest has: those nearest in time to another class.

    Balanced sampling repeats these the most, and they are where mistakes are made.
    """
    label, episode = examples.label, examples.episode
    position, distance = np.arange(len(label)), np.full(len(label), np.inf)
    changes = np.flatnonzero((np.diff(label) != 0) & (np.diff(episode) == 0))
    if len(changes) and not examples.files:
        following = changes.searchsorted(position)
        for near in (
            changes[(following - 1).clip(0)],
            changes[following.clip(max=len(changes) - 1)],
        ):
            apart = np.where(episode[near] == episode, np.abs(position - near - 0.5), np.inf)
            distance = np.minimum(distance, apart)
    order = np.lexsort((np.random.default_rng(0).random(len(label)), distance))
    counts = np.bincount(label)
    return np.sort(
        np.concatenate([order[label[order] == k][: counts.min()] for k in range(len(counts))])
    )


class Sampler:
    """Every class is as likely. A quarter of a class's draws are among its boundary frames."""

    def __init__(
        self, label: np.ndarray, train: np.ndarray, near: np.ndarray, views: int, seed: int
    ) -> None:
        self._views, self._seed = views, seed
        near = np.intersect1d(train, near)
        self._pools = [
            [each[label[each] == k] for each in (train, near)] for k in range(label.max() + 1)
        ]

    def draw(self, step: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """A global batch's examples, and their views: 0 is plain, and the others are shifted.

        Only boundary frames have shifted views. One is as likely in any class, so a shift says
        nothing of the label.
        """
        generator = np.random.default_rng(derive_seed(self._seed, "batch", step))
        classes = generator.integers(len(self._pools), size=size)
        close = 1 * (generator.random(size) < 0.25) * all(len(near) for _, near in self._pools)
        pools = [self._pools[k][near] for k, near in zip(classes, close, strict=True)]
        picks = generator.integers([len(pool) for pool in pools])
        chosen = np.array([pool[pick] for pool, pick in zip(pools, picks, strict=True)])
        return chosen, close * generator.integers(self._views + 1, size=size)
