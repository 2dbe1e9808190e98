"""Runs, grouped into methods and tasks by the settings in which they differ."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rlplatform.analysis import many_tasks
from rlplatform.analysis.reading import ComparedRun, read_runs
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.runs.metrics import default_last, score


@dataclass(frozen=True)
class Comparison:
    metric: str
    mode: str
    last: int | None
    runs: list[ComparedRun]
    varied: list[str]  # the keys that tell methods apart
    failed: Counter[str]  # how many runs of each method failed
    notes: list[str]

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(run.task for run in self.runs))

    @property
    def has_curves(self) -> bool:
        """False for a test metric, which is measured only once."""
        return any(self.metric in row for run in self.runs for row in run.rows)

    @property
    def by_method(self) -> dict[str, dict[str, list[ComparedRun]]]:
        """The runs of each method, by task."""
        by_method: dict[str, dict[str, list[ComparedRun]]] = {}
        for run in self.runs:
            by_method.setdefault(run.method, {}).setdefault(run.task, []).append(run)
        return by_method


def gather(
    locations: list[str], metric: str | None, mode: str | None, last: int | None, task: list[str]
) -> Comparison:
    left_out: Counter[str] = Counter()
    runs = read_runs(locations, left_out)
    if all(run.failed for run in runs):
        left_out += Counter(failed=len(runs))
        found = ", ".join(f"{count} {status}" for status, count in left_out.items())
        raise InputError(f"None of these runs has finished ({found or 'none found'}). Finish some.")
    notes = [f"Left out: {count} run(s) that are {status}." for status, count in left_out.items()]
    metric, mode = _metric_of(runs, metric, mode)
    lasts = {
        (r.sweep_metric or {}).get("last", default_last({k.partition(".")[0] for k in r.settings}))
        for r in runs
    }
    if not last and len(lasts) > 1:
        raise InputError("These runs are scored in different ways. Choose one with --last N.")
    last = last or lasts.pop()
    whole = len(runs)
    if "env.tasks" not in task:
        runs = [part for run in runs for part in many_tasks.split(run, metric)]
    notes += [many_tasks.NOTE] if len(runs) > whole else []
    for run in runs:
        value = None if run.failed else _score(run, metric, mode, last)
        run.failed, run.score = value is None, value or 0.0
    if all(run.failed for run in runs):
        raise InputError(f"No run ends with a finite {metric}. Choose another with --metric NAME.")
    _name_tasks(runs, task)
    varied = _name_methods(runs)
    if hidden := _keys_that_follow_the_task(runs):
        notes.append(f"These differ only between tasks, so they split no method: {hidden}.")
    runs = _one_per_seed(runs, notes)
    failed = Counter(run.method for run in runs if run.failed)
    runs = [run for run in runs if not run.failed]
    if failed:
        counts = "; ".join(f"{count} of {method}" for method, count in failed.most_common(10))
        notes.append(f"Runs that failed or have no finite {metric} are not scored: {counts}.")
    if any(run.sweep_metric for run in runs):
        notes.append("A sweep's best score is partly luck. Report the score on fresh seeds.")
    notes += dict.fromkeys(text for r in runs for text in r.summary["caveats"].values())
    return Comparison(metric, mode, last, runs, varied, failed, notes)


def _metric_of(runs: list[ComparedRun], metric: str | None, mode: str | None) -> tuple[str, str]:
    own = {m["name"]: m["mode"] for r in runs for m in [r.sweep_metric or r.summary["metric"]]}
    if not metric and len(own) > 1:
        raise InputError(f"These runs use {' and '.join(own)}. Choose one with --metric NAME.")
    metric = metric or next(iter(own))
    known = {key for r in runs for row in (*r.rows, r.summary["metrics"]) for key in row}
    if metric not in (known := known - {"step", "phase"}):
        hint = suggest(metric, known) or f" They have {brief(sorted(known))}."
        raise InputError(f"None of these runs has the metric {brief(metric)}.{hint}")
    # A metric such as test/loss takes its direction from eval/loss.
    modes = {name.rpartition("/")[2]: way for name, way in own.items()}
    if not (mode := mode or modes.get(metric.rpartition("/")[2])):
        raise InputError(f"Say which way {metric} is better, with --mode max or --mode min.")
    return metric, mode


def _score(run: ComparedRun, metric: str, mode: str, last: int | None) -> float | None:
    if not any(metric in row for row in run.rows):  # A test metric is only in the summary.
        return run.summary["metrics"].get(metric)
    return score([row for row in run.rows if row["step"] > run.since], metric, mode, last)


def _name_tasks(runs: list[ComparedRun], keys: list[str]) -> None:
    """Tasks are matched by their settings. A sweep's name for a task is only a label."""
    known = {key for run in runs for key in run.settings}
    if unknown := [key for key in keys if key not in known]:
        raise InputError(
            f"--task: no run has the setting {brief(unknown[0])}.{suggest(unknown[0], known)}"
        )
    by_sweep: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        by_sweep[run.folder.rpartition("/")[0]] |= dict.fromkeys(run.task_keys)
    listed = [each for each in by_sweep.values() if each]
    shared = [key for key in next(iter(listed), {}) if all(key in each for each in listed)]
    values, twins = [], many_tasks.keys_between_twins(runs)
    for run in runs:
        usual = ["dataset.path", "dataset.name"]
        if env_id := run.settings.get("env.id"):
            usual = ["env.id", *twins.get(env_id, [])]
        elif run.entries and not run.settings.get("dataset.path"):
            usual = ["env.tasks"]
        run.task_keys = keys or shared or usual
        values.append([run.settings.get(key) for key in run.task_keys])
    every, names = [x for own in values for x in own], dict[str, str]()
    for run, own in zip(runs, values, strict=True):
        if (identity := json.dumps(own)) not in names:
            plain = " ".join(as_label(x, every) for x in own if x is not None)
            label = run.task if run.task and shared and not keys else plain
            names[identity] = f"{label} ({plain})" if label in names.values() else label
        run.task = names[identity]


