"""The types of settings that may follow a schedule."""

from collections.abc import Callable
from typing import Annotated

from pydantic import BeforeValidator

from rlplatform.core.schedule import Schedule, parse


def schedule_within(low: float, high: float) -> Callable[[object], object]:
    def check(schedule: object) -> object:
        if not isinstance(schedule, int | float | str):
            raise ValueError("use a number, or a schedule such as linear(0.5, 0.05, 25000)")
        if not all(low <= end <= high for end in parse(schedule)[:2]):
            raise ValueError(f"it should stay between {low} and {high}")
        return schedule

    return check


Fraction = Annotated[Schedule, BeforeValidator(schedule_within(0, 1))]
