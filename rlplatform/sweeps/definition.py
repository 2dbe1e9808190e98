"""Reading a sweep's file and overrides into a `Definition`, whose fields sweep.json stores."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rlplatform.config import presets
from rlplatform.config.base import Config, leaves
from rlplatform.config.settings import Settings, merge, read_layer, validate
from rlplatform.config.text import read_file, untyped
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.experiment import registry
from rlplatform.experiment.request import ConfigSource, gather
from rlplatform.runs.checkpoint import checksum
from rlplatform.sweeps.config import Budget, SweepConfig
from rlplatform.sweeps.space import FORMS, KINDS, Space, is_range, read_space

MAX_TASKS = 1000
_RUN_KEYS = ("base", "set", "space", "tasks")  # These describe the runs, and not the sweep.
_SWEEP_KEYS = (*SweepConfig.model_fields, *_RUN_KEYS)
_HINTS = {key: f"budget.{key}" for key in Budget.model_fields} | {"mode": "metric.mode"}
_HINTS |= {"num_samples": "budget.trials", "preset": "base", "config": "base"}
_NOT_VARIED = {
    "seed": "`seeds: N` averages over seeds, which are never optimised",
    "experiment": "Run a sweep for each, and give both to `rlplatform compare`",
    "preset": "Run a sweep for each, and give both to `rlplatform compare`",
    "name": "The sweep names its trials",
    "storage": "Trials go into the sweep's folder",
    "tracking": "A sweep has one tracker",
}


@dataclass(frozen=True)
class Task:
    name: str
    settings: Settings  # by dotted key
    range: list[float] | None = None  # the scores that count as 0 and as 1


@dataclass(frozen=True)
class Definition:
    config: SweepConfig
    preset: str | None
    base: Settings  # It may lack settings that the space or the tasks supply.
    given: list[str]  # the keys of `base` that the user set
    space: Space
    tasks: list[Task]  # A sweep without tasks has a single one, with an empty name.

    @property
    def model(self) -> type[Config]:
        return registry.config_class(self.base["experiment"])

    @property
    def search(self) -> str:
        gridded = all(each.kind == "grid" for each in self.space.values())
        return self.config.search or ("grid" if gridded else "random")

    @property
    def trials_each(self) -> int:
        """How many trials one configuration takes."""
        return self.config.seeds * len(self.tasks)

    def settings(self, params: Settings, task: int) -> Settings:
        varied = read_layer(self.model, self.tasks[task].settings | params, Path.cwd())
        return merge(self.base, varied)

    def run_config(self, params: Settings, task: int = 0) -> Config:
        return validate(self.model, self.settings(params, task))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Definition":
        return TypeAdapter(cls).validate_python(record)

    def as_record(self) -> dict[str, Any]:
        return asdict(self) | {"config": self.config.model_dump(mode="json")}


@contextmanager
def errors_in(where: object) -> Iterator[None]:
    """Start the message of an `InputError` with the place in the sweep that caused it, if any."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None