def _name_methods(runs: list[ComparedRun]) -> list[str]:
    """A setting tells methods apart if it differs within one experiment's runs of one task."""
    seen: dict[tuple[str, str], list[ComparedRun]] = defaultdict(list)
    for run in runs:
        seen[run.settings["experiment"], run.task].append(run)
    varied: dict[str, dict[str, None]] = defaultdict(dict)
    for (experiment, _), alike in seen.items():
        for key in dict.fromkeys(key for run in alike for key in run.settings):
            if len({json.dumps(run.settings.get(key)) for run in alike}) > 1:
                varied[experiment][key] = None
    several_families = len({run.family for run in runs}) > 1
    groups: dict[str, list[ComparedRun]] = defaultdict(list)
    for run in runs:
        experiment = run.settings["experiment"]
        groups[json.dumps([experiment, *map(run.settings.get, varied[experiment])])].append(run)
    for members in groups.values():
        first, experiment = members[0], members[0].settings["experiment"]
        family = first.preset or experiment.rpartition(":")[2]
        # A preset's name says more than the many settings in which it differs from other presets.
        relatives = [run for run in runs if run.family == first.family]
        words = [family] if several_families else []
        for key in varied[experiment]:
            values = [r.settings.get(key) for r in relatives]
            if any(value != first.settings.get(key) for value in values):
                words.append(f"{key}={as_label(first.settings.get(key), values)}")
        label = " ".join(words) or family
        if any(run.method == label for run in runs):
            label += f" ({first.name})"
        for run in members:
            run.method = label
    return list(dict.fromkeys(key for keys in varied.values() for key in keys))


def _keys_that_follow_the_task(runs: list[ComparedRun]) -> str:
    first = {run.method: run.settings for run in reversed(runs)}
    keys = {
        key
        for run in runs
        for key, value in run.settings.items()
        if value != first[run.method].get(key) and key not in run.task_keys
    }
    return ", ".join(sorted(keys))


def _one_per_seed(runs: list[ComparedRun], notes: list[str]) -> list[ComparedRun]:
    by_age = sorted(runs, key=lambda run: (not run.failed, run.summary["created"]))
    newest = {(run.method, run.task, run.seed): run for run in by_age}
    if repeats := len(runs) - len(newest):
        notes.append(f"Left out: {repeats} older run(s) that repeat another's settings and seed.")
    return [run for run in runs if newest[run.method, run.task, run.seed] is run]


def as_label(value: Any, among: Sequence[Any] = ()) -> str:
    """A value as text. A path is cut to its last part, if that tells it from the others."""
    if isinstance(value, list) and value and all(map(_is_listed_path, value)):
        paths = [_path_of(each) for x in among if isinstance(x, list) for each in x]
        return "+".join(as_label(_path_of(each), paths) + _rest_of(each) for each in value)
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    name = PurePosixPath(value).name if value.startswith(os.sep) else value
    others = (x for x in among if isinstance(x, str) and x != value)
    return value if any(PurePosixPath(other).name == name for other in others) else name


def _is_listed_path(entry: Any) -> bool:
    return isinstance(path := _path_of(entry), str) and (path.startswith(os.sep) or "://" in path)


def _path_of(entry: Any) -> Any:
    return entry.get("path") if isinstance(entry, dict) else entry


def _rest_of(entry: Any) -> str:
    """What an entry of `dataset.path` sets beside its path, as in `(weight=3.0)`."""
    settings = entry.items() if isinstance(entry, dict) else ()
    rest = " ".join(f"{key}={value}" for key, value in settings if key != "path")
    return rest and f"({rest})"
