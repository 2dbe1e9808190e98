"""The check that runs and the cache can be written. It leaves nothing behind."""

import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlplatform.core.errors import Failure, InputError, first_line
from rlplatform.doctor.finding import Finding
from rlplatform.storage.cache import cache_root
from rlplatform.storage.store import Store

LITTLE = 2e9  # bytes


def storage(location: str) -> Iterator[Finding]:
    yield _probe(location, "Runs", "Give runs another `storage`.")
    yield _probe(str(cache_root()), "Decoded datasets", "Set RLPLATFORM_CACHE to another folder.")


def _probe(location: str, what: str, remedy: str) -> Finding:
    name, data = f".probe-{secrets.token_hex(8)}", secrets.token_bytes(1024)
    try:
        store = nearest = Store.open(location)
    except InputError as error:
        return Finding("problem", str(error))
    try:
        while not (nearest.remote or Path(nearest.root).exists()):
            nearest = nearest.parent
        nearest.write(name, data)
        try:
            if nearest.read(name) != data:
                raise OSError("A file came back changed.")
        finally:
            nearest.delete(name)
    except (InputError, Failure, OSError) as error:
        message = f"{what} cannot be written to {store.root}: {first_line(error, 500)}"
        return Finding("problem", message, remedy)
    message = f"{what} can be written to {store.root}"
    if store.remote:
        return Finding("ok", f"{message}.")
    free = shutil.disk_usage(nearest.root).free
    if free < LITTLE:
        return Finding("note", f"{message}, but only {free / 1e9:.1f} GB are free there.", remedy)
    return Finding("ok", f"{message}, where {free / 1e9:.0f} GB are free.")