def define(source: ConfigSource, overrides: Mapping[str, Any]) -> Definition:
    tree, file = _open(source)
    here, beside = Path.cwd(), file.absolute().parent if file else Path.cwd()
    own = {key: x for key, x in overrides.items() if key.partition(".")[0] in _SWEEP_KEYS}
    for_runs = {key: x for key, x in overrides.items() if key not in own}
    with errors_in(file):
        written, written_settings = _read(tree, beside)
    overridden, overridden_settings = _read(own, here)
    sweep_settings = merge(written_settings, overridden_settings)
    config = validate(SweepConfig, sweep_settings)

    if not (base := untyped(overridden.get("base", written.get("base")))):
        raise InputError(f"{file or 'The sweep'} has no base. Add `base: PRESET`, or a YAML file.")
    layers = [(written.get("set", {}), beside), (overridden.get("set", {}), here), (for_runs, here)]
    if isinstance(base, Mapping):  # shaped like a config's file
        base, layers = {}, [((written | overridden)["base"], beside), *layers]
    elif base not in presets.names():
        start = here if "base" in overridden else beside
        named, base = base, start / Path(str(base)).expanduser()
        if not os.path.exists(base):  # noqa: PTH110 (never raises)
            hint = suggest(str(named), presets.names())
            raise InputError(f"base: there is no file {base}, and no such preset.{hint}")
    try:
        model, preset, settings, given = gather(base, layers)
    except InputError as error:
        for key in for_runs.keys() & _HINTS.keys():
            if f"setting {key!r}" in str(error):
                raise InputError(f"Unknown setting {key!r}. Did you mean {_HINTS[key]}?") from None
        raise

    space = _typed_space(model, read_space(written.get("space")), beside)
    space |= _typed_space(model, read_space(overridden.get("space")), here)
    holder, start = (overridden, here) if "tasks" in overridden else (written, beside)
    tasks = _tasks(model, holder.get("tasks"), start)
    fixed = _flattened(model, {**overridden.get("set", {}), **for_runs}, here, "override")
    _refuse_overlaps(space, tasks, fixed)

    if config.name is None:
        asked = json.dumps([settings["experiment"], preset, sorted(space), list(map(vars, tasks))])
        name = file.stem.lstrip(".") if file else f"sweep-{checksum(asked.encode())[:8]}"
        config = validate(SweepConfig, sweep_settings | {"name": name})
    config = config.model_copy(update={"storage": config.storage or settings["storage"]})
    settings = {key: x for key, x in settings.items() if key not in ("name", "storage")}
    return Definition(config, preset, settings, given, space, tasks)


def _open(source: ConfigSource) -> tuple[dict[str, Any], Path | None]:
    if isinstance(source, Mapping):
        return dict(source), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The sweep is {brief(source)}. Give a YAML file, or a dict like one.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise InputError(f"{path} is a folder. Give the sweep's YAML file, to continue it too.")
    if source in presets.names() and not path.exists():
        raise InputError(f"{source} is a preset. Give a sweep's file, which has `base: {source}`.")
    return read_file(path), path


def _read(tree: Mapping[str, Any], beside: Path) -> tuple[dict[str, Any], Settings]:
    """Split a sweep into `base`, `set`, `space` and `tasks`, as written, and its own settings."""
    parts: dict[str, Any] = {}
    own = {}
    for key, value in tree.items():
        first, _, rest = str(key).partition(".")
        if first not in _SWEEP_KEYS:
            hint = f" Did you mean {_HINTS[key]}?" if key in _HINTS else suggest(first, _SWEEP_KEYS)
            raise InputError(
                f"A sweep has no setting {brief(key)}.{hint} The runs' own settings go under "
                "`set`, or under `space` to be varied."
            )
        if first in ("set", "space"):
            parts.setdefault(first, {}).update({rest: value} if rest else _mapping(value, first))
        elif key in _RUN_KEYS:
            parts[key] = value
        else:
            own["metric.name" if key == "metric" and isinstance(value, str) else key] = value
    known = ", ".join(key for key, _ in leaves(SweepConfig))
    return parts, read_layer(SweepConfig, own, beside, f"A sweep has {known}.")


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) and untyped(value) is not None:
        raise InputError(f"{key} is {brief(untyped(value))}. Give `KEY: VALUE` lines under it.")
    return value if isinstance(value, Mapping) else {}


def _typed(model: type[Config], key: str, value: Any, beside: Path) -> Any:
    if remedy := _NOT_VARIED.get(key.partition(".")[0]):
        raise InputError(f"{key} cannot vary within a sweep. {remedy}.")
    layer = read_layer(model, {key: value}, beside)
    if len(layer) != 1 or not f"{key}.".startswith(f"{next(iter(layer))}."):
        raise InputError(f"{key} is a group of settings. Vary them one by one, as {key}.NAME.")
    ((owner, typed),) = layer.items()
    for part in key.removeprefix(owner).split(".")[1:]:
        typed = typed[part]
    return typed


