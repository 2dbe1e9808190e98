"""Finding the mistakes in a sweep before Ray starts."""

import logging
import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlplatform.config.base import Config, accepted_types, budget, flatten, leaves, on_resume
from rlplatform.config.settings import Settings
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.core.seeding import seeded
from rlplatform.core.stopping import Stop
from rlplatform.experiment import changes
from rlplatform.experiment.interface import Metric
from rlplatform.launch.spec import RunSpec, prepare
from rlplatform.runs.metrics import default_last
from rlplatform.storage.store import Store
from rlplatform.sweeps import search
from rlplatform.sweeps.config import MAX_TRIALS, ConfirmConfig, Objective, SweepConfig
from rlplatform.sweeps.definition import Definition, errors_in

log = logging.getLogger(__name__)
MAX_GENERATIONS = 1000
# A single run may change these, but the scores of trials that differ in them are not comparable.
_SCORING = ("steps", "eval_every", "eval_episodes")


@dataclass(frozen=True)
class CheckedSweep:
    definition: Definition  # with its metric filled in
    examples: list[Config]  # valid configs that cover every task, option and end of a range
    milestones: list[int]
    caveats: dict[str, str]


def check(definition: Definition, folder: Store) -> CheckedSweep:
    from rlplatform.runtime.capacity import refuse_too_much

    _check_budget(definition)
    anchor = _first_valid(definition)
    examples = [definition.run_config(anchor, task) for task in range(len(definition.tasks))]
    extremes = _check_values(definition, anchor)
    milestones = _milestones(definition, examples)
    caveats: dict[str, str] = {}

    def open_inputs(config: Config) -> tuple[Metric, RunSpec]:
        spec = RunSpec(config.model_copy(update={"storage": folder.root}), folder, [], None, {})
        with prepare(spec, "check", None) as setup:
            caveats.update(setup.caveats)
        return setup.metric, spec

    for task, config in zip(definition.tasks, examples, strict=True):
        with errors_in(task.name and f"tasks: {task.name}"):
            metric = _objective(definition.config, *open_inputs(config))
        completed = definition.config.model_copy(update={"metric": metric})
        definition = replace(definition, config=completed)
    for key, config in extremes:
        with errors_in("space"):
            refuse_too_much(config)
        if key:  # The option is a name or a path, and what it names may not exist.
            with errors_in(f"space: {key}"):
                open_inputs(config)
    return CheckedSweep(definition, examples + [each for _, each in extremes], milestones, caveats)


def continued(asked: Definition, stored: Definition) -> Definition:
    """The definition of a repeated command. What neither command set keeps its stored value."""
    base = asked.base
    if asked.preset == stored.preset:
        keys = {*asked.given, *stored.given}
        base = {k: x for k, x in stored.base.items() if k not in keys}
        base |= {k: x for k, x in asked.base.items() if k in keys}
    given = asked.config.metric.model_dump(exclude_none=True)
    metric = stored.config.metric.model_copy(update=given)
    asked = replace(asked, base=base, config=asked.config.model_copy(update={"metric": metric}))

    def fixed_settings(definition: Definition) -> dict[str, Any]:
        own = flatten(SweepConfig, definition.config.model_dump()) | {"search": definition.search}
        found = {k: own[k] for k, field in leaves(SweepConfig) if on_resume(field) == "fixed"}
        found |= {f"space.{key}": {e.kind: e.values} for key, e in definition.space.items()}
        found["tasks"] = [vars(task) for task in definition.tasks if task.name]
        return found | {"experiment": definition.base["experiment"]}

    old, new = fixed_settings(stored), fixed_settings(asked)
    changed = {k: (old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)}
    if not changed:
        asked = replace(asked, space=stored.space)  # Its order numbers a grid's configurations.
        anchor = _first_valid(asked)
        for task in range(len(asked.tasks)):
            changed |= scored_differences(*(d.run_config(anchor, task) for d in (stored, asked)))
    if changed:
        raise InputError(
            f"Sweep {asked.config.name} would become another: {changes.describe(changed)}. Its "
            "scores could not be compared with those so far. Put that back, or use another name."
        )
    return asked


