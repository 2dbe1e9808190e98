"""Which settings a continued run takes from its folder, and which it may change."""

from collections.abc import Collection, Mapping
from os.path import relpath
from pathlib import Path
from typing import Any, TypeVar

from rlplatform.config.base import (
    Config,
    OnResume,
    every_setting,
    flatten,
    is_path,
    leaves,
    on_resume,
)
from rlplatform.config.settings import Settings, merge, read_layer, validate
from rlplatform.core.addresses import UPLOAD
from rlplatform.core.errors import InputError, brief
from rlplatform.experiment.request import Request
from rlplatform.storage.store import Store

C = TypeVar("C", bound=Config)
Changes = dict[str, tuple[Any, Any]]  # key: (before, after)


def settings_of(config: Config) -> Settings:
    return flatten(type(config), config.model_dump(mode="json"))


def continued(request: Request, stored: Config, preset: str | None, given: list[str]) -> Config:
    """The config of a repeated command, for a run that was started with `preset` and `given`.

    Presets and defaults can be retuned between releases, so a key that neither command set
    keeps its stored value.
    """
    if request.preset != preset:
        return request.config
    asked = settings_of(request.config)
    keys = {"name", "storage", *request.given, *given} & set(asked)
    return validate(type(stored), settings_of(stored) | {key: asked[key] for key in keys})


def overridden(config: C, overrides: Mapping[str, Any]) -> C:
    """An existing run's config, with overrides."""
    layer = read_layer(type(config), overrides, Path.cwd())
    if "://" in str(layer.get("storage")):
        layer["storage"] = Store.open(layer["storage"]).root
    for key in ("name", "storage"):
        if layer.get(key, getattr(config, key)) != getattr(config, key):
            raise InputError(f"{key} follows from the run's folder. Move the folder to change it.")
    return validate(type(config), merge(settings_of(config), layer))


def after_a_move(stored: Config, stored_in: str, config: Config) -> Config:
    """`stored`, with the new value of each path that has only moved along with the run."""
    old, new = settings_of(stored), settings_of(config)
    for key, field in leaves(type(config)):
        if is_path(field) and all(x and isinstance(x, str) for x in (old[key], new[key])):
            before, after = relpath(old[key], stored_in), relpath(new[key], config.storage)
            old[key] = new[key] if before == after else old[key]
    return validate(type(stored), old)


def differences(before: Config, after: Config, kind: OnResume) -> Changes:
    old, new = every_setting(before), every_setting(after)
    return {
        key: (old[key][1], value)
        for key, (field, value) in new.items()
        if on_resume(field) == kind and key in old and _meant(old[key][1]) != _meant(value)
    }


def _meant(value: Any) -> Any:
    return UPLOAD.sub(".", value) if isinstance(value, str) else value


def refuse_fixed(before: Config, after: Config, remedy: str, allow: Collection[str] = ()) -> None:
    """Refuse a change to any fixed setting, apart from the keys and groups in `allow`."""
    changes = {
        key: change
        for key, change in differences(before, after, "fixed").items()
        if key not in allow and key.partition(".")[0] not in allow
    }
    if changes:
        raise InputError(
            f"Run {before.name} would become another experiment: {describe(changes)}. {remedy}"
        )


def describe(changes: Changes) -> str:
    return "; ".join(
        f"{key} was {brief(old)} and is now {brief(new)}" for key, (old, new) in changes.items()
    )
