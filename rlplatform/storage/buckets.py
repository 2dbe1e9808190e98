"""A folder in S3 or Google Cloud Storage."""

import logging
import os
import random
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pyarrow import fs

from rlplatform.core.addresses import Address
from rlplatform.core.errors import InputError, Outage, first_line
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
T = TypeVar("T")
_jitter = random.Random()  # The global generator belongs to the run.


class Unreachable(InputError, OSError):
    """A request failed with retries off. When a command starts, that usually means a mistake."""


@dataclass
class _Retries:
    """Shared by a store and its subfolders, so that they warn of an outage and give up once."""

    seconds: float = 0
    warned: bool = False
    exhausted: bool = False


class Bucket(Store):
    """A store in a bucket. It holds no credentials, so each node that gets it uses its own."""

    remote = True

    def __init__(self, address: Address, retries: _Retries | None = None) -> None:
        super().__init__(str(address))
        self._address, self._retries = address, retries or _Retries()

    def __truediv__(self, name: str) -> "Bucket":
        return Bucket(self._address.at(self._key(name)), self._retries)

    @property
    def name(self) -> str:
        return self._address.key.rpartition("/")[2]

    @property
    def parent(self) -> "Bucket":
        key = self._address.key.rpartition("/")[0] or self._address.bucket
        return Bucket(self._address.at(key), self._retries)

    def with_retries(self, seconds: float) -> "Bucket":
        return Bucket(self._address, _Retries(seconds))

    def path(self, name: str) -> str:
        return str(self._address.at(self._key(name)))

    def exists(self, name: str = "") -> bool:
        return self._type(name) != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._type("") == fs.FileType.File

    def names(self, folder: str = "") -> list[str]:
        # In Google Cloud Storage, a flat listing omits folders that have no marker object.
        found = self._list(folder, recursive=self._address.scheme == "gs")
        inner = {info.path[len(self._key(folder)) + 1 :].partition("/")[0] for info in found}
        return sorted(name for name in inner if name and not name.startswith("."))

    def files(self) -> dict[str, tuple[int, int]]:
        """Each file at any depth, with its size and the nanosecond at which it was written."""
        found = (info for info in self._list("", recursive=True) if info.is_file)
        return {i.path[len(self._address.key) + 1 :]: (i.size, i.mtime_ns) for i in found}

    def stamp(self) -> tuple[int, int]:
        """The size and the time of writing, for a store whose root is itself a file."""
        info = self._try(lambda client: client.get_file_info(self._address.key))
        return info.size, info.mtime_ns

    def read(self, name: str) -> bytes:
        def get(client: Any) -> bytes:
            with client.open_input_stream(self._key(name), compression=None) as stream:
                return stream.read()

        def get_twice(client: Any) -> bytes:
            try:
                return get(client)
            except OSError as error:
                if "GetObject" not in str(error):
                    raise
                return get(client)  # The file changed between the requests for size and content.

        return self._try(get_twice)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Read a JSON object. A file that grows meanwhile arrives cut off, so try twice."""
        return super().read_json(name) or super().read_json(name)

    def download(self, name: str, target: Path) -> None:
        """Copy a file to the disk in pieces, since it may be larger than memory."""

        def get(client: Any) -> None:
            source = client.open_input_stream(self._key(name), compression=None)
            with source, target.open("wb") as file:
                shutil.copyfileobj(source, file, 16 * 2**20)

        self._try(get)

    def write(self, name: str, data: bytes) -> None:
        def put(client: Any) -> None:
            with client.open_output_stream(self._key(name), compression=None) as stream:
                stream.write(data)

        self._try(put, may_be_missing=False)

    def append(self, name: str, data: bytes) -> None:
        self.write(name, (self.read(name) if self.exists(name) else b"") + data)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if (kind := self._type(name)) == fs.FileType.Directory:
                self._try(lambda client: client.delete_dir(self._key(name)))
            elif kind == fs.FileType.File:
                self._try(lambda client: client.delete_file(self._key(name)))

    def _key(self, name: str) -> str:
        return f"{self._address.key}/{name}" if name else self._address.key

    def _type(self, name: str) -> Any:
        return self._try(lambda client: client.get_file_info(self._key(name))).type

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        selector = fs.FileSelector(self._key(folder), allow_not_found=True, recursive=recursive)
        try:
            return self._try(lambda client: client.get_file_info(selector))
        except NotADirectoryError:
            return []

    def _try(self, action: Callable[[Any], T], may_be_missing: bool = True) -> T:
        """Run `action`, retrying failures. An unreachable store never counts as a missing file."""
        retries, began, pause = self._retries, time.monotonic(), 0.5
        address = self._address.at(self._address.bucket)
        settings = tuple(sorted((k, v) for k, v in os.environ.items() if k.startswith("AWS_")))
        while True:
            try:
                result = action(_client(address, settings, os.getpid()))
            except OSError as error:
                if may_be_missing and isinstance(error, FileNotFoundError | NotADirectoryError):
                    raise
                reason = first_line(error, 300).rstrip(". ")
            else:
                if pause > 0.5:  # A retry has worked, so the next outage gets its own warning.
                    retries.warned = False
                return result
            if not retries.seconds:
                raise Unreachable(f"Cannot use {self.root}: {reason}. {_REMEDY[address.scheme]}")
            if retries.exhausted or time.monotonic() - began > retries.seconds:
                retries.exhausted = True
                raise Outage(
                    f"{address} has failed for {retries.seconds:g} s: {reason}. The last "
                    "checkpoint there stands. Repeat the command once it answers."
                )
            if not retries.warned:
                retries.warned = True
                log.warning("%s failed: %s. Trying for %g s.", address, reason, retries.seconds)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, 10)


_REMEDY = {
    "s3": "Check that the bucket exists, that this machine has AWS credentials that may use it, "
    "and AWS_REGION. A server of your own goes in AWS_ENDPOINT_URL.",
    "gs": "Check that the bucket exists, and that this machine's service account or "
    "GOOGLE_APPLICATION_CREDENTIALS may use it.",
}


@lru_cache(16)
def _client(bucket: Address, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    """Make a client. One is cached for each bucket, set of AWS variables and forked process."""
    options, variables = bucket.options, dict(settings)
    endpoint = options.get("endpoint_override")
    if bucket.scheme == "s3":
        own = variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
        endpoint = endpoint or own
    scheme, _, host = (endpoint or "").rstrip("/").rpartition("://")
    common = {
        "endpoint_override": host or None,
        "scheme": scheme or options.get("scheme", "https"),
        "anonymous": options.get("anonymous", "").lower() == "true",
    }
    if bucket.scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=10), **common)
    region = options.get("region")
    if not (region or host):
        with suppress(OSError):  # Prefer the region that the bucket itself reports.
            region = fs.resolve_s3_region(bucket.key)
    region = region or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=region or "us-east-1",  # With none, the SDK would ask a metadata service.
        connect_timeout=5,
        request_timeout=30,
        allow_delayed_open=True,  # A small file is then written in one atomic request.
        **common,
    )
