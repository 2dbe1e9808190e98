"""Settings that change as a run goes on."""

import re

Schedule = float | str  # a number, "linear(x, y, T)" or "linear(x, y, start, end)"


def parse(schedule: Schedule) -> tuple[float, float, float, float]:
    """The first and last value, and the steps at which the change starts and ends."""
    if not isinstance(schedule, str):
        return schedule, schedule, 0, 1
    match = re.fullmatch(r"\s*linear\s*\((.*)\)\s*", schedule, re.IGNORECASE)
    try:
        numbers = [float(part) for part in match[1].split(",")] if match else []
    except ValueError:
        numbers = []
    if len(numbers) == 3:
        numbers.insert(2, 0)
    if len(numbers) != 4 or not all(abs(number) < float("inf") for number in numbers):
        raise ValueError("use a number, linear(from, to, steps) or linear(from, to, start, end)")
    first, last, start, end = numbers
    if not 0 <= start < end:
        raise ValueError("the schedule has to end after it starts, and start at step 0 or later")
    return first, last, start, end


def value_at(schedule: Schedule, step: int) -> float:
    first, last, start, end = parse(schedule)
    return last if step >= end else first + (last - first) * max(step - start, 0) / (end - start)
