"""The runs that a comparison is given, read from their folders."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplatform.config.base import RESERVED_NAMES, Config, flatten, leaves, on_resume
from rlplatform.config.settings import Settings
from rlplatform.experiment import registry
from rlplatform.runs import folder, sweep
from rlplatform.runs.metrics import Row, read_rows
from rlplatform.storage.store import Store

# These may change when a run continues, and still make it another method or task.
_TELLING = ("steps", "dataset.path", "dataset.labels", "dataset.features")


@dataclass
class ComparedRun:
    """One run that has ended."""

    name: str
    folder: str
    seed: int
    preset: str | None
    settings: Settings
    mechanics: set[str]  # the keys that say where and how it ran, and not what it is
    summary: dict[str, Any]
    rows: list[Row]
    failed: bool
    swept: dict[str, Any] | None = None  # its sweep's metric
    since: int = -1  # PBT replaced its weights after this step.
    task: str = ""
    task_keys: list[str] = field(default_factory=list)
    scale: list[float] | None = None
    method: str = ""
    score: float = 0.0


def read_entries(locations: Sequence[str], left_out: Counter[str]) -> list[ComparedRun]:
    """`left_out` is given the count of those that have not ended, by status."""
    varied: set[str] = set()  # by a sweep, which makes them count
    found = {e.folder: e for place in locations for e in _open(place, left_out, varied)}
    for entry in found.values():
        idle = entry.mechanics - varied
        entry.settings = {key: x for key, x in entry.settings.items() if key not in idle}
    return list(found.values())


def _open(location: str, left_out: Counter[str], varied: set[str]) -> Iterator[ComparedRun]:
    place = Store.open(location)
    if not (place.remote or place.exists()) and (Store.open("runs") / location).exists():
        place = Store.open("runs") / location
    name = place.name
    if record := sweep.read(place):
        definition = record["definition"]
        varied.update(definition["space"], *(task["settings"] for task in definition["tasks"]))
        yield from _trials(place, name, record, left_out)
    elif folder.read_attempts(place):
        yield from _run(place, name, None, left_out)
    elif not name.startswith(RESERVED_NAMES):  # which `runs/*` brings along
        inside = [place / each for each in place.names()]
        if not (inside := [e for e in inside if sweep.is_sweep(e) or folder.read_attempts(e)]):
            folder.open_run(location)  # It words the error.
        for each in inside:
            yield from _open(each.root, left_out, varied)


def _trials(
    place: Store, name: str, record: dict[str, Any], left_out: Counter[str]
) -> Iterator[ComparedRun]:
    definition = record["definition"]
    for trial in record["trials"]:
        task, label = definition["tasks"][trial["task"]], f"{name}/{trial['name']}"
        for entry in _run(place / trial["name"], label, trial["status"], left_out):
            entry.swept, entry.since = definition["config"]["metric"], trial["since"]
            entry.task, entry.task_keys = task["name"], list(task["settings"])
            entry.scale = task["range"]
            yield entry


def _run(
    run: Store, name: str, status: str | None, left_out: Counter[str]
) -> Iterator[ComparedRun]:
    """`status` is its sweep's word on it."""
    records = folder.read_attempts(run)
    summary = folder.summarise(run) if records else {}
    status = status or summary["status"]
    if status not in ("finished", "failed") or not records:
        left_out["missing" if status == "finished" else status] += 1
        return
    config, preset = records[-1]["config"], records[-1]["origin"]["preset"]
    described = (config["seed"], preset, *_settings_of(config), summary, read_rows(run))
    yield ComparedRun(name, run.root, *described, failed=status == "failed")


def _settings_of(config: dict[str, Any]) -> tuple[Settings, set[str]]:
    """By dotted key. A user's experiment is not imported, as its code may be elsewhere."""
    built_in = config["experiment"] in registry.BUILT_IN
    model = registry.config_class(config["experiment"]) if built_in else Config
    fields = dict(leaves(model))
    idle = {k for k, f in fields.items() if on_resume(f) == "operational" and k not in _TELLING}
    if built_in:  # An older release's run lacks the newer settings.
        defaults = {k: f.default for k, f in fields.items() if not f.is_required()}
        config = json.loads(json.dumps(defaults)) | flatten(model, config)
    flat, waiting = {}, list(config.items())
    while waiting:
        key, value = waiting.pop(0)
        if isinstance(value, dict):
            waiting[:0] = [(f"{key}.{name}", x) for name, x in value.items()]
        else:
            flat[key] = value
    return flat, idle | {"seed"}
