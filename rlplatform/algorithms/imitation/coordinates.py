"""Between a robot's own numbers and the network's: angles, relative actions and scales."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Conventions:
    """What the settings `dataset.angles` and `dataset.relative_to` came to, as positions."""

    state_angles: tuple[int, ...] = ()
    action_angles: tuple[int, ...] = ()
    origins: tuple[int, ...] = ()  # in the state, for each of the action's first values


class Scale(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))

    def fit(self, x: Tensor, scaling: str) -> None:
        """Fit it to examples [N, *shape]. A value that never varies has a spread of 0."""
        if not x.numel():
            return
        low, high = x.double().aminmax(dim=0)
        if scaling == "range":
            centre, spread = (high + low) / 2, (high - low) / 2
        else:
            spread, centre = torch.std_mean(x.double(), 0, correction=0)
        self.centre.copy_(centre)
        self.spread.copy_(spread * (spread > 1e-6 * centre.abs() + 1e-12))

    def forward(self, x: Tensor) -> Tensor:
        """What never varied becomes 0, since the network cannot know what a change in it means."""
        return (x - self.centre) * (self.spread > 0) / self.spread.clamp(min=1e-12)

    def undo(self, x: Tensor) -> Tensor:
        return x * self.spread + self.centre


class Coordinates(nn.Module):
    """States are [B, T, S], with the present last, and chunks are [B, H, A]."""

    def __init__(
        self, conventions: Conventions, states: tuple[int, int], chunks: tuple[int, int]
    ) -> None:
        """`states` is (T, S), and `chunks` is (H, A)."""
        super().__init__()
        self.conventions, self._actions = conventions, chunks[1]
        self.states = Scale(states[0], states[1] + len(conventions.state_angles))
        self.chunks = Scale(chunks[0], chunks[1] + len(conventions.action_angles))

    def fit(self, states: Tensor, chunks: Tensor, scaling: str) -> None:
        self.states.fit(self._state_features(states), scaling)
        self.chunks.fit(self._chunk_features(chunks, states), scaling)

    def encode_states(self, states: Tensor) -> Tensor:
        return self.states(self._state_features(states))

    def encode_chunks(self, chunks: Tensor, states: Tensor) -> Tensor:
        return self.chunks(self._chunk_features(chunks, states))

    def decode_chunks(self, encoded: Tensor, states: Tensor) -> Tensor:
        """An angle may come back whole turns away from where it was."""
        x = self.chunks.undo(encoded.float())
        columns = list(x.unbind(2))
        for sine, cosine in enumerate(self.conventions.action_angles, self._actions):
            columns[cosine] = torch.atan2(columns[sine], columns[cosine])
        return torch.stack(columns[: self._actions], 2) + self._origin(states)

    def _state_features(self, states: Tensor) -> Tensor:
        x = _on_the_circle(states, self.conventions.state_angles)
        if not self.conventions.origins:
            return x
        # The past is relative to the present too, which makes a small movement stand out.
        return torch.cat([x[:, :-1] - x[:, -1:], x[:, -1:]], 1)

    def _chunk_features(self, chunks: Tensor, states: Tensor) -> Tensor:
        return _on_the_circle(chunks - self._origin(states), self.conventions.action_angles)

    def _origin(self, states: Tensor) -> Tensor | float:
        if not (origins := self.conventions.origins):
            return 0.0
        return F.pad(_pick(states[:, -1:], origins), (0, self._actions - len(origins)))


def nearest_turn(x: Tensor, near: Tensor, angles: tuple[int, ...]) -> Tensor:
    """Add whole turns to the angles in the last axis, until they are within π of `near`."""
    if not angles:
        return x
    return _replace(x, angles, x - math.tau * ((x - near) / math.tau).round())


def _on_the_circle(x: Tensor, angles: tuple[int, ...]) -> Tensor:
    """Replace each angle in the last axis with its cosine, and append its sine."""
    if not angles:
        return x
    return torch.cat([_replace(x, angles, x.cos()), _pick(x, angles).sin()], -1)


# These two go column by column, because a list of indices cannot be exported inside `torch.cond`.
def _pick(x: Tensor, columns: tuple[int, ...]) -> Tensor:
    return torch.stack([x[..., i] for i in columns], -1)


def _replace(x: Tensor, columns: tuple[int, ...], new: Tensor) -> Tensor:
    return torch.stack([(new if i in columns else x)[..., i] for i in range(x.shape[-1])], -1)
