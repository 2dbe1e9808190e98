"""The named configs that are installed with the package."""

from pathlib import Path
from typing import Any

from rlplatform.config.text import read_file
from rlplatform.core.errors import InputError, brief, suggest

_FOLDER = Path(__file__).parent.parent / "presets"


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def summary(name: str) -> str:
    """A preset's first line, which is a comment that says what it is for."""
    return (_FOLDER / f"{name}.yaml").read_text("utf-8").splitlines()[0].removeprefix("# ")


def layers(name: str) -> list[dict[str, Any]]:
    """A preset's settings, after those of the presets that it starts from."""
    if name not in names():
        raise InputError(
            f"There is no preset {brief(name)}.{suggest(name, names())} "
            "`rlplatform presets` lists them."
        )
    tree = read_file(_FOLDER / f"{name}.yaml")
    return [*layers(str(tree.pop("preset"))), tree] if "preset" in tree else [tree]
