"""What a command asks for: a preset, a file and overrides, laid over each other in that order."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from rlplatform.config import presets
from rlplatform.config.base import Config, is_path, leaves
from rlplatform.config.settings import Settings, merge, read_layer, validate
from rlplatform.config.text import read_file, untyped
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.experiment import registry

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    config: Config
    preset: str | None
    given: list[str]  # the keys that the user set, as opposed to the preset or the defaults


def resolve(source: ConfigSource, overrides: Mapping[str, Any]) -> Request:
    """Check a config: a preset's name, a YAML file, or a mapping shaped like such a file."""
    model, preset, settings, given = gather(source, [(overrides, Path.cwd())])
    return Request(validate(model, settings), preset, given)


def gather(
    source: ConfigSource, layers: Sequence[tuple[Mapping[str, Any], Path]]
) -> tuple[type[Config], str | None, Settings, list[str]]:
    """The config's class, its preset, its settings before validation, and the keys that were given.

    Args:
        layers: Overrides, each with the folder that its relative paths start from.
    """
    tree, file = _open(source)
    trees, preset = [tree, *(dict(overrides) for overrides, _ in layers)], None
    for each in trees:
        preset = untyped(each.pop("preset", preset))
    inherited = presets.layers(str(preset)) if preset is not None else []
    model = _model([*inherited, *trees], file)

    here = Path.cwd()
    try:
        own = read_layer(model, tree, file.absolute().parent if file else here)
    except InputError as error:
        raise InputError(f"{file}: {error}" if file else str(error)) from None
    for overrides, (_, beside) in zip(trees[1:], layers, strict=True):
        own = merge(own, read_layer(model, overrides, beside))
    paths = {key: field.default for key, field in leaves(model) if is_path(field)}
    defaults = read_layer(
        model, {k: v for k, v in paths.items() if isinstance(v, str | Path)}, here
    )
    below: Settings = reduce(merge, [read_layer(model, t, here) for t in inherited], defaults)
    return model, preset, merge(below, own), sorted(own)


def _open(source: ConfigSource) -> tuple[dict[str, Any], Path | None]:
    if isinstance(source, Mapping):
        return dict(source), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The config is {brief(source)}. Give a preset's name, a YAML file or a dict."
        )
    if source in presets.names():
        return {"preset": source}, None
    path = Path(source).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise InputError(
            f"{path} is a folder. Give a YAML file or a preset's name, "
            "or continue a run with `rlplatform resume FOLDER`."
        )
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise InputError(
            f"There is no file or preset {brief(str(source))}."
            f"{suggest(str(source), presets.names())} `rlplatform presets` lists the presets."
        )
    return read_file(path), path


def _model(trees: list[dict[str, Any]], file: Path | None) -> type[Config]:
    for tree in reversed(trees):
        if isinstance(named := tree.get("experiment"), type):
            tree["experiment"] = registry.name_of(named)
        if named is not None:
            return registry.config_class(str(tree["experiment"]))
    keys = [str(key) for tree in trees for key in tree]
    if {"base", "space"} <= set(keys):
        raise InputError(f"{file or 'This'} is a sweep. Start it with `rlplatform tune`.")
    near = [key for key in keys if suggest(key, ["preset", "experiment"])]
    found = f" It has {brief(near[0])}: check the spelling." if near else ""
    raise InputError(
        f"{file or 'The config'} does not say what to train.{found} "
        "Add `preset: NAME` or `experiment: NAME`."
    )
