"""Runs, grouped into methods and tasks by the settings in which they differ."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from rlplatform import catalog
from rlplatform.config.base import Config, flatten, leaves, on_resume
from rlplatform.config.settings import Settings
from rlplatform.errors import InputError, brief, suggest
from rlplatform.runs import folder, sweep
from rlplatform.runs.metrics import Row, read_rows
from rlplatform.runs.score import default_last, score
from rlplatform.runs.store import Store

# Settings that say where and how a run is carried out, and not what it is.
_MECHANICS = {key.partition(".")[0] for key, _ in leaves(Config)} - {
    "experiment",
    "steps",
    "init_from",
}
_COUNTS = ("steps", "dataset.path", "dataset.labels")  # which can change on a resume, and do matter


@dataclass
class Entry:
    """One finished run."""

    name: str
    folder: str
    seed: int
    preset: str | None
    settings: Settings
    summary: dict[str, Any]
    rows: list[Row]
    swept: dict[str, Any] | None = None  # its sweep's metric
    task: str = ""
    task_keys: list[str] = field(default_factory=list)
    scale: list[float] | None = None
    method: str = ""
    score: float = 0.0


@dataclass(frozen=True)
class Comparison:
    metric: str
    mode: str
    last: int | None
    entries: list[Entry]
    varied: list[str]  # the keys that tell methods apart
    notes: list[str]

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(entry.task for entry in self.entries))

    @property
    def cells(self) -> dict[str, dict[str, list[Entry]]]:
        """By method, and then by task."""
        cells: dict[str, dict[str, list[Entry]]] = {}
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
    entries = list({e.folder: e for place in locations for e in _open(place, left_out)}.values())
    if not entries:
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
    entries = _scored(entries, metric, mode, last, notes)
    _name_tasks(entries, task)
    varied = _name_methods(entries)
    entries = _one_per_seed(entries, notes)
    if any(entry.swept for entry in entries):
        notes.append("A sweep's best configuration is partly its luckiest. Report its fresh seeds.")
    notes += dict.fromkeys(text for e in entries for text in e.summary["caveats"].values())
    return Comparison(metric, mode, last, entries, varied, notes)


def _open(location: str, left_out: Counter[str], nested: bool = False) -> Iterator[Entry]:
    place = Store.open(location)
    if not place.exists() and (Store.open("runs") / location).exists():
        place = Store.open("runs") / location
    if record := sweep.read(place):
        yield from _trials(place, record, left_out)
    elif folder.read_attempts(place):
        yield from _run(place, place.root.rpartition("/")[2], left_out)
    elif not nested:
        inside = [place / name for name in place.names()]
        if not (inside := [e for e in inside if sweep.is_sweep(e) or e.exists("attempts")]):
            folder.open_run(location)  # It words the error.
        for each in inside:
            yield from _open(each.root, left_out, nested=True)


def _trials(place: Store, record: dict[str, Any], left_out: Counter[str]) -> Iterator[Entry]:
    definition = record["definition"]
    for trial in record["trials"]:
        if trial["status"] != "finished":
            left_out[trial["status"]] += 1
            continue
        name, task = (
            f"{place.root.rpartition('/')[2]}/{trial['name']}",
            definition["tasks"][trial["task"]],
        )
        for entry in _run(place / trial["name"], name, left_out):
            entry.swept, entry.scale = definition["config"]["metric"], task["range"]
            entry.task, entry.task_keys = task["name"], list(task["settings"])
            yield entry


def _run(run: Store, name: str, left_out: Counter[str]) -> Iterator[Entry]:
    records = folder.read_attempts(run)
    summary = folder.summarise(run) if records else {"status": "missing"}
    if summary["status"] != "finished":
        left_out[summary["status"]] += 1
        return
    config = records[-1]["config"]
    settings = _settings_of(config)
    preset = records[-1]["origin"]["preset"]
    yield Entry(name, run.root, config["seed"], preset, settings, summary, read_rows(run))


def _settings_of(config: dict[str, Any]) -> Settings:
    """By dotted key. A user's experiment is not imported, as its code may be elsewhere."""
    idle: set[str] = set()
    if config["experiment"] in catalog.BUILT_IN:
        model = catalog.config_class(config["experiment"])
        fields = dict(leaves(model))
        idle = {k for k, f in fields.items() if on_resume(f) == "operational" and k not in _COUNTS}
        defaults = {k: f.default for k, f in fields.items() if not f.is_required()}
        config = json.loads(json.dumps(defaults)) | flatten(model, config)  # for an older release's
    flat, waiting = {}, list(config.items())
    while waiting:
        key, value = waiting.pop(0)
        if isinstance(value, dict):
            waiting[:0] = [(f"{key}.{name}", x) for name, x in value.items()]
        elif key not in idle and key.partition(".")[0] not in _MECHANICS:
            flat[key] = value
    return flat


def _metric_of(entries: list[Entry], metric: str | None, mode: str | None) -> tuple[str, str]:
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


def _scored(
    entries: list[Entry], metric: str, mode: str, last: int | None, notes: list[str]
) -> list[Entry]:
    kept = []
    for entry in entries:
        if any(metric in row for row in entry.rows):
            value = score(entry.rows, metric, mode, last)
        else:  # such as a test figure, which is taken once
            value = entry.summary["metrics"].get(metric)
        if value is not None:
            entry.score = value
            kept.append(entry)
    if not kept:
        raise InputError(f"No run ends with a finite {metric}. Choose another with --metric NAME.")
    if len(kept) < len(entries):
        notes.append(
            f"Left out: {len(entries) - len(kept)} run(s) that end with no finite {metric}."
        )
    return kept


def _name_tasks(entries: list[Entry], keys: list[str]) -> None:
    known = {key for entry in entries for key in entry.settings}
    if unknown := [key for key in keys if key not in known]:
        raise InputError(
            f"--task: no run has the setting {brief(unknown[0])}.{suggest(unknown[0], known)}"
        )
    if not keys and all(entry.task for entry in entries):
        return
    keys = keys or list(dict.fromkeys(key for entry in entries for key in entry.task_keys))
    for entry in entries:
        usual = ["env.id"] if entry.settings.get("env.id") else ["dataset.path", "dataset.name"]
        entry.task_keys = keys or usual
    values = [[e.settings.get(key) for key in e.task_keys] for e in entries]
    for entry, own in zip(entries, values, strict=True):
        entry.task = " ".join(
            shown(x, [v for vs in values for v in vs]) for x in own if x is not None
        )


def _name_methods(entries: list[Entry]) -> list[str]:
    """A setting tells methods apart if it differs within one experiment's runs of one task."""
    seen: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        seen[entry.settings["experiment"], entry.task].append(entry)
    varied: dict[str, dict[str, None]] = defaultdict(dict)
    for (experiment, _), alike in seen.items():
        for key in dict.fromkeys(key for entry in alike for key in entry.settings):
            if len({json.dumps(entry.settings.get(key)) for entry in alike}) > 1:
                varied[experiment][key] = None
    families = {(e.settings["experiment"], e.preset) for e in entries}
    groups: dict[str, list[Entry]] = defaultdict(list)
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


def _one_per_seed(entries: list[Entry], notes: list[str]) -> list[Entry]:
    by_age = sorted(entries, key=lambda entry: entry.summary["created"])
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
