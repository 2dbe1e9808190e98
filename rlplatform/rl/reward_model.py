"""A trained classifier in the place of an environment's reward."""

from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class RewardModel:
    model: Any  # what `rlplatform.load` gives for a classifier
    fingerprint: str  # of its weights, preprocessing and threshold
    reward: float
    terminate: bool
    camera_names: Mapping[str, str]  # as `classifier.cameras` pairs its cameras with others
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
        fingerprint = best.manifest["files"][best.file("model")][:32]
        return cls(
            predictor_of(config, best),
            fingerprint,
            settings.reward,
            settings.terminate,
            settings.cameras,
        )

    def in_environment(self, spaces: Spaces, env_id: str) -> "RewardModel":
        keys = {each.name: each for each in spaces.inputs if each.kind == "image"}
        chosen = {
            named(camera, self.model.cameras, "classifier.cameras"): keys[
                named(key, keys, "classifier.cameras")
            ]
            for camera, key in self.camera_names.items()
        }
        remedy = "Pair them as classifier.cameras.CAMERA=KEY, or add one with env.camera"
        pairs: dict[str, Input] = {}
        for camera in self.model._inputs:
            if camera.name in chosen:
                pairs |= match_cameras([camera], [chosen[camera.name]], env_id, remedy)
        rest = [each for each in self.model._inputs if each.name not in chosen]
        pairs |= match_cameras(
            rest, [x for x in keys.values() if x not in chosen.values()], env_id, remedy
        )
        return replace(self, inputs=tuple(pairs[camera] for camera in self.model.cameras))

    def sees_success(self, observations: Sequence[Any]) -> list[bool]:
        """For raw observations of the environment."""
        frames = []
        for each in self.inputs:
            batch = torch.stack([as_tensor(each.pick(observation)) for observation in observations])
            frames.append(prepare_image(batch, each, each.picture_shape[1:]))
        return self.model.is_success(dict(zip(self.model.cameras, frames, strict=True))).tolist()

    def sees_success_in(self, frames: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """For some frames of a dataset, each with a picture from every camera."""
        batches = map(np.stack, zip(*frames, strict=True))
        return self.model.is_success(dict(zip(self.model.cameras, batches, strict=True))).numpy()
