"""A run of many tasks as one run for each, so that it can stand beside runs of a single task."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import combinations

from rlplatform.analysis.reading import ComparedRun
from rlplatform.config.settings import Settings
from rlplatform.runs.metrics import Row, offline_rows

NOTE = "Each task of a run with env.tasks counts as a run, with that task's share of the steps."


def split(run: ComparedRun, metric: str) -> list[ComparedRun]:
    """It stays whole if its sweep has `tasks` too, or if no task has its own `metric`."""
    group, _, figure = metric.partition("/")
    logged = {key for row in run.rows for key in row}
    names = [name for name in run.entries if f"{group}/{name}/{figure}" in logged]
    if run.failed and not logged and "/" not in figure:
        names = list(run.entries)
    if run.task_keys or not names:
        return [run]
    settings = {name: _settings_of(run, name) for name in run.entries}
    # Every environment makes as many decisions, so its share of the steps follows its repeat.
    repeats = {name: x["env.action_repeat"] * bool(x["env.id"]) for name, x in settings.items()}
    offline = max((row["step"] for row in offline_rows(run.rows)), default=0)
    runs = []
    for name in names:
        own, share = f"{group}/{name}/{figure}", repeats[name] / (sum(repeats.values()) or 1) or 1
        rows: list[Row] = [
            {key: x for key, x in row.items() if key != metric}
            | {"step": _own_step(row["step"], offline, share)}
            | ({metric: row[own]} if own in row else {})
            for row in run.rows
        ]
        since, label = _own_step(run.since, offline, share), f"{run.name}:{name}"
        runs.append(replace(run, name=label, settings=settings[name], rows=rows, since=since))
    return runs


def keys_between_twins(runs: list[ComparedRun]) -> dict[str, list[str]]:
    """For an `env.id` that is several tasks of one run, the settings that tell those apart."""
    twins, keys = defaultdict(list), defaultdict[str, set[str]](set)
    for run in runs:
        twins[run.folder, run.settings.get("env.id") or ""].append(run.settings)
    for (_, env_id), alike in twins.items():
        for one, other in combinations(alike if env_id else [], 2):
            keys[env_id] |= {
                key for key in one | other if json.dumps(one.get(key)) != json.dumps(other.get(key))
            }
    return {env_id: sorted(found) for env_id, found in keys.items()}


def _settings_of(run: ComparedRun, name: str) -> Settings:
    """Those of a run on that task alone, except that `env.tasks` still lists all the names."""
    settings = {key: x for key, x in run.settings.items() if not key.startswith("env.tasks.")}
    for key, value in run.entries[name].items():
        settings[key if key.startswith("dataset.") else f"env.{key}"] = value
    return settings


def _own_step(step: int, offline_steps: int, share: float) -> int:
    return min(step, offline_steps) + round(share * max(0, step - offline_steps))
