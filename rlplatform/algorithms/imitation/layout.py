"""What a policy takes from its dataset. A checkpoint keeps it, so that loading needs no data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from rlplatform.algorithms.imitation.coordinates import Conventions
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.core.spaces import Spaces


@dataclass(frozen=True)
class Layout:
    spaces: Spaces
    bounds: tuple[tuple[float, ...], ...]  # the values in the data of the lowest and highest action
    conventions: Conventions
    joints: tuple[str, ...]  # the name of each value of an action
    state_joints: dict[str, tuple[str, ...]]  # the same for each state of the observation
    tasks: tuple[str, ...]  # empty unless the policy is told which of several it is doing
    feature_widths: tuple[int, ...] = ()  # of each camera, if the backbone is frozen

    def task_number(self, task: str | int) -> int:
        """Find a task by its text, or by its number."""
        if not self.tasks:
            raise InputError(f"This policy was not told any task, so it has no {brief(task)}.")
        for names in (self.tasks, [str(number) for number in range(len(self.tasks))]):
            if str(task) in names:
                return names.index(str(task))
        raise InputError(
            f"There is no task {brief(task)}.{suggest(str(task), self.tasks)} Give the text or the "
            f"number of one of these: {self.listed_tasks}."
        )

    @property
    def listed_tasks(self) -> str:
        shown = [f"{number}: {text!r}" for number, text in enumerate(self.tasks[:20])]
        return ", ".join(shown + ["..."] * (len(self.tasks) > 20))

    def state_dict(self) -> dict[str, Any]:
        """Its keys are part of the run format."""
        parts = {"spaces": self.spaces.state_dict(), "conventions": asdict(self.conventions)}
        return vars(self) | parts

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        spaces, conventions = Spaces.from_state_dict(state["spaces"]), state["conventions"]
        return cls(**{**state, "spaces": spaces, "conventions": Conventions(**conventions)})
