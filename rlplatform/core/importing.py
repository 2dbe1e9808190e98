"""Finding the classes that a config names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlplatform.core.errors import InputError, suggest


def import_module(module: str, key: str) -> ModuleType:
    """Import a user's module, from the current directory too. `key` is the setting naming it."""
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise InputError(
            f"{key}: {module!r} is not a module's name. Write the file tasks/arm.py as tasks.arm."
        )
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.insert(0, here)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise InputError(
            f"{key}: there is no module {module!r} in {here} or among the installed packages. "
            "Install it, or start from the folder that holds it."
        ) from None


def import_object(path: str, key: str) -> Any:
    """The object named as `package.module:Name`."""
    module_name, _, name = path.partition(":")
    module = import_module(module_name, key)
    if module_name == "__main__" and not hasattr(module, name):
        raise InputError(
            f"{key}: {name} was defined in the script or notebook that started the run. Define or "
            f"import {name} in your program, and call rlplatform.run or rlplatform.load there. "
            "The commands need a class that lives in a module."
        )
    if not hasattr(module, name):
        hint = suggest(name, dir(module)) or " Check the name after the colon."
        raise InputError(f"{key}: module {module_name} has no {name!r}.{hint}")
    return getattr(module, name)


def defined_here(settings: list[dict[str, Any]]) -> dict[str, Any]:
    """Collect the `__main__` classes and registered environments that the settings name."""
    found: dict[str, Any] = {}
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    words: list[Any] = list(settings)
    while words:
        if isinstance(word := words.pop(), dict | list):
            words += word.values() if isinstance(word, dict) else word
        elif isinstance(word, str) and word in registry:
            found[word] = registry[word]
            words.append(registry[word].entry_point)
        elif isinstance(word, str) and word.startswith("__main__:"):
            found[word] = getattr(sys.modules["__main__"], word.partition(":")[2], None)
    return found


def define(found: dict[str, Any]) -> None:
    """Recreate in a worker what `defined_here` collected, since no import would find it there."""
    for name, value in found.items():
        if name.startswith("__main__:"):
            setattr(sys.modules["__main__"], name.partition(":")[2], value)
        else:
            import gymnasium

            gymnasium.registry.setdefault(name, value)
