"""Files under one root, reached through `pyarrow.fs` with only what object stores offer."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from rlplatform.errors import InputError


class Store:
    def __init__(self, filesystem: Any, root: str) -> None:
        self._fs = filesystem
        self._local = isinstance(filesystem, fs.LocalFileSystem)
        self.root = root

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "Store":
        text = os.fspath(location).removeprefix("file://")
        if "://" in text:
            raise InputError(
                f"{text.partition('://')[0]}:// storage is not supported. "
                "Use a folder, on a disk that outlives the machine if the machine may go."
            )
        return cls(fs.LocalFileSystem(), os.path.normpath(Path(text).expanduser().absolute()))

    def __truediv__(self, name: str) -> "Store":
        return Store(self._fs, self.path(name))

    def path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def exists(self, name: str = "") -> bool:
        try:
            return self._fs.get_file_info(self.path(name)).type != fs.FileType.NotFound
        except OSError:
            return False

    def names(self, folder: str = "") -> list[str]:
        """What is in a folder, sorted, without hidden files."""
        if self._fs.get_file_info(self.path(folder)).type != fs.FileType.Directory:
            return []
        found = self._fs.get_file_info(fs.FileSelector(self.path(folder), allow_not_found=True))
        return sorted(info.base_name for info in found if not info.base_name.startswith("."))

    def read(self, name: str) -> bytes:
        with self._fs.open_input_stream(self.path(name), compression=None) as stream:
            return stream.read()

    def write(self, name: str, data: bytes) -> None:
        """Write a whole file. A reader sees the old content or the new, as on an object store."""
        path = self.path(name)
        folder, _, base = path.rpartition("/")
        self._fs.create_dir(folder or "/")
        target = f"{folder}/.{base}.{secrets.token_hex(4)}" if self._local else path
        try:
            with self._fs.open_output_stream(target, compression=None) as stream:
                stream.write(data)
            if self._local:
                _flush_to_disk(target)
                self._fs.move(target, path)
        except BaseException:
            if self._local:
                with suppress(OSError):
                    self._fs.delete_file(target)
            raise

    def append(self, name: str, data: bytes) -> None:
        """Grow a live view. Nothing that a resume needs is written this way."""
        if not self._local:
            self.write(name, (self.read(name) if self.exists(name) else b"") + data)
            return
        with self._fs.open_append_stream(self.path(name), compression=None) as stream:
            stream.write(data)

    def delete(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            if self._fs.get_file_info(self.path(name)).type == fs.FileType.Directory:
                self._fs.delete_dir(self.path(name))
            else:
                self._fs.delete_file(self.path(name))

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A JSON object, or None if the file is missing or is not one."""
        try:
            value = json.loads(self.read(name))
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self.write(name, json.dumps(value, indent=1).encode() + b"\n")


class ReadOnlyStore(Store):
    """For the ranks that go through the motions while another writes."""

    @classmethod
    def of(cls, store: Store) -> "ReadOnlyStore":
        return cls(store._fs, store.root)

    def write(self, name: str, data: bytes) -> None:
        pass

    def append(self, name: str, data: bytes) -> None:
        pass

    def delete(self, name: str) -> None:
        pass


def _flush_to_disk(path: str) -> None:
    descriptor = os.open(path, os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
