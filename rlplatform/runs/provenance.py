"""The software that an attempt ran with."""

import hashlib
import logging
import platform
import subprocess
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import rlplatform

log = logging.getLogger(__name__)
_PACKAGES = ("torch", "numpy", "gymnasium", "ray", "mlflow")


def describe() -> dict[str, Any]:
    versions = {"rlplatform": rlplatform.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"versions": versions, "git": _git(), "code": _user_code()}


def warn_of_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    for part, subject in (("code", "Your code has"), ("versions", "Packages have")):
        old = before.get(part, {})
        changed = ", ".join(name for name, now in after[part].items() if old.get(name, now) != now)
        if changed:
            message = "%s changed since this run last trained: %s. It continues with the new ones."
            log.warning(message, subject, changed)


def _git() -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=5)

    try:
        commit = git("rev-parse", "HEAD").strip()
        return {"commit": commit, "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def user_modules() -> dict[str, Path]:
    """The file of each imported module that is not Python's, ours or an installed package's."""
    folders = (sysconfig.get_path("stdlib"), str(Path(rlplatform.__file__).parent))
    library = tuple(f"{folder}/" for folder in folders)
    found = {}
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(library):
            continue
        if "site-packages" not in file and "dist-packages" not in file and Path(file).is_file():
            found[name] = Path(file).absolute()
    return found


def _user_code() -> dict[str, str]:
    hashes = {}
    for name, file in user_modules().items():
        with suppress(OSError):
            label = file.name if name.startswith("__") else name
            hashes[label] = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return hashes
