"""The classifier: a backbone that all cameras share, and a head on their joined features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, image_axes
from rlplatform.nn.portable import Call, Portable
from rlplatform.nn.prepare import as_tensor, prepare_image


class Head(nn.Module):
    """Features [B, F] to logits [B, K]."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("std", torch.ones(features))
        self.first = nn.Linear(features, hidden)
        self.rest = nn.Sequential(nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, classes))

    def forward(self, features: Tensor, dropout: Tensor | float = 1.0) -> Tensor:
        """The dropout mask is an input, so that it does not depend on the number of ranks."""
        return self.rest(self.first((features - self.mean) / self.std) * dropout)


class Network(nn.Module):
    """A backbone and a head. Without a backbone, its inputs are cached features."""

    def __init__(self, backbone: nn.Module | None, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, cameras: Sequence[Tensor], dropout: Tensor | float = 1.0) -> Tensor:
        features = [self.backbone(x) for x in cameras] if self.backbone else list(cameras)
        return self.head(torch.cat(features, 1), dropout)


class Classifier(Portable):
    """What `rlplatform.load` returns. It takes raw uint8 frames, by camera name."""

    def __init__(
        self,
        network: Network,
        inputs: Sequence[Input],
        classes: Sequence[str],
        success: int,
        log_odds: float,
    ) -> None:
        """Each input must have its `size` set. `log_odds` is the threshold of success."""
        super().__init__()
        self.network, self._inputs = network, tuple(inputs)
        self.cameras, self.classes = tuple(each.name for each in inputs), tuple(classes)
        self.success_class = classes[success]
        self.threshold = float(torch.tensor(log_odds, dtype=torch.float64).sigmoid())

    def forward(self, frames: Mapping[str, Any]) -> Tensor:
        """The probability of each class: [B, K] for batches [B, h, w, 3], or [K] for frames."""
        pictures = [self._pick(frames, each) for each in self._inputs]
        if single := pictures[0].ndim == 3:
            pictures = [x[None] for x in pictures]
        batches = list(map(self._prepare, pictures, self._inputs))
        if len({len(batch) for batch in batches}) > 1:
            raise InputError("The cameras have different numbers of frames. Give each as many.")
        probabilities = self._probabilities(batches)
        return probabilities[0] if single else probabilities

    @torch.no_grad()
    def is_success(self, frames: Mapping[str, Any]) -> Tensor:
        return self._passes(self(frames))

    def _probabilities(self, batches: Sequence[Tensor]) -> Tensor:
        # In float32, a probability near 1 has too few digits to be compared with the threshold.
        return self.network(batches).cpu().double().softmax(1)

    def _passes(self, probabilities: Tensor) -> Tensor:
        threshold = torch.tensor(self.threshold, dtype=torch.float64)
        return probabilities[..., self.classes.index(self.success_class)] > threshold

    def _exported_call(self) -> Call:
        def traced(frames: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
            batches = []
            for each in self._inputs:
                assert each.size
                given = replace(each, axes="h w c", low=0, high=255)
                batches.append(prepare_image(frames[each.name], given, each.size))
            probabilities = self._probabilities(batches)
            return probabilities, self._passes(probabilities)

        return Call(
            {"frames": self._example_inputs()},
            traced,
            lambda frames: (self(frames), self.is_success(frames)),
            ("probabilities", "success"),
            {f"frames/{name}": (0, 255) for name in self.cameras},
            [f"frames/{each.name}" for each in self._inputs if not each.crop],
            {key: getattr(self, key) for key in ("classes", "success_class", "threshold")},
        )

    def _example_inputs(self, batch: int = 2) -> dict[str, Tensor]:
        shapes = {each.name: (batch, *each.picture_shape[1:], 3) for each in self._inputs}
        return {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}

    def _pick(self, frames: Mapping[str, Any], camera: Input) -> Tensor:
        if not isinstance(frames, Mapping) or camera.name not in frames:
            raise InputError(f"Give the frames as a dict with the keys {', '.join(self.cameras)}.")
        return as_tensor(frames[camera.name])

    def _prepare(self, x: Tensor, camera: Input) -> Tensor:
        axes = image_axes(tuple(x.shape[1:]), "uint8") if x.ndim == 4 else None
        given = Input((), "image", tuple(x.shape[1:]), "uint8", axes or "", 0, 255, camera.crop)
        if x.dtype != torch.uint8:  # Such values mean what they did in the model's dataset.
            given = replace(given, path=camera.path, low=camera.low, high=camera.high)
        known = x.dtype == torch.uint8 or camera.dtype != "uint8"
        if not known or not axes or given.picture_shape[0] not in (1, 3):
            raise InputError(
                f"{camera.name} is {x.dtype} {list(x.shape)}. Give RGB from 0 to 255, as uint8 "
                "[h, w, 3] or [batch, h, w, 3]."
            )
        if camera.crop and given.picture_shape[1:] != camera.picture_shape[1:]:
            raise InputError(
                f"{camera.name} is {list(given.picture_shape[1:])}, and the model crops frames of "
                f"{list(camera.picture_shape[1:])}. Give them at that size."
            )
        assert camera.size
        x = prepare_image(x.to(self.network.head.mean.device), given, camera.size)
        return x.expand(-1, 3, -1, -1)


def success_log_odds(logits: Tensor, success: int) -> Tensor:
    others = torch.cat([logits[:, :success], logits[:, success + 1 :]], 1)
    return logits[:, success] - others.logsumexp(1)
