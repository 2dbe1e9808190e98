"""What an agent sees and does, described without Gymnasium so that a stored model needs none."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from rlplatform.errors import InputError


@dataclass(frozen=True)
class Input:
    """One array of an observation."""

    path: tuple[str | int, ...]  # keys and indices that lead to it; none if it is the whole
    kind: Literal["state", "category", "image"]
    shape: tuple[int, ...]
    dtype: str
    axes: str = ""  # of an image, from k (stacked frames), c, h and w
    low: float = 0  # an image's black, or the first category
    high: float = 0  # an image's white, or the last category

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path)) or "observation"

    def pick(self, observation: Any) -> Any:
        """This input's array, from a nested observation or from a flat dict of names."""
        if isinstance(observation, Mapping) and self.name in observation:
            return observation[self.name]
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise InputError(
                f"The observation has no {self.name!r}. Give every key of the observation space."
            ) from None
        return observation


@dataclass(frozen=True)
class Spaces:
    inputs: tuple[Input, ...]
    action_shape: tuple[int, ...]
    action_dtype: str
    action_low: tuple[float, ...]  # flattened
    action_high: tuple[float, ...]

    @property
    def action_size(self) -> int:
        return len(self.action_low)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{**state, "inputs": tuple(Input(**each) for each in state["inputs"])})

    def __str__(self) -> str:
        inputs = ", ".join(f"{each.name} {list(each.shape)}" for each in self.inputs)
        low, high = ([round(x, 4) for x in xs] for xs in (self.action_low, self.action_high))
        return f"{inputs}, with actions from {low} to {high}"
