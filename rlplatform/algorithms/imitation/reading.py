"""A dataset's episodes as demonstrations: checked, fitted to the policy, and ready to cache."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from rlplatform.algorithms.imitation.config import ImitationConfig
from rlplatform.algorithms.imitation.joints import find_conventions, names_of
from rlplatform.algorithms.imitation.layout import Layout
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input
from rlplatform.data.column_mapping import find_action, map_columns
from rlplatform.data.dataset import Columns, Dataset, Unreadable
from rlplatform.data.frames import CameraFrames
from rlplatform.data.kinds import read_as
from rlplatform.data.sources import Target, extremes, joined
from rlplatform.data.stats import CORRECTED, DatasetStats
from rlplatform.nn.prepare import as_tensor, prepare_state, prepared_shapes, prepared_sides
from rlplatform.storage import cache
from rlplatform.storage.parts import PartedEntry

MOST_TASKS = 1000


class Reader:
    """Building it runs every check that needs no decoding."""

    def __init__(
        self,
        dataset: Dataset,
        config: ImitationConfig,
        target: Target | None,
        digest_of: Callable[[Path], str],
    ) -> None:
        self._config, self._target = config, target
        read_as(dataset, config.dataset, target.spaces.inputs if target else None)
        self.stats = stats = DatasetStats(dataset, config.dataset)
        if target and not target.whole and config.dataset.action_low is None:
            target = _widened(target, extremes(stats, find_action(stats, config.dataset)))
        self._mapping = mapping = map_columns(stats, config.dataset, target)
        self._conventions = find_conventions(stats, mapping, config.dataset)
        self._images = [each for each in mapping.spaces.inputs if each.kind == "image"]
        names = [mapping.inputs[each.name][0].name for each in self._images]
        self._cameras = [CameraFrames(stats, name, digest_of) for name in names]
        stats.refuse_faults(mapping.columns)
        stats.warn(mapping.columns | set(dataset.cameras) - set(stats.cameras))
        _refuse_other_channels(self._images)
        files = [[e.index, e.frames, *map(digest_of, e.files)] for e in stats.episodes]
        self.fingerprint = cache.digest([files, [each.fingerprint for each in self._cameras]])
        self.kept = {e.index: np.arange(0, e.frames, config.dataset.stride) for e in stats.episodes}

    def layout(self) -> Layout:
        stats, mapping = self.stats, self._mapping
        tasks = tuple(dict.fromkeys(episode.task or "" for episode in stats.episodes))
        if len(tasks) == 1 or not self._config.model.use_task:
            tasks = ()
        if len(tasks) > MOST_TASKS:
            raise InputError(
                f"The dataset has {len(tasks):,} different tasks, and a policy can be told apart "
                f"{MOST_TASKS:,}. Set model.use_task=false, or choose some dataset.episodes."
            )
        spaces = mapping.spaces
        if not self._target:  # A camera's black and white then come from the data.
            found = dict(zip(self._images, self._as_stored(), strict=True))
            inputs = (
                replace(x, low=found[x].low, high=found[x].high) if x in found else x
                for x in spaces.inputs
            )
            spaces = replace(spaces, inputs=tuple(inputs))
        states = [each.name for each in spaces.inputs if each.kind == "state"]
        return Layout(
            spaces,
            (mapping.action_low, mapping.action_high),
            self._conventions,
            names_of(stats, mapping.action),
            {name: names_of(stats, mapping.inputs[name]) for name in states},
            tasks,
        )

    def frames(self) -> list[tuple[PartedEntry, tuple[int, int]]]:
        """Each camera's entry in the cache, and the height and width of its pictures."""
        sizes = [prepared_sides(each, self._config.model.image_size) for each in self._images]
        parts = zip(self._cameras, self._as_stored(), sizes, strict=True)
        return [(camera.entry(image, size, self.kept), size) for camera, image, size in parts]

    def table(self) -> cache.Entry:
        mapping, rows = self._mapping, sum(map(len, self.kept.values()))
        layout = {"action": ((rows, mapping.spaces.action_size), "float32")}
        if states := prepared_shapes(mapping.spaces, None).get("state"):
            layout |= {"state": ((rows, *states), "float32")}  # type: ignore[dict-item]

        def fill(append: cache.Append) -> None:
            for episode in progress_bar(self.stats.episodes, "Reading", "episode"):
                try:
                    columns = episode.read()
                except Unreadable as error:
                    message = f"{error}. It changed while it was being read: try again."
                    raise InputError(message) from None
                for name, values in self._rows(columns, self.kept[episode.index]).items():
                    append(name, values)

        key = {
            "demonstrations": self.fingerprint,
            "fit": asdict(mapping) | {"spaces": mapping.spaces.state_dict()},
            "stride": self._config.dataset.stride,
            "angles": self._conventions.action_angles,
        }
        return cache.Entry(key, layout, fill, f"states and actions of {self.stats.dataset.root}")

    def imitated(self) -> np.ndarray | None:
        """Which of the kept frames a person acted in, or None if that is all of them."""
        if not (self._config.dataset.corrections_only and CORRECTED in self.stats.columns):
            return None
        self.stats.refuse_faults([CORRECTED])
        parts = []
        for episode in self.stats.episodes:
            corrected = episode.read()[CORRECTED].ravel() != 0
            demonstration = not (episode.by_policy or corrected.any())
            parts.append(corrected[self.kept[episode.index]] | demonstration)
        imitated = np.concatenate(parts)
        return None if imitated.all() else imitated

    def describe_inputs(self) -> str:
        pairs = {key: " + ".join(map(str, x)) for key, x in self._mapping.inputs.items()}
        return ", ".join(key if key == text else f"{text} as {key}" for key, text in pairs.items())

    def _as_stored(self) -> list[Input]:
        return [
            replace(camera.as_input(image if self._target else None), crop=image.crop)
            for camera, image in zip(self._cameras, self._images, strict=True)
        ]

    def _rows(self, columns: Columns, kept: np.ndarray) -> Columns:
        """The kept frames' states, and the mean action from each to the next."""
        mapping, angles = self._mapping, list(self._conventions.action_angles)
        actions = joined(mapping.action, columns).clip(mapping.action_low, mapping.action_high)
        actions[:, angles] = np.unwrap(actions[:, angles], axis=0)
        counts = np.diff(kept, append=len(actions))[:, None]
        rows = {"action": (np.add.reduceat(actions, kept) / counts).astype(np.float32)}
        states = []
        for each in (each for each in mapping.spaces.inputs if each.kind != "image"):
            values = joined(mapping.inputs[each.name], columns)[kept].reshape(-1, *each.shape)
            states.append(prepare_state(as_tensor(values), each).numpy())
        return rows | ({"state": np.concatenate(states, 1)} if states else {})


def _widened(target: Target, seen: np.ndarray) -> Target:
    """A stored network acts in the data's own units, so new data may widen its range of actions."""
    spaces = target.spaces
    if seen.shape[1] != spaces.action_size:  # This is reported when the columns are mapped.
        return target
    low, high = np.minimum(seen[0], spaces.action_low), np.maximum(seen[1], spaces.action_high)
    spaces = replace(spaces, action_low=tuple(low.tolist()), action_high=tuple(high.tolist()))
    return replace(target, spaces=spaces)


def _refuse_other_channels(images: list[Input]) -> None:
    for each in images:
        if (channels := each.picture_shape[0]) not in (1, 3):
            raise InputError(
                f"{each.name} has {channels} channels, and a backbone takes 1 or 3. Leave it out "
                f"with dataset.observations.{each.name}=null. To see earlier pictures, use "
                "model.history, and not a wrapper that stacks them."
            )
