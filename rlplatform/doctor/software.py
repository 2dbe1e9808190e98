"""Checks of what is installed: the packages, and the compiler."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib import metadata

from packaging.requirements import Requirement

import rlplatform
from rlplatform.doctor.finding import Finding

_NAMED = ("torch", "ray", "gymnasium", "numpy", "av", "mlflow")
# `metaworld` is left out, since it needs an environment of its own.
_EXTRAS = ("mujoco", "dmcontrol", "pusht", "envpool", "umi", "wandb", "onnx")
_PROGRAM = "#include <Python.h>\n#include <omp.h>\n#include <optional>\nstd::optional<int> x;\n"


def versions(storage: str) -> Iterator[Finding]:
    found = [f"{name} {version}" for name in _NAMED if (version := _version(name))]
    python = f"Python {platform.python_version()} ({platform.system()}, {platform.machine()})"
    yield Finding("ok", f"rlplatform {rlplatform.__version__}, {python}, {', '.join(found)}.")
    if _version("rlplatform"):
        yield from compare(metadata.requires("rlplatform") or [])
    else:
        message = "rlplatform is not installed, so the versions that it allows are not known."
        yield Finding("note", message, "In its folder, run: pip install -e .")


def compare(requirements: Sequence[str]) -> Iterator[Finding]:
    """Report each requirement that is not met, and each extra that is absent."""
    parsed = list(map(Requirement, requirements))
    wanted = [each for each in parsed if not each.marker or each.marker.evaluate({"extra": ""})]
    for extra in _EXTRAS:
        applying = (x for x in parsed if x.marker and x.marker.evaluate({"extra": extra}))
        if not any(f'extra == "{extra}"' in str(each.marker) for each in parsed):
            message = f"rlplatform was installed before it had the extra `{extra}`."
            yield Finding("note", message, "In its folder, run: pip install -e .")
        elif not (added := [each for each in applying if each not in wanted]):
            yield Finding("note", f"The extra `{extra}` needs an older Python.", "Use Python 3.12.")
        elif all(map(_is_installed, added)):
            wanted += added
        else:
            remedy = f"In rlplatform's folder, run: pip install '.[{extra}]'"
            yield Finding("note", f"The extra `{extra}` is not installed.", remedy)
    for each in wanted:
        version, allowed = _version(each.name), f"{each.name}{each.specifier}"
        if not (version and each.specifier.contains(version, prereleases=True)):
            has = f"{version} is installed" if version else "it is not installed"
            remedy = f"Run: pip install '{allowed}'"
            yield Finding("problem", f"rlplatform needs {allowed}, and {has}.", remedy)


def compiler(storage: str) -> Iterator[Finding]:
    """It looks for the compiler that `torch.compile` would use, and the headers that it needs."""
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    needs = "Only compile=true needs it"
    if not shutil.which(name):
        remedy = "On Debian and Ubuntu, run: apt install g++"
        yield Finding("note", f"There is no C++ compiler called {name}. {needs}.", remedy)
        return
    flags = ["-std=c++17", "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", "c++", "-"]
    done = subprocess.run([name, *flags], input=_PROGRAM, capture_output=True, text=True)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
        remedy = "Install the headers of Python and OpenMP, as with: apt install g++ python3-dev"
        yield Finding("note", f"{name} does not work ({cause[:200]}). {needs}.", remedy)
    else:
        yield Finding("ok", f"{name} compiles C++ with the headers of Python and OpenMP.")


def _is_installed(requirement: Requirement) -> bool:
    """Whether it is there in any version, along with what its own extras add."""
    if not _version(requirement.name):
        return False
    theirs = map(Requirement, metadata.requires(requirement.name) or [])
    return all(
        _version(each.name)
        for each in theirs
        if each.marker and any(each.marker.evaluate({"extra": x}) for x in requirement.extras)
    )


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
