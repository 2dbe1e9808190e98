"""One checkpoint: files with checksums, complete once the manifest that lists them is written."""

import hashlib
import json
import re
from typing import Any, Self

from rlplatform.core import machine
from rlplatform.core.errors import InputError
from rlplatform.storage.store import Store

FORMAT_VERSION = 1


class Damaged(InputError):
    """A stored file is missing, or is not what was written."""


class StoredCheckpoint:
    """Implements `rlplatform.Checkpoint`, whose docstrings describe these methods."""

    def __init__(self, run: Store, name: str, manifest: dict[str, Any]) -> None:
        self.run = run
        self.name = name
        self.manifest = manifest
        self.earlier: dict[str, str] = {}  # the previous checkpoint's files, for `keep_shard`

    @classmethod
    def open(cls, run: Store, name: str) -> Self:
        """Read a checkpoint's manifest. Its other files are checked as they are read."""
        path = f"checkpoints/{name}/manifest.json"
        manifest = run.read_json(path)
        check_version(manifest or {}, run.path(path))  # A newer format may have another checksum.
        if manifest is None or manifest.pop("checksum", None) != _manifest_checksum(manifest):
            raise Damaged(f"{run.path(path)} is {'damaged' if run.exists(path) else 'missing'}")
        if any(".." in file.split("/") for file in [*manifest["files"], *manifest["metrics"]]):
            raise Damaged(f"{run.path(path)} lists a file outside the run")
        return cls(run, name, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def write(self, name: str, state: Any) -> None:
        self.write_file(self.file(_valid_name(name)), state)

    def read(self, name: str) -> Any:
        if self.file(name) not in self.manifest["files"]:
            raise KeyError(f"Checkpoint {self.name} has no {name!r}: `save` did not write it.")
        return self.read_file(self.file(name))

    def write_shard(self, name: str, state: Any) -> str:
        path = f"replay/{self.name}-{_valid_name(name)}.safetensors"
        self.run.wait(machine.memory() // 8)  # Shards wait in memory on their way to a bucket.
        self.write_file(path, state)
        return path

    def keep_shard(self, key: str) -> None:
        self.manifest["files"][key] = self.earlier[key]

    def read_shard(self, key: str) -> Any:
        return self.read_file(key)

    def file(self, name: str) -> str:
        return f"checkpoints/{self.name}/{name}.safetensors"

    def write_file(self, path: str, state: Any) -> None:
        from rlplatform.runs.state import encode

        data = encode(state)
        self.run.write(path, data)
        self.manifest["files"][path] = checksum(data)

    def read_file(self, path: str) -> Any:
        from rlplatform.runs.state import decode

        return decode(read_checked(self.run, path, self.manifest["files"][path]))

    def write_manifest(self, run: Store) -> None:
        """Make the checkpoint complete. In a bucket, `run` is the store behind the upload queue."""
        manifest = self.manifest | {"checksum": _manifest_checksum(self.manifest)}
        run.write_json(f"checkpoints/{self.name}/manifest.json", manifest)


def verify(checkpoint: StoredCheckpoint, *, shards: bool) -> None:
    for path, expected in checkpoint.manifest["files"].items():
        if shards or not path.startswith("replay/"):
            read_checked(checkpoint.run, path, expected)


def read_checked(run: Store, path: str, expected: str) -> bytes:
    try:
        data = run.read(path)
    except FileNotFoundError:
        raise Damaged(f"{run.path(path)} is missing") from None
    if checksum(data) != expected:
        raise Damaged(f"{run.path(path)} does not match its checksum")
    return data


def check_version(record: dict[str, Any], path: str) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade rlplatform."
        )


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _valid_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise ValueError(f"{name!r} cannot name a state. Use letters, digits, `_` and `-`.")
    return name


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return checksum(json.dumps(manifest, sort_keys=True).encode())
