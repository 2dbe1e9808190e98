"""The split into training, validation and test, and the sampling of training batches."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlplatform.algorithms.classifier.config import LabelledConfig
from rlplatform.algorithms.classifier.examples import Examples, sample_of
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split_by_episode(examples: Examples, config: LabelledConfig, seed: int) -> Split:
    """Shuffle the episodes until every part of the split contains every class."""
    episodes, member = np.unique(examples.episode, return_inverse=True)
    has = np.zeros((len(episodes), len(examples.classes)), bool)
    has[member, examples.label] = True
    shares = (config.validation, config.test)
    sizes = [max(1, round(share * len(episodes))) if share else 0 for share in shares]
    count = 3 if config.test else 2
    generator = np.random.default_rng(derive_seed(seed, "split"))
    for _ in range(1000):
        validation, test, train = np.split(generator.permutation(len(episodes)), np.cumsum(sizes))
        parts = (train, validation, test)
        if all(has[part].any(0).all() for part in parts[:count]):
            return Split(*(np.flatnonzero(np.isin(member, part)) for part in parts))
    unit = "picture(s) or subfolder(s)" if examples.files else "episode(s)"
    rarest = has.sum(0).argmin()
    raise InputError(
        f"The class {examples.classes[rarest]} occurs in {has[:, rarest].sum()} of {len(episodes)} "
        f"{unit}, and no split puts every class in training, validation"
        f"{' and test' if config.test else ''}. Add more, or change dataset.validation and "
        "dataset.test, which may be 0."
    )


def hash_episodes(examples: Examples) -> dict[int, str]:
    """Hash a few frames of each episode, so that it can be recognised in another dataset."""
    frames, episode, hashes = (examples.samples or examples.frames[0]).load(), examples.episode, {}
    if examples.samples:
        episode = np.repeat(list(dict.fromkeys(episode.tolist())), examples.samples.counts)
    order = np.argsort(episode, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(episode[order])) + 1):
        sample = frames[sample_of(rows)]
        hashes[int(episode[rows[0]])] = hashlib.sha256(sample.tobytes()).hexdigest()[:16]
    return hashes


def as_split(examples: Examples, parts: Mapping[int, str]) -> Split:
    """Build a split from the name of each episode's part. `parts_of` is the inverse."""
    named = np.array([parts.get(episode, "") for episode in examples.episode.tolist()])
    return Split(*(np.flatnonzero(named == name) for name in ("train", "validation", "test")))


def parts_of(examples: Examples, split: Split) -> dict[int, str]:
    return {e: name for name, rows in vars(split).items() for e in examples.episode[rows].tolist()}


def boundary_frames(examples: Examples) -> np.ndarray:
    """The frames nearest in time to a change of label, as many of each class as the rarest has.

    Balanced sampling repeats these the most, and they are where mistakes are made.
    """
    label, episode = examples.label, examples.episode
    position, distance = np.arange(len(label)), np.full(len(label), np.inf)
    changes = np.flatnonzero((np.diff(label) != 0) & (np.diff(episode) == 0))
    if len(changes) and not examples.files:
        following = changes.searchsorted(position)
        before = changes[(following - 1).clip(0)]
        after = changes[following.clip(max=len(changes) - 1)]
        for change in (before, after):
            apart = np.where(episode[change] == episode, np.abs(position - change - 0.5), np.inf)
            distance = np.minimum(distance, apart)
    order = np.lexsort((np.random.default_rng(0).random(len(label)), distance))
    counts = np.bincount(label)
    nearest = [order[label[order] == k][: counts.min()] for k in range(len(counts))]
    return np.sort(np.concatenate(nearest))


class BalancedSampler:
    """Draws every class equally often, and a quarter of the time from its boundary frames."""

    def __init__(
        self,
        label: np.ndarray,
        train: np.ndarray,
        boundary: np.ndarray,
        views: int,
        seed: int,
        weight: np.ndarray | None = None,
    ) -> None:
        """Within a class, or within its boundary frames, an example's chance follows `weight`."""
        self._views, self._seed = views, seed
        pools = train, np.intersect1d(train, boundary)
        self._pools = [[pool[label[pool] == k] for pool in pools] for k in range(label.max() + 1)]
        self._cumulative = None
        if weight is not None and np.ptp(weight):
            self._cumulative = [[weight[pool].cumsum() for pool in each] for each in self._pools]

    def draw(self, step: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a global batch's examples and their views. View 0 is the unshifted frame.

        Only boundary frames have shifted views. Every class gets them equally often, so a shift
        reveals nothing about the label.
        """
        generator = np.random.default_rng(derive_seed(self._seed, "batch", step))
        classes = generator.integers(len(self._pools), size=size)
        at_boundary = (generator.random(size) < 0.25) & all(len(x) for _, x in self._pools)
        pools = [self._pools[k][int(x)] for k, x in zip(classes, at_boundary, strict=True)]
        if self._cumulative is None:
            picks = generator.integers([len(pool) for pool in pools])
        else:
            sums = [self._cumulative[k][int(x)] for k, x in zip(classes, at_boundary, strict=True)]
            picks = np.array([x.searchsorted(generator.random() * x[-1]) for x in sums])
        indices = np.array([pool[pick] for pool, pick in zip(pools, picks, strict=True)])
        return indices, np.where(at_boundary, generator.integers(self._views + 1, size=size), 0)
