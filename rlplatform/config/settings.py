"""Turning nested, untyped values into a checked config, with errors that a user can act on.

Until they are validated, settings are a flat mapping from dotted key to value.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rlplatform.config.base import Section, accepted_types, entry_of, is_path, leaves, section_of
from rlplatform.config.text import MAX_DEPTH, Plain, untyped
from rlplatform.core.addresses import refuse_credentials, refuse_one_slash
from rlplatform.core.errors import InputError, brief, suggest

Settings = dict[str, Any]
S = TypeVar("S", bound=Section)
_EITHER = {"env.id": "env.tasks", "env.tasks": "env.id"}  # Setting one replaces the other.
# What other libraries call our settings, for the hint in an error.
_ELSEWHERE_CALLED = {"num_envs": "envs_per_worker", "n_envs": "envs_per_worker"}


def read_layer(
    model: type[Section],
    tree: Mapping[str, Any],
    beside: Path,
    listing: str = "Without it, `rlplatform run CONFIG --dry-run` lists the settings there are.",
) -> Settings:
    """Check the keys of one file or one set of overrides, and give its values their types.

    Keys may be nested, dotted, or both. Relative paths are taken from the folder `beside`.
    """
    fields = dict(leaves(model))
    layer: Settings = {}
    for key, value in _walk(tree, fields, prefix=""):
        owner = key if key in fields else _mapping_that_holds(key, fields, listing)
        inner = key.removeprefix(owner).split(".")[1:]
        value = untyped(value) if inner else _typed(key, value, fields[key], beside)
        for part in reversed(inner):
            value = {part: value}
        if twice := _shared_key(layer, {owner: value}):
            raise InputError(f"{twice} is set twice. Keep one of the two.")
        layer = _merge(layer, {owner: value})
    return layer


def merge(below: Settings, above: Settings) -> Settings:
    """Lay `above` over `below`. Mappings such as `env.kwargs` merge by key; `{}` empties one."""
    replaced = {other for key, other in _EITHER.items() if above.get(key)}
    return _merge({key: value for key, value in below.items() if key not in replaced}, above)


def _merge(below: Settings, above: Settings) -> Settings:
    merged = dict(below)
    for key, value in above.items():
        both = value and isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = _merge(below[key], value) if both else value
    return merged


def validate(model: type[S], settings: Settings) -> S:
    try:
        return model.model_validate(_nested(settings, _section_defaults(model)))
    except ValidationError as error:
        fields = dict(leaves(model))
        problems = dict(_explain(detail, fields) for detail in error.errors())
        raise InputError("\n".join(problems.values())) from None


def _nested(settings: Settings, tree: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _shared_key(one: Settings, other: Settings) -> str | None:
    for key in one.keys() & other.keys():
        if not (isinstance(one[key], dict) and isinstance(other[key], dict)):
            return key
        if inner := _shared_key(one[key], other[key]):
            return f"{key}.{inner}"
    return None


def _section_defaults(model: type[BaseModel]) -> dict[str, Any]:
    """Return each group's declared defaults, so that setting one key leaves the others unchanged.

    With these in place, a missing value is also reported as `env.id` and not as `env`.
    """
    tree = {}
    for name, field in model.model_fields.items():
        if section := section_of(field):
            default = field.get_default(call_default_factory=True)
            given = default.model_dump(exclude_unset=True) if isinstance(default, section) else {}
            tree[name] = merge(_section_defaults(section), given)
    return tree


def _walk(
    tree: Mapping[str, Any], fields: dict[str, FieldInfo], prefix: str
) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        children = [known for known in fields if known.startswith(f"{key}.")]
        if not children:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _walk(value, fields, f"{key}.")
        elif untyped(value) is not None:  # A heading with nothing under it sets nothing.
            raise InputError(
                f"{key} is a group of settings, but it was given {brief(untyped(value))}. "
                f"Set one of {', '.join(children)}."
            )


def _mapping_that_holds(key: str, fields: dict[str, FieldInfo], listing: str) -> str:
    for known, field in fields.items():
        if key.startswith(f"{known}.") and dict in accepted_types(field.annotation):
            if key.count(".") > MAX_DEPTH:
                raise InputError(f"{known} nests more than {MAX_DEPTH} levels deep. Flatten it.")
            return known
        if key.startswith((f"{known}.", f"{known}[")) and entry_of(field):
            raise InputError(
                f"{brief(key)} is inside the list {known}, which can only be set whole. Edit the "
                "list in a YAML file."
            )
    last = key.rpartition(".")[2]
    names = last, _ELSEWHERE_CALLED.get(last)
    elsewhere = [known for known in fields if known.rpartition(".")[2] in names]
    groups = {known.rpartition(".")[0] for known in fields} - {""}
    hint = f" Did you mean {elsewhere[0]}?" if elsewhere else suggest(key, [*fields, *groups])
    raise InputError(f"Unknown setting {brief(key)}.{hint} {listing}")


def _typed(key: str, value: Any, field: FieldInfo, beside: Path) -> Any:
    types = accepted_types(field.annotation)
    natural, model = untyped(value), entry_of(field)
    if model and is_path(field):  # It takes one path, or a list of entries that each have one.
        if isinstance(value, list | tuple | Mapping):
            return _paths(key, value, model, beside)
        types, model = types - {list}, None
    if isinstance(value, Plain):
        if NoneType in types and (natural is None or value.lower() == "none"):
            return None
        if types <= {str, Path, NoneType}:
            natural = str(value)
    if natural is None and types in ({dict}, {list}):
        return types.pop()()
    if model:
        return _entries(key, value, model, beside)
    if isinstance(natural, bool) and types & {int, float} and bool not in types:
        raise InputError(f"{key} is {str(value).lower()}, but it has to be a number.")
    if not (isinstance(natural, str) and natural):
        return natural
    if key == "tracking.uri" and natural.startswith("sqlite:///"):
        return "sqlite:///" + _absolute(natural.removeprefix("sqlite:///"), beside)
    if key == "model.backbone" and os.path.isdir(_absolute(natural, beside)):  # noqa: PTH112
        return _absolute(natural, beside)  # Otherwise it is a name on the Hub.
    if is_path(field) and "://" in natural:
        refuse_credentials(natural, key)
    elif is_path(field):
        refuse_one_slash(natural, key)
        return _absolute(natural, beside)
    return natural


def _entries(key: str, value: Any, model: type[Section], beside: Path) -> list[Any]:
    """Read each entry of a list as a layer of its own. Text is a list with commas in between."""
    if isinstance(value, str):
        value = [word.strip() for word in value.split(",") if word.strip()]
    if not isinstance(value, list | tuple):
        raise InputError(f"{key} is {brief(untyped(value))}. Give a list, with a `-` on each line.")
    entries, listing = [], f"An entry has {', '.join(model.model_fields)}."
    for number, entry in enumerate(value, 1):
        if isinstance(entry, Mapping):
            try:
                validate(model, layer := read_layer(model, entry, beside, listing))
            except InputError as error:
                raise InputError(f"{key}, entry {number}: {error}") from None
            entries.append(_nested(layer, {}))
        else:
            entries.append(untyped(entry))
    return entries


def _paths(key: str, value: Any, model: type[Section], beside: Path) -> list[Any]:
    """An entry is PATH, `PATH: WEIGHT`, `PATH: {SETTINGS}`, or its settings with a `path`."""
    entries: list[Any] = []
    for entry in [value] if isinstance(value, Mapping) else value:
        if isinstance(entry, list | tuple):
            raise InputError(
                f"{key} has the list {brief(untyped(entry))} inside its list. Write each entry as "
                "PATH, or as `PATH: WEIGHT`."
            )
        if not isinstance(entry, Mapping):
            entries.append({"path": entry})
        elif entry.keys() & model.model_fields.keys():
            entries.append(entry)
        else:
            for path, rest in entry.items():
                settings = rest if isinstance(rest, Mapping) else {"weight": rest}
                entries.append({"path": path, **settings})
    return [x["path"] if len(x) == 1 else x for x in _entries(key, entries, model, beside)]


def _absolute(path: str, beside: Path) -> str:
    if path.startswith((".\\", "..\\")):  # as typed on Windows
        path = path.replace("\\", "/")
    return os.path.normpath(beside / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def _explain(detail: Mapping[str, Any], fields: dict[str, FieldInfo]) -> tuple[str, str]:
    """Turn one of pydantic's errors into the setting's key and a sentence for the user."""
    location = ".".join(map(str, detail["loc"]))
    key = next((known for known in fields if f"{location}.".startswith(f"{known}.")), None)
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if key is None:  # A check that spans several settings names them in its own message.
        return location, f"{reason}."
    if detail["type"] == "missing" and location == key:
        return key, f"{key} is not set. Add {key}=VALUE. {fields[key].description or ''}".strip()
    if detail["type"] == "extra_forbidden":
        return key, f"{location} is not a setting. {key}: {fields[key].description}"
    if detail["type"] == "missing":
        return key, f"{location} is not set. {key}: {fields[key].description}"
    if detail["type"] == "finite_number":
        reason += ", such as 1e30 for no limit"
    if detail["type"] == "invalid-json-value":
        reason = "it should hold only text, numbers, lists and mappings"
    secret = key == "tracking.uri" and "@" in str(detail["input"])
    value = "an address with a password" if secret else brief(detail["input"])
    return key, f"{key} is {value}: {reason[0].lower()}{reason[1:]}."
