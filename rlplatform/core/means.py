"""Running averages of metrics."""

from collections.abc import Mapping
from typing import Any


class Means:
    """Averages of metrics over several reports. Names that start `total/` keep the last value."""

    def __init__(self, sums: Mapping[str, list[float]] | None = None) -> None:
        self.sums = {key: list(pair) for key, pair in (sums or {}).items()}  # key: [sum, count]

    def add(self, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            total, count = (0, 0) if key.startswith("total/") else self.sums.get(key, (0, 0))
            self.sums[key] = [total + value, count + 1]

    def pop(self) -> dict[str, float]:
        sums, self.sums = self.sums, {}
        return {key: total / count if count > 1 else total for key, (total, count) in sums.items()}


def as_numbers(metrics: Mapping[str, Any], method: str) -> dict[str, float]:
    """Plain numbers, from the tensors and NumPy scalars that metrics may be."""
    try:
        values = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
        return {str(k): v if type(v) is int else float(v) for k, v in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        remedy = "Reduce a tensor first, for example with .mean()"
        raise TypeError(f"{method} must give single numbers by name. {remedy}: {metrics}") from None
