"""A trained classifier in the place of an environment's reward."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces
from rlplatform.data.matching import match_cameras
from rlplatform.data.stats import named
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.rl.config import RewardModelConfig
from rlplatform.runs import checkpoint_manager, folder
from rlplatform.runs.loading import predictor_of
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
WEAK = 0.5  # a recall or a precision below which a classifier is no reward to learn from


@dataclass(frozen=True)
class RewardModel:
    model: Any  # what `rlplatform.load` gives for a classifier
    fingerprint: str  # of its weights, preprocessing and threshold
    settings: RewardModelConfig
    inputs: tuple[Input, ...] = ()  # where an environment's observation has each camera

    @classmethod
    def load(cls, settings: RewardModelConfig) -> "RewardModel":
        try:
            store = folder.open_run(str(settings.run))
            config, best = folder.stored_config(store), checkpoint_manager.best(store)
        except InputError as error:
            raise InputError(f"classifier.run: {error}") from None
        if config.experiment != "classifier":
            raise InputError(
                f"classifier.run is a run of {config.experiment}. Give a classifier's."
            )
        _warn_if_weak(store)
        fingerprint = best.manifest["files"][best.file("model")][:32]
        return cls(predictor_of(config, best), fingerprint, settings)

    def in_environment(self, spaces: Spaces, env_id: str) -> "RewardModel":
        """A copy that knows which of the environment's images each of its cameras is."""
        keys = {each.name: each for each in spaces.inputs if each.kind == "image"}
        chosen, setting = {}, "classifier.cameras"
        for name, key in self.settings.cameras.items():
            chosen[named(name, self.model.cameras, setting)] = keys[named(key, keys, setting)]
        remedy = "Pair them as classifier.cameras.CAMERA=KEY, or add one with env.camera"
        pairs: dict[str, Input] = {}
        for camera in self.model._inputs:
            if camera.name in chosen:
                pairs |= match_cameras([camera], [chosen[camera.name]], env_id, remedy)
        rest = [each for each in self.model._inputs if each.name not in chosen]
        free = [each for each in keys.values() if each not in chosen.values()]
        pairs |= match_cameras(rest, free, env_id, remedy)
        return replace(self, inputs=tuple(pairs[camera] for camera in self.model.cameras))

    def sees_success(self, observations: Sequence[Any]) -> list[bool]:
        """Whether each raw observation of the environment shows a success."""
        frames = []
        for each in self.inputs:
            batch = torch.stack([as_tensor(each.pick(observation)) for observation in observations])
            frames.append(prepare_image(batch, each, each.picture_shape[1:]))
        return self.model.is_success(dict(zip(self.model.cameras, frames, strict=True))).tolist()

    def sees_success_in(self, frames: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """The same for frames of a dataset, each of which has a picture from every camera."""
        batches = map(np.stack, zip(*frames, strict=True))
        return self.model.is_success(dict(zip(self.model.cameras, batches, strict=True))).numpy()


def _warn_if_weak(run: Store) -> None:
    scores = folder.summarise(run)["metrics"]
    split = "test" if "test/recall" in scores else "eval"  # A run that was stopped has no test.
    recall, precision = (scores.get(f"{split}/{name}") for name in ("recall", "precision"))
    frames = "its own test set" if split == "test" else "its validation set"
    if recall is None:
        problem = f"has not been scored on any success, since {frames} has none"
    elif recall < WEAK:
        problem = f"finds only {recall:.0%} of the successes in {frames}, so it will seldom pay"
    elif precision is not None and precision < WEAK:
        problem = f"is wrong in {1 - precision:.0%} of the successes that it reports in {frames}"
    else:
        return
    log.warning(
        f"The classifier in {run.root} {problem}. Look at the plots in its media folder, and train "
        "it on more labelled episodes before a robot learns from it."
    )
