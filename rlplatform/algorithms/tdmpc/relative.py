"""Actions as steps from the arm's position, for a robot that takes positions.

A limit may allow a step of one hundredth of a joint's range. In absolute positions, nearly all that
the planner tried would be out of reach, and unlike anything that the model has learned from.
"""

import torch
from torch import Tensor, nn

from rlplatform.core.spaces import Spaces, find_position
from rlplatform.nn.prepare import place_in_state


class Steps(nn.Module):
    """A step of ±1 goes as far from the position as the limit allows."""

    indices: Tensor  # [A], where the prepared state has the position
    reach: Tensor  # [A], the limit on the scale of an action in [-1, 1]. It is 0 until it is set.
    bounds: Tensor

    def __init__(self, spaces: Spaces, position: str) -> None:
        super().__init__()
        found = find_position(position, spaces.inputs, spaces.action_size, "model.relative_to")
        start = place_in_state(spaces, found.state)
        self.register_buffer("indices", start + torch.tensor(found.indices))
        self.register_buffer("reach", torch.zeros(spaces.action_size))
        bounds = torch.tensor([spaces.action_low, spaces.action_high])
        self.register_buffer("bounds", bounds, persistent=False)

    def set_limit(self, limit: list[float]) -> None:
        """Only the first limit counts, as another would change what the model has learned."""
        if not self.reach.any():
            self.reach.copy_((self.reach.new_tensor(limit) / self._half_range).clamp(1e-6, 2))

    def to_actions(self, steps: Tensor, state: Tensor) -> Tensor:
        return (self._position(state) + self.reach * steps).clamp(-1.0, 1.0)

    def from_actions(self, actions: Tensor, state: Tensor) -> Tensor:
        return ((actions - self._position(state)) / self.reach).clamp(-1.0, 1.0)

    @property
    def _half_range(self) -> Tensor:
        return ((self.bounds[1] - self.bounds[0]) / 2).clamp(min=1e-12)

    def _position(self, state: Tensor) -> Tensor:
        return (state.index_select(-1, self.indices) - self.bounds.mean(0)) / self._half_range
