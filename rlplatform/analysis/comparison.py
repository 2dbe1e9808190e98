"""Runs, grouped into methods and tasks by the settings in which they differ."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rlplatform.analysis.entries import ComparedRun, read_entries
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.runs.score import default_last, score


@dataclass(frozen=True)
class Comparison:
    metric: str
    mode: str
    last: int | None
    entries: list[ComparedRun]
    varied: list[str]  # the keys that tell methods apart
    failed: Counter[str]  # by method
    notes: list[str]

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(entry.task for entry in self.entries))

    @property
    def cells(self) -> dict[str, dict[str, list[ComparedRun]]]:
        """By method, and then by task."""
        cells: dict[str, dict[str, list[ComparedRun]]] = {}
        for entry in self.entries:
            cells.setdefault(entry.method, {}).setdefault(entry.task, []).append(entry)
        return cells


def gather(
    locations: Sequence[str],
    metric: str | None,
    mode: str | None,
    last: int | None,
    task: list[str],
) -> Comparison:
    left_out: Counter[str] = Counter()
    entries = read_entries(locations, left_out)
    if all(entry.failed for entry in entries):
        left_out += Counter(failed=len(entries))
        found = ", ".join(f"{count} {status}" for status, count in left_out.items())
        raise InputError(
            f"None of these runs has finished ({found or 'there are none'}). Finish some."
        )
    notes = [f"Left out: {count} run(s) that are {status}." for status, count in left_out.items()]
    metric, mode = _metric_of(entries, metric, mode)
    lasts = {
        (e.swept or {}).get("last", default_last({k.partition(".")[0] for k in e.settings}))
        for e in entries
    }
    if not last and len(lasts) > 1:
        raise InputError("These runs are scored in different ways. Choose one with --last N.")
    last = last or lasts.pop()
    for entry in entries:
        value = None if entry.failed else _score(entry, metric, mode, last)
        entry.failed, entry.score = value is None, value or 0.0
    if all(entry.failed for entry in entries):
        raise InputError(f"No run ends with a finite {metric}. Choose another with --metric NAME.")
    _name_tasks(entries, task)
    varied = _name_methods(entries)
    if hidden := _following_the_task(entries):
        notes.append(f"These differ only between tasks, so they split no method: {hidden}.")
    entries = _one_per_seed(entries, notes)
    failed = Counter(entry.method for entry in entries if entry.failed)
    entries = [entry for entry in entries if not entry.failed]
    if failed:
        counts = "; ".join(f"{count} of {method}" for method, count in failed.most_common(10))
        notes.append(f"Runs that failed or have no finite {metric} are not scored: {counts}.")
    if any(entry.swept for entry in entries):
        notes.append("A sweep's best configuration is partly its luckiest. Report its fresh seeds.")
    notes += dict.fromkeys(text for e in entries for text in e.summary["caveats"].values())
    return Comparison(metric, mode, last, entries, varied, failed, notes)


def _metric_of(entries: list[ComparedRun], metric: str | None, mode: str | None) -> tuple[str, str]:
    own = {m["name"]: m["mode"] for e in entries for m in [e.swept or e.summary["metric"]]}
    if not metric and len(own) > 1:
        raise InputError(f"These runs go by {' and '.join(own)}. Choose one with --metric NAME.")
    metric = metric or next(iter(own))
    known = {key for e in entries for row in (*e.rows, e.summary["metrics"]) for key in row}
    if metric not in (known := known - {"step", "phase"}):
        hint = suggest(metric, known) or f" They have {brief(sorted(known))}."
        raise InputError(f"None of these runs has the metric {brief(metric)}.{hint}")
    twin = {name.rpartition("/")[2]: way for name, way in own.items()}.get(
        metric.rpartition("/")[2]
    )
    if not (mode := mode or twin):
        raise InputError(f"Say which way {metric} is better, with --mode max or --mode min.")
    return metric, mode


def _score(entry: ComparedRun, metric: str, mode: str, last: int | None) -> float | None:
    if not any(metric in row for row in entry.rows):  # such as a test figure, which is taken once
        return entry.summary["metrics"].get(metric)
    return score([row for row in entry.rows if row["step"] > entry.since], metric, mode, last)


def _name_tasks(entries: list[ComparedRun], keys: list[str]) -> None:
    """Tasks are matched by their settings. A sweep's name for one is only its label."""
    known = {key for entry in entries for key in entry.settings}
    if unknown := [key for key in keys if key not in known]:
        raise InputError(
            f"--task: no run has the setting {brief(unknown[0])}.{suggest(unknown[0], known)}"
        )
    by_sweep: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in entries:
        by_sweep[entry.folder.rpartition("/")[0]] |= dict.fromkeys(entry.task_keys)
    listed = [each for each in by_sweep.values() if each]
    shared = [key for key in next(iter(listed), {}) if all(key in each for each in listed)]
    values = []
    for entry in entries:
        usual = ["env.id"] if entry.settings.get("env.id") else ["dataset.path", "dataset.name"]
        entry.task_keys = keys or shared or usual
        values.append([entry.settings.get(key) for key in entry.task_keys])
    every, names = [x for own in values for x in own], dict[str, str]()
    for entry, own in zip(entries, values, strict=True):
        if (identity := json.dumps(own)) not in names:
            plain = " ".join(shown(x, every) for x in own if x is not None)
            label = entry.task if entry.task and shared and not keys else plain
            names[identity] = f"{label} ({plain})" if label in names.values() else label
        entry.task = names[identity]