def scored_differences(before: Config, after: Config) -> changes.Changes:
    """The differences between two configs that make their runs' scores incomparable."""
    differences = partial(changes.differences, before, after)
    found, operational = differences("fixed") | differences("tunable"), differences("operational")
    return found | {key: operational[key] for key in _SCORING if key in operational}


def _check_budget(definition: Definition) -> None:
    config, each, space = definition.config, definition.trials_each, definition.space
    for name, section in (("asha", config.asha), ("pbt", config.pbt)):
        if config.scheduler != name and section != type(section)():
            log.warning("%s.* does nothing without scheduler: %s.", name, name)
    if not config.confirm.top and config.confirm != ConfirmConfig():
        log.warning("confirm.seeds does nothing without confirm.top.")
    ranged = [key for key, dimension in space.items() if not dimension.listed]
    if definition.search == "grid" and ranged:
        raise InputError(f"search is grid, and {ranged[0]} is a range. List it, or use random.")
    if config.budget.trials and config.budget.trials < each:
        raise InputError(
            f"budget.trials is {config.budget.trials}, and one configuration takes {each}: a run "
            "for each seed and task. Raise it."
        )
    whole = search.size(space) * each
    if each > MAX_TRIALS:
        raise InputError(f"seeds × tasks is {each}, and the limit is {MAX_TRIALS}. Use fewer.")
    timed = config.budget.time and config.scheduler != "pbt"
    if whole > MAX_TRIALS and not (config.budget.trials or timed):
        extent = "no end" if whole == math.inf else f"over {MAX_TRIALS} trials, the limit"
        raise InputError(f"The space has {extent}. Add budget.trials, such as {20 * each}.")
    trials = min(config.budget.trials or whole, whole)
    if definition.search == "grid" and trials < whole:
        log.warning("budget.trials reaches only the first %d of the grid's %d.", trials, whole)
    if config.scheduler and len(definition.tasks) > 1 and not definition.tasks[0].range:
        raise InputError(
            f"{config.scheduler} compares scores as they come, so it needs a fixed scale for each "
            "task. Give each `range: [LOW, HIGH]`, such as a random and an expert policy's score."
        )
    if config.scheduler and (lengths := {"steps", "offline_steps", "eval_every"} & set(space)):
        raise InputError(
            f"{config.scheduler} compares trials at the same steps. Take {min(lengths)} out of "
            "the space."
        )
    if config.scheduler == "pbt":
        if trials < 2 * each:
            raise InputError(f"PBT needs two configurations or more, which is {2 * each} trials.")
        tunable = [key for key, field in leaves(definition.model) if on_resume(field) == "tunable"]
        if fixed := [k for k in space if not any(f"{k}.".startswith(f"{t}.") for t in tunable)]:
            raise InputError(
                f"PBT changes settings in mid-run, and {fixed[0]} is not tunable. Move it under "
                f"`set`. The tunable ones are: {', '.join(tunable) or 'none'}."
            )


def _first_valid(definition: Definition) -> Settings:
    """Draw values until they are valid together. Invalid combinations become failed trials."""
    space, seed, errors = definition.space, definition.config.search_seed, []
    tried: list[Settings] = []
    while len(tried) < min(200, search.size(space)):
        tried.append(search.propose(space, "random", seed, tried))
        try:
            for task in range(len(definition.tasks)):
                definition.run_config(tried[-1], task)
        except InputError as error:
            errors.append(error)
        else:
            return tried[-1]
    _check_values(definition, tried[0])  # It may find a key that is at fault.
    raise errors[0]


def _check_values(definition: Definition, anchor: Settings) -> list[tuple[str | None, Config]]:
    """Try each option and each end of a range, with the other keys at their values in `anchor`.

    Returns the valid configs, each with its key if the value is a name that has yet to be opened.
    """
    fields = dict(leaves(definition.model))
    configs: list[tuple[str | None, Config]] = []
    for key, dimension in definition.space.items():
        types = accepted_types(fields[key].annotation) if key in fields else {float}
        if dimension.kind in ("uniform", "log_uniform") and int in types and float not in types:
            raise InputError(f"space: {key} takes whole numbers. Use integer, choice or grid.")
        for value in dimension.values:
            is_name = isinstance(value, str) or key == "dataset.path"  # which may be a list
            is_name = is_name and value != anchor[key] and len(configs) < 100
            try:
                config = definition.run_config(anchor | {key: value})
                configs.append((key if is_name else None, config))
            except InputError as error:
                for line in str(error).splitlines():
                    if f"{key}.".startswith(line.partition(" is ")[0] + "."):
                        raise InputError(f"space: {line}") from None
                log.warning("Some trials may fail, such as one with %s=%s: %s", key, value, error)
    return configs


