"""Files under one root, reached through `pyarrow.fs` with only what object stores offer."""

import errno
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from rlplatform.core import addresses

_DISK = fs.LocalFileSystem()


class Store:
    """A folder on a disk. `buckets.Bucket` is the same in an object store."""

    remote = False

    def __init__(self, root: str) -> None:
        self.root = root

    @staticmethod
    def open(location: str | os.PathLike[str]) -> "Store":
        text = os.fspath(location).removeprefix("file://")
        if "://" in text:
            from rlplatform.storage.buckets import Bucket

            return Bucket(addresses.parse(text))
        addresses.refuse_one_slash(text, "The folder")
        return Store(os.path.normpath(Path(text).expanduser().absolute()))

    def __truediv__(self, name: str) -> "Store":
        return Store(self.path(name))

    @property
    def name(self) -> str:
        return self.root.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        return Store(self.root.rpartition("/")[0] or "/")

    def with_retries(self, seconds: float) -> "Store":
        """Return the same store, set to retry failed requests for this long. A disk needs none."""
        return self

    def path(self, name: str) -> str:
        """Where a file is, as a user would type it."""
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def exists(self, name: str = "") -> bool:
        try:
            return _DISK.get_file_info(self.path(name)).type != fs.FileType.NotFound
        except OSError as error:
            if error.errno in (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG):
                return False
            raise  # A failing disk or file server does not mean that the file is missing.

    def is_file(self) -> bool:
        return self.exists() and _DISK.get_file_info(self.root).is_file

    def names(self, folder: str = "") -> list[str]:
        """What is in a folder, sorted, without hidden files."""
        if _DISK.get_file_info(self.path(folder)).type != fs.FileType.Directory:
            return []
        found = _DISK.get_file_info(fs.FileSelector(self.path(folder), allow_not_found=True))
        return sorted(info.base_name for info in found if not info.base_name.startswith("."))

    def read(self, name: str) -> bytes:
        with _DISK.open_input_stream(self.path(name), compression=None) as stream:
            return stream.read()

    def write(self, name: str, data: bytes) -> None:
        """Write a whole file. A reader sees the old content or the new, as on an object store."""
        path = self.path(name)
        folder, _, base = path.rpartition("/")
        _DISK.create_dir(folder or "/")
        draft = f"{folder}/.{base}.{secrets.token_hex(4)}"
        try:
            with _DISK.open_output_stream(draft, compression=None) as stream:
                stream.write(data)
            with Path(draft).open("r+b") as file:
                os.fsync(file.fileno())
            _DISK.move(draft, path)
        except BaseException:
            with suppress(OSError):
                _DISK.delete_file(draft)
            raise

    def append(self, name: str, data: bytes) -> None:
        """Append to a file such as `log.txt`. Nothing that a resume needs is written this way."""
        with _DISK.open_append_stream(self.path(name), compression=None) as stream:
            stream.write(data)

    def delete(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            if _DISK.get_file_info(self.path(name)).type == fs.FileType.Directory:
                _DISK.delete_dir(self.path(name))
            else:
                _DISK.delete_file(self.path(name))

    def then(self, job: Callable[["Store"], object]) -> None:
        """Do `job` once all that has been written so far has arrived."""
        job(self)

    def wait(self, backlog: int = 0) -> None:
        """Wait until at most `backlog` bytes are still waiting to be uploaded."""

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A JSON object, or None if the file is missing or is not one."""
        try:
            data = self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self.write(name, json.dumps(value, indent=1).encode() + b"\n")


class ReadOnlyStore(Store):
    """A store that ignores writes, for the ranks that run the same code as the one that saves."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.root)
        self._store = store

    def path(self, name: str) -> str:
        return self._store.path(name)

    def exists(self, name: str = "") -> bool:
        self.wait()
        return self._store.exists(name)

    def names(self, folder: str = "") -> list[str]:
        self.wait()
        return self._store.names(folder)

    def read(self, name: str) -> bytes:
        self.wait()
        return self._store.read(name)

    def write(self, name: str, data: bytes) -> None:
        pass

    def append(self, name: str, data: bytes) -> None:
        pass

    def delete(self, name: str) -> None:
        pass

    def then(self, job: Callable[[Store], object]) -> None:
        pass