def _name_methods(entries: list[ComparedRun]) -> list[str]:
    """A setting tells methods apart if it differs within one experiment's runs of one task."""
    seen: dict[tuple[str, str], list[ComparedRun]] = defaultdict(list)
    for entry in entries:
        seen[entry.settings["experiment"], entry.task].append(entry)
    varied: dict[str, dict[str, None]] = defaultdict(dict)
    for (experiment, _), alike in seen.items():
        for key in dict.fromkeys(key for entry in alike for key in entry.settings):
            if len({json.dumps(entry.settings.get(key)) for entry in alike}) > 1:
                varied[experiment][key] = None
    families = {(e.settings["experiment"], e.preset) for e in entries}
    groups: dict[str, list[ComparedRun]] = defaultdict(list)
    for entry in entries:
        experiment = entry.settings["experiment"]
        groups[json.dumps([experiment, *map(entry.settings.get, varied[experiment])])].append(entry)
    for members in groups.values():
        first, experiment = members[0], members[0].settings["experiment"]
        family = first.preset or experiment.rpartition(":")[2]
        # Between presets, their names say more than the many settings in which they differ.
        kin = [
            e for e in entries if (e.settings["experiment"], e.preset) == (experiment, first.preset)
        ]
        words = [family] * (len(families) > 1)
        for key in varied[experiment]:
            values = [e.settings.get(key) for e in kin]
            if any(value != first.settings.get(key) for value in values):
                words.append(f"{key}={shown(first.settings.get(key), values)}")
        label = " ".join(words) or family
        if any(entry.method == label for entry in entries):
            label += f" ({first.name})"
        for entry in members:
            entry.method = label
    return list(dict.fromkeys(key for keys in varied.values() for key in keys))


def _following_the_task(entries: list[ComparedRun]) -> str:
    first = {entry.method: entry.settings for entry in reversed(entries)}
    keys = {
        key
        for entry in entries
        for key, value in entry.settings.items()
        if value != first[entry.method].get(key) and key not in entry.task_keys
    }
    return ", ".join(sorted(keys))


def _one_per_seed(entries: list[ComparedRun], notes: list[str]) -> list[ComparedRun]:
    by_age = sorted(entries, key=lambda entry: (not entry.failed, entry.summary["created"]))
    newest = {(entry.method, entry.task, entry.seed): entry for entry in by_age}
    if repeats := len(entries) - len(newest):
        notes.append(f"Left out: {repeats} older run(s) that repeat another's settings and seed.")
    return [entry for entry in entries if newest[entry.method, entry.task, entry.seed] is entry]


def shown(value: Any, among: Sequence[Any] = ()) -> str:
    """A path is cut to its last part, if that still tells it from the others."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    name = PurePosixPath(value).name if value.startswith(os.sep) else value
    others = (x for x in among if isinstance(x, str) and x != value)
    return value if any(PurePosixPath(other).name == name for other in others) else name