def _milestones(definition: Definition, examples: list[Config]) -> list[int]:
    config, end = definition.config, max(map(budget, examples))
    if not config.scheduler:
        return []
    period, factor = max(each.eval_every for each in examples), config.asha.factor
    key, first = "asha.grace", config.asha.grace
    if config.scheduler == "pbt":
        key, first = "pbt.every", config.pbt.every
    if first and first < period:
        raise InputError(f"{key} is {first}, before any evaluation. Set it or eval_every to match.")
    parts = 5 if config.scheduler == "pbt" else factor**2
    # Trials can be compared only at an evaluation.
    first = period * (math.ceil(first / period) if first else max(1, round(end / parts / period)))
    if first >= end:
        raise InputError(
            f"{config.scheduler} would first act at step {first}, and a run ends at {end}. Lower "
            f"{key} and eval_every, or raise steps."
        )
    if config.scheduler == "asha":
        return [step for rung in range(64) if (step := first * factor**rung) < end]
    if end > first * MAX_GENERATIONS:
        raise InputError(f"pbt.every makes over {MAX_GENERATIONS} generations. Raise it.")
    return list(range(first, end, first))


def _objective(config: SweepConfig, own: Metric, spec: RunSpec) -> Objective:
    name, mode = config.metric.name or own.name, config.metric.mode
    if name.startswith("test/"):
        raise InputError(
            f"metric is {name}, and a sweep that is steered by the test set spoils it. Use "
            f"{own.name}, and read test figures with `rlplatform compare --metric {name}`."
        )
    if not own.ranked and not config.metric.name:
        raise InputError(
            "These runs have no evaluation that could rank them. Give them validation data or "
            "evaluation episodes, or name a figure in metric.name."
        )
    if name != own.name and name not in (known := _evaluated_names(spec) or [name]):
        raise InputError(
            f"metric is {brief(name)}, which an evaluation does not give.{suggest(name, known)} "
            f"It gives {', '.join(known)}."
        )
    group, _, figure = own.name.partition("/")
    of_one_task = name.count("/") == 2 and name.split("/")[::2] == [group, figure]
    if name != own.name and not (mode or of_one_task):
        raise InputError(f"Say which way {name} is better: set metric.mode to max or min.")
    if name == own.name and mode not in (None, own.mode):
        log.warning("metric.mode is %s, and runs pick their best by %s %s.", mode, own.mode, name)
    last = config.metric.last or default_last(type(spec.config).model_fields)
    if not last and config.scheduler == "pbt":
        last = 1  # PBT copies a trial's current weights, and not its best.
    return Objective(name=name, mode=mode or own.mode, last=last)


def _evaluated_names(spec: RunSpec) -> list[str]:
    """Evaluate the untrained experiment once to learn its metrics, unless that moves a robot."""
    from rlplatform.core.means import as_numbers
    from rlplatform.runtime.executor import open_context
    from rlplatform.runtime.placement import has_a_robot

    if has_a_robot(spec.config):
        return []
    here = "auto" if spec.config.device == "cuda" else spec.config.device  # A head may lack a GPU.
    spec = replace(spec, config=spec.config.model_copy(update={"workers": 1, "device": here}))
    config = spec.config.model_copy(update={"runtime": "local"})
    log.info("Evaluating the untrained model once, to check the metric's name.")
    with (
        prepare(spec, "train", None) as setup,
        open_context(config, Stop()) as context,
        seeded(0),
        closing(setup.build(context)) as experiment,
    ):
        return list(as_numbers(experiment.evaluate(0), "evaluate"))
