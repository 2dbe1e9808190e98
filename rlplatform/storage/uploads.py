"""Writing to an object store in the background, in order, so that training does not wait."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rlplatform.storage.store import ReadOnlyStore, Store

APPEND_SECONDS = 5.0  # between uploads of a file that grows, which is sent whole each time


@contextmanager
def uploading(store: Store, require_ownership: Callable[[], None]) -> Iterator[Store]:
    """Give a store that writes in the background. Leaving the block waits for all its uploads."""
    if not store.remote:
        yield store
        return
    uploads = UploadQueue(store, require_ownership)
    try:
        yield uploads
    except Exception:
        with suppress(Exception):  # A checkpoint from before the error is worth having.
            uploads.wait()
        raise
    else:
        uploads.wait()
    finally:
        uploads.close()


class UploadQueue(ReadOnlyStore):
    """A store that queues its writes for a thread. A read waits for the writes before it.

    Once a job has failed no other is run, since a manifest must never arrive without its files.
    The next call raises that job's error.
    """

    remote = True

    def __init__(self, store: Store, require_ownership: Callable[[], None]) -> None:
        super().__init__(store)
        self._require_ownership = require_ownership
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._changed, self._backlog = threading.Condition(), 0
        self._error: BaseException | None = None
        self._appended: dict[str, bytearray] = {}  # Only the upload thread uses these two.
        self._unsent: set[str] = set()
        threading.Thread(target=self._work, name="uploads", daemon=True).start()

    def write(self, name: str, data: bytes) -> None:
        self._add(partial(self._replace, name, data), len(data))

    def append(self, name: str, data: bytes) -> None:
        self._add(partial(self._extend, name, data), len(data))

    def delete(self, name: str) -> None:
        self.then(lambda store: store.delete(name))

    def then(self, job: Callable[[Store], object]) -> None:
        self._add(self._send_unsent)
        self._add(partial(job, self._store))

    def wait(self, backlog: int = 0) -> None:
        if not backlog:
            self._add(self._send_unsent)
        with self._changed:
            while self._backlog > backlog and not self._error:
                self._changed.wait(1)
        if self._error:
            raise self._error

    def close(self) -> None:
        self._error = self._error or OSError(f"The uploads to {self.root} have ended.")
        self._jobs.put(None)

    def _add(self, job: Callable[[], object], size: int = 0) -> None:
        if self._error:
            raise self._error
        with self._changed:
            self._backlog += size + 1
        self._jobs.put((job, size + 1))

    def _work(self) -> None:
        sent = time.monotonic()
        while not self._error:
            size = 0
            try:
                with suppress(queue.Empty):
                    if (entry := self._jobs.get(timeout=1)) is None:
                        return
                    job, size = entry
                    job()
                    del entry, job  # It may hold a large file.
                if time.monotonic() > sent + APPEND_SECONDS:
                    self._send_unsent()
                    sent = time.monotonic()
            except BaseException as error:
                self._error = error
            with self._changed:
                self._backlog -= size
                self._changed.notify_all()

    def _replace(self, name: str, data: bytes) -> None:
        self._appended.pop(name, None)
        self._unsent.discard(name)
        if "/" not in name:  # Every attempt writes the top-level files, so only the owner may.
            self._require_ownership()
        self._store.write(name, data)

    def _extend(self, name: str, data: bytes) -> None:
        if name not in self._appended:
            self._appended[name] = bytearray()
            with suppress(FileNotFoundError):
                self._appended[name] += self._store.read(name)
        self._appended[name] += data
        self._unsent.add(name)

    def _send_unsent(self) -> None:
        while self._unsent:
            self._require_ownership()
            name = self._unsent.pop()
            self._store.write(name, bytes(self._appended[name]))
