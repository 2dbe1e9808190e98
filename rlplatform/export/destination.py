"""The folder of an export. Only the files of an earlier export are ever replaced."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rlplatform.core.errors import InputError

FILES = ("model.json", "model.pt2", "model.onnx", "compiled.pt2")
_MANAGED = ("attempts", "checkpoints", "metrics", "replay")  # a run's own folders


def choose(out: str | None, name: str) -> Path:
    """Check the folder before any slow work starts, without creating it."""
    if out is not None and (not out or "://" in out):
        raise InputError(
            f"--out is {out!r}, and has to be a local folder. Export to one, then copy it."
        )
    folder = Path(os.path.realpath(os.path.expanduser(out or f"exports/{name}")))  # noqa: PTH111
    try:
        _check(folder)
    except OSError as error:
        raise _unwritable(folder, error.strerror) from None
    return folder


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files so that an interruption never leaves a partial file or a mix of exports."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    partial = {name: folder / f".{name}.partial" for name in FILES if name in files}
    try:
        _check(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, path in partial.items():
            with path.open("wb") as stream:
                stream.write(files[name])
                stream.flush()
                os.fsync(stream.fileno())
        for name in FILES[1:]:  # model.json stays, as the sign that the folder is an export.
            (folder / name).unlink(missing_ok=True)
        for name, path in partial.items():
            path.replace(folder / name)
    except OSError as error:
        raise _unwritable(folder, error.strerror) from None
    finally:
        with suppress(OSError):
            for path in partial.values():
                path.unlink(missing_ok=True)
            for each in made:
                each.rmdir()  # It fails unless the folder is empty.


def _check(folder: Path) -> None:
    for each in (folder, *folder.parents):
        if each.name in _MANAGED and (each.parent / "attempts").is_dir():
            raise InputError(f"{each} belongs to a run, which manages it. Give another --out.")
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir():
        raise _unwritable(folder, f"{nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(folder, "Permission denied")
    present = [name for name in FILES if os.path.lexists(folder / name)]
    if present and not _is_export(folder):
        raise InputError(
            f"{folder} has a {present[0]} that is not from `rlplatform export`. Move it away, or "
            "give another --out."
        )


def _is_export(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        about = json.loads((folder / "model.json").read_bytes())
        return "rlplatform" in about["versions"]
    return False


def _unwritable(folder: Path, reason: str | None) -> InputError:
    return InputError(f"Cannot write to {folder}: {reason}. Give another --out.")
