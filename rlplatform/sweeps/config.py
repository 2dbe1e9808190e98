"""A sweep's own settings. `definition.py` reads `base`, `set`, `space` and `tasks`."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from rlplatform.config.base import AnyCase, Config, Section, setting

MAX_TRIALS = 10_000
MAX_SEEDS = 1000
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_UNIT = r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?|d(?:ays?)?)"


def _as_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    part = rf"\s*([0-9]{{1,9}}(?:\.[0-9]+)?)\s*{_UNIT}"
    if not re.fullmatch(f"(?:{part}){{1,4}}", value.lower()):
        raise ValueError("give seconds, or a time such as 90s, 10m, 1h30m or 2d")
    return sum(float(n) * _UNITS[unit[0]] for n, unit in re.findall(part, value.lower()))


class Objective(Section):
    name: str | None = setting(
        None, "The figure to optimise. By default, the one that picks a run's best checkpoint."
    )
    mode: Annotated[Literal["max", "min"] | None, AnyCase] = setting(
        None, "Which way is better. Any figure but that one needs it."
    )
    last: int | None = setting(
        None,
        "A trial's score is the mean of this many of its last evaluations. By default 3 if there "
        "is an environment, and otherwise the best evaluation.",
        ge=1,
    )


class Budget(Section):
    trials: int | None = setting(
        None,
        "Runs of the search: configurations × seeds × tasks. By default, a grid's own number.",
        resume="operational",
        ge=1,
        le=MAX_TRIALS,
    )
    time: Annotated[float | None, BeforeValidator(_as_seconds)] = setting(
        None,
        "For the search, over all starts of the command: seconds, or as `90m` or `2h`.",
        resume="operational",
        gt=0,
    )
    concurrency: int | None = setting(
        None, "Trials at once. By default, as many as fit.", resume="operational", ge=1, le=4096
    )
    gpus: float | None = setting(
        None,
        "The share of a GPU that a trial reserves. By default 1, or less to fit `concurrency`.",
        resume="operational",
        ge=0.01,
        le=1,
    )


class ASHAConfig(Section):
    factor: int = setting(3, "One in this many configurations passes a rung.", ge=2, le=100)
    grace: int | None = setting(
        None,
        "The step of the first rung; each next is `factor` times as late. By default, a "
        "`factor`-squared part of the run.",
        ge=1,
    )


class PBTConfig(Section):
    every: int | None = setting(
        None, "Steps in a generation. By default, a fifth of the run.", ge=1
    )
    quantile: float = setting(
        0.25, "The worst share of the population copies from the best share.", gt=0, le=0.5
    )


class ConfirmConfig(Section):
    top: int = setting(
        0,
        "How many of the best configurations get fresh seeds.",
        resume="operational",
        ge=0,
        le=100,
    )
    seeds: int = setting(3, "How many, on each task.", resume="operational", ge=1, le=MAX_SEEDS)


class SweepConfig(Section):
    name: str | None = setting(
        None, "The sweep's folder in `storage`. By default, its file's name.", resume="operational"
    )
    storage: str | None = setting(
        None, "By default, the base config's.", resume="operational", path=True, min_length=1
    )
    metric: Objective = Objective()
    budget: Budget = Budget()
    search: Annotated[Literal["grid", "random", "optuna"] | None, AnyCase] = setting(
        None, "By default `grid` if every key has a grid, and otherwise `random`."
    )
    search_seed: int = setting(0, "The draws of the search and of PBT follow from it.", ge=0)
    scheduler: Annotated[Literal["asha", "pbt"] | None, AnyCase] = setting(
        None, "`asha` stops the worse configurations early, and `pbt` replaces them."
    )
    asha: ASHAConfig = ASHAConfig()
    pbt: PBTConfig = PBTConfig()
    seeds: int = setting(
        1, "Runs of a configuration on each task, from the base's `seed` on.", ge=1, le=MAX_SEEDS
    )
    aggregate: Annotated[Literal["mean", "iqm"], AnyCase] = setting(
        "mean", "Of those runs' scores: their mean, or their interquartile mean."
    )
    confirm: ConfirmConfig = ConfirmConfig()

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        return Config._one_folder(name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.scheduler == "pbt" and self.confirm.top:
            raise ValueError(
                "A fresh run cannot repeat what PBT made of a configuration. Leave confirm out"
            )
        if self.scheduler == "pbt" and self.search == "optuna":
            raise ValueError("PBT draws its whole population before any score. Use search: random")
        return self
