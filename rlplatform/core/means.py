"""Running averages of metrics."""

from collections.abc import Mapping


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
