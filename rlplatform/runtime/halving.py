"""Tune's ASHA, asked about whole configurations and not about Tune's own trials."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler


class Halving:
    def __init__(self, factor: int, rungs: int) -> None:
        self._factor = factor
        self._scheduler: Any = ASHAScheduler(
            "time", "utility", "max", factor**rungs + 1, grace_period=1, reduction_factor=factor
        )

    def survives(self, configuration: int, rung: int, utility: float) -> bool:
        """Whether it is in the best `1 / factor` of those that have reached the rung so far."""
        member = SimpleNamespace(trial_id=configuration)
        if rung == 0:
            self._scheduler.on_trial_add(None, member)
        result = {"time": self._factor**rung, "utility": utility}
        return self._scheduler.on_trial_result(None, member, result) == TrialScheduler.CONTINUE
