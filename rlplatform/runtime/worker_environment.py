"""Making users' modules and relative paths work in a worker as they do in the driver."""

import hashlib
import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray

from rlplatform.core.addresses import UPLOAD
from rlplatform.core.stopping import leave_signals_to_the_driver
from rlplatform.runs.provenance import user_modules
from rlplatform.runtime.cluster import Cluster
from rlplatform.storage.cache import cache_root

MOST_BYTES = 64 * 2**20  # If users' packages are larger, only their Python files are sent.
_entered: "WorkerEnvironment | None" = None


@dataclass(frozen=True)
class WorkerEnvironment:
    path: list[str]
    directory: str
    node: str
    sources: dict[str, str] = field(default_factory=dict)  # users' imported files, with hashes
    archive: Any = None  # a zip of those files and their packages, in Ray's object store

    @staticmethod
    def here() -> "WorkerEnvironment":
        """This process's environment. In a worker, that is the one which it entered."""
        if _entered:
            return _entered
        where = list(sys.path), str(Path.cwd()), ray.get_runtime_context().get_node_id()
        found = {name: file for name, file in user_modules().items() if not is_uploaded(str(file))}
        if not (found and Cluster.current().is_multi_node):
            return WorkerEnvironment(*where)
        sources = {str(file): _hash(file) for file in found.values()}
        roots = frozenset(_root(name, file) for name, file in found.items())
        job = ray.get_runtime_context().get_job_id(), where[2], str(sources)
        return WorkerEnvironment(*where, sources, _archive(roots, job))

    def enter(self) -> None:
        global _entered
        leave_signals_to_the_driver()
        _entered, path, directory = self, relocate(self.path), relocate(self.directory)
        if Path(directory).is_dir():
            os.chdir(directory)
        sys.path[:0] = [entry for entry in path if entry not in sys.path]
        elsewhere = self.node != ray.get_runtime_context().get_node_id()
        if elsewhere and any(_hash(Path(file)) != known for file, known in self.sources.items()):
            sys.path.insert(0, str(_unpacked(ray.get(self.archive))))


def is_uploaded(path: str) -> bool:
    return bool(UPLOAD.match(path))


def relocate(value: Any) -> Any:
    """Point each path in another node's copy of the job's working directory at this node's."""
    if isinstance(value, dict):
        return {key: relocate(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(relocate, value))
    if isinstance(value, str) and (match := UPLOAD.match(value)):
        ours = (each for each in sys.path if Path(each).name == Path(match[0]).name)
        return next(ours, match[0]) + value[match.end() :]
    return value


def _hash(file: Path) -> str:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return ""


def _root(name: str, file: Path) -> Path:
    """A module's outermost package, or its own file."""
    depth = name.count(".") + (file.name == "__init__.py")
    return file.parents[depth - 1] if 0 < depth < len(file.parents) else file


@lru_cache(1)
def _archive(roots: frozenset[Path], cache_key: object) -> Any:
    """Zip whole packages, which may hold models and meshes, and the modules beside them."""
    files = {f"{r.name}/{f.relative_to(r)}": f for r in roots if r.is_dir() for f in _files(r)}
    files |= {file.name: file for root in roots for file in root.parent.glob("*.py")}
    files = {name: file for name, file in files.items() if file.is_file()}
    if sum(file.stat().st_size for file in files.values()) > MOST_BYTES:
        files = {name: file for name, file in files.items() if file.suffix == ".py"}
    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for name in sorted(files):
            with suppress(OSError):
                archive.write(files[name], name)
    return ray.put(data.getvalue())


def _files(package: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _unpacked(data: bytes) -> Path:
    folder = cache_root() / "modules" / hashlib.sha256(data).hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            zipfile.ZipFile(io.BytesIO(data)).extractall(Path(draft, "modules"))
            with suppress(OSError):  # Another worker got there first.
                Path(draft, "modules").rename(folder)
    return folder
