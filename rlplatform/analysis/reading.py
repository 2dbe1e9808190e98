"""Reading the runs that a comparison is given from their folders."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplatform.config.base import RESERVED_NAMES, Config, dotted, flatten, leaves, on_resume
from rlplatform.config.settings import Settings
from rlplatform.envs.config import TaskConfig
from rlplatform.experiment import registry
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.runs import folder, sweep
from rlplatform.runs.metrics import Row, read_rows
from rlplatform.storage.store import Store

# These settings are operational, but a run that differs in one is another method or task.
_DEFINING = ("steps", "dataset.path", "dataset.labels", "dataset.features")


@dataclass
class ComparedRun:
    """A run that has ended. Grouping fills in its task, its method and its score."""

    name: str
    folder: str
    seed: int
    preset: str | None
    settings: Settings
    operational: set[str]  # the settings that say only where and how it ran
    summary: dict[str, Any]
    rows: list[Row]
    failed: bool
    sweep_metric: dict[str, Any] | None = None  # the `metric` section of its sweep, if it has one
    entries: dict[str, Settings] = field(default_factory=dict)  # of `env.tasks`, by name
    since: int = -1  # PBT replaced its weights after this step.
    task: str = ""
    task_keys: list[str] = field(default_factory=list)
    task_range: list[float] | None = None
    method: str = ""
    score: float = 0.0

    @property
    def family(self) -> tuple[str, str | None]:
        return self.settings["experiment"], self.preset


def read_runs(locations: Sequence[str], left_out: Counter[str]) -> list[ComparedRun]:
    """Runs that have not ended are counted in `left_out`, by status."""
    varied: set[str] = set()  # A setting that a sweep varies counts, even if it is operational.
    found = {e.folder: e for place in locations for e in _open(place, left_out, varied)}
    for run in found.values():
        for key in run.operational - varied:
            run.settings.pop(key, None)
    return list(found.values())


def _open(location: str, left_out: Counter[str], varied: set[str]) -> Iterator[ComparedRun]:
    place = Store.open(location)
    if not (place.remote or place.exists()) and (Store.open("runs") / location).exists():
        place = Store.open("runs") / location
    if record := sweep.read(place):
        definition = record["definition"]
        varied.update(definition["space"], *(task["settings"] for task in definition["tasks"]))
        yield from _trials(place, record, left_out)
    elif folder.read_attempts(place):
        yield from _read_run(place, place.name, None, left_out)
    elif not place.name.startswith(RESERVED_NAMES):  # The shell's `runs/*` matches these too.
        inside = [place / each for each in place.names()]
        if not (inside := [e for e in inside if sweep.is_sweep(e) or folder.read_attempts(e)]):
            folder.open_run(location)  # This raises the usual error for a missing run.
        for each in inside:
            yield from _open(each.root, left_out, varied)


def _trials(place: Store, record: dict[str, Any], left_out: Counter[str]) -> Iterator[ComparedRun]:
    definition = record["definition"]
    for trial in record["trials"]:
        task, label = definition["tasks"][trial["task"]], f"{place.name}/{trial['name']}"
        for run in _read_run(place / trial["name"], label, trial["status"], left_out):
            run.sweep_metric, run.since = definition["config"]["metric"], trial["since"]
            run.task, run.task_keys = task["name"], list(task["settings"])
            run.task_range = task["range"]
            yield run


def _read_run(
    store: Store, name: str, status: str | None, left_out: Counter[str]
) -> Iterator[ComparedRun]:
    """For a trial, `status` is the one that its sweep recorded."""
    records = folder.read_attempts(store)
    summary = folder.summarise(store) if records else {}
    status = status or summary["status"]
    if status not in ("finished", "failed") or not records:
        left_out["missing" if status == "finished" else status] += 1
        return
    config, preset = records[-1]["config"], records[-1]["origin"]["preset"]
    described = (config["seed"], preset, *_settings_of(config), summary, read_rows(store))
    run = ComparedRun(name, store.root, *described, failed=status == "failed")
    if "dataset" in config and (tasks := run.settings.get("env.tasks")):
        _read_entries(run, tasks)
    yield run


def _read_entries(run: ComparedRun, tasks: list[Settings]) -> None:
    """`env.tasks` becomes a list of names, and what each entry sets becomes env.tasks.NAME.KEY."""
    for task in tasks:
        name = task.get("name") or TaskConfig(id=task.get("id")).label
        own = dotted({k: x for k, x in task.items() if k not in ("name", "fps") and x is not None})
        run.entries[name] = own
        run.settings |= {f"env.tasks.{name}.{key}": x for key, x in own.items()}
    run.settings["env.tasks"] = list(run.entries)


def _settings_of(config: dict[str, Any]) -> tuple[Settings, set[str]]:
    """Settings by dotted key. A user's experiment is not imported, as its code may be missing."""
    built_in = config["experiment"] in registry.BUILT_IN
    shared = OffPolicyConfig if {"env", "dataset", "replay", "utd"} <= config.keys() else Config
    model = registry.config_class(config["experiment"]) if built_in else shared
    fields = dict(leaves(model))
    ignored = {k for k, f in fields.items() if on_resume(f) == "operational" and k not in _DEFINING}
    ignored |= {key for key in fields if key.startswith("planner.fitted.")}  # No user chose these.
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
    if shared is OffPolicyConfig:
        flat.setdefault("env.tasks", [])
    return flat, ignored | {"seed"}