def _typed_space(model: type[Config], space: Space, beside: Path) -> Space:
    known, typed = dict(leaves(model)), {}
    for key, dimension in space.items():
        try:
            values = [_typed(model, key, value, beside) for value in dimension.values]
        except InputError as error:
            problem, (parent, _, last) = str(error), key.rpartition(".")
            if parent in known:  # The last part is then probably a misspelt kind.
                problem = f"{parent} is not understood.{suggest(last, KINDS)} {FORMS}"
            raise InputError(f"space: {problem}") from None
        if len({_as_text(key, value) for value in values}) < len(values):
            raise InputError(f"space: {key} has a value twice, in {brief(values)}. Keep one.")
        typed[key] = replace(dimension, values=values)
    return typed


def _as_text(key: str, value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(f"{key} is {brief(value)}. Give text, finite numbers or lists.") from None


def _as_word(key: str, value: Any) -> str:
    """A setting's part in the default name of a sweep's task."""
    if key == "env.tasks" and value:
        names = (x.get("name") or x.get("id") if isinstance(x, dict) else x for x in value)
        return "+".join(map(str, names))
    return _as_text(key, value).strip('"')


def _flattened(model: type[Config], tree: Mapping[str, Any], beside: Path, where: str) -> Settings:
    def leaves_of(key: str, value: Any) -> Settings:
        if not (isinstance(value, dict) and value):
            return {key: value}
        return {k: x for name in value for k, x in leaves_of(f"{key}.{name}", value[name]).items()}

    with errors_in(where):
        layer = read_layer(model, {k: x for k, x in tree.items() if k != "preset"}, beside)
    return {k: x for key, value in layer.items() for k, x in leaves_of(key, value).items()}


def _tasks(model: type[Config], entries: Any, beside: Path) -> list[Task]:
    if not untyped(entries):
        return [Task("", {})]
    if not isinstance(entries, list | tuple) or not all(isinstance(e, Mapping) for e in entries):
        raise InputError("tasks has to be a list of settings, with lines such as `- env.id: NAME`.")
    if len(entries) > MAX_TASKS:
        raise InputError(f"tasks has over {MAX_TASKS} entries, the limit. Split the sweep.")
    tasks: list[Task] = []
    for entry in map(dict, entries):
        name, ends = entry.pop("name", None), untyped(entry.pop("range", None))
        for key in entry:
            if remedy := _NOT_VARIED.get(str(key).partition(".")[0]):
                raise InputError(f"tasks: {key} cannot vary within a sweep. {remedy}.")
        settings = _flattened(model, entry, beside, "tasks")
        words = (_as_word(key, x) for key, x in settings.items())
        name = str(name or " ".join(Path(x).name if x[:1] == "/" else x for x in words) or "base")
        if ends is not None and not is_range(ends):
            raise InputError(f"tasks: {name} has the range {brief(ends)}. Give [LOW, HIGH].")
        if any(name == task.name or settings == task.settings for task in tasks):
            raise InputError(f"tasks: {name} is there twice. Give each its own name and settings.")
        tasks.append(Task(name, settings, ends))
    if len({task.range is None for task in tasks}) > 1:
        raise InputError("tasks: only some have a range. Give one to all of them, or to none.")
    return tasks


def _refuse_overlaps(space: Space, tasks: list[Task], overrides: Settings) -> None:
    def overlap(keys: Any, others: Any) -> str | None:
        pairs = ((f"{a}.", f"{b}.") for a in keys for b in others)
        return next((a[:-1] for a, b in pairs if a.startswith(b) or b.startswith(a)), None)

    by_task = {key for task in tasks for key in task.settings}
    if key := overlap(space, by_task):
        raise InputError(f"{key} is in both space and tasks. Optimise it, or average over it.")
    if key := overlap(overrides, [*space, *by_task]):
        raise InputError(
            f"The sweep varies {key}, so the override would do nothing. Change the file, or "
            f"narrow its space with space.{key}=[VALUE]."
        )
