"""Data in an object store, copied once to each machine's cache."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlplatform.core import addresses
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError, brief
from rlplatform.storage import cache
from rlplatform.storage.buckets import Bucket, Unreachable

log = logging.getLogger(__name__)
RETRY_SECONDS = 120
Listing = dict[str, tuple[int, int]]  # each file's size and time, by its path in the copy


def local_copy(location: str) -> Path:
    """Return a local path for `location`. From a bucket, fetch the new and changed files first."""
    if not addresses.is_address(location):
        return Path(location).expanduser()
    source = Bucket(addresses.parse(location))
    home = cache.cache_root() / f"v{cache.FORMAT_VERSION}/downloads" / cache.digest(source.root)
    try:
        wanted = _listing(source)
    except Unreachable as error:
        if not (home / "whole").exists():
            raise
        log.warning("%s The copy from before is used.", error)
        return home / "files" / source.name
    try:
        home.mkdir(parents=True, exist_ok=True)
        with cache.locked(home / "lock"):
            _bring_up_to_date(source, wanted, home)
    except OSError as error:
        raise InputError(f"Cannot copy {source.root} to {home}: {error}") from None
    return home / "files" / source.name


def _listing(source: Bucket) -> Listing:
    found = {f"{source.name}/{name}": stamp for name, stamp in source.files().items()}
    if not found and source.is_file():
        return {source.name: source.stamp()}
    if not found:
        raise InputError(f"There is nothing at {source.root}. Check the bucket and the prefix.")
    if outside := [name for name in found if ".." in name.split("/")]:
        raise InputError(f"{source.root} has a file named {brief(outside[0])}. Rename it.")
    return found


def _bring_up_to_date(source: Bucket, wanted: Listing, home: Path) -> None:
    """Fetch what is missing. A journal lists each finished file, so that a copy can resume."""
    files, journal, drafts = home / "files", home / "journal.jsonl", home / "drafts"
    held: Listing = {}
    for line in journal.read_text().splitlines() if journal.exists() else ():
        if line.endswith("]"):
            name, size, written = json.loads(line)
            if (files / name).is_file() and (files / name).stat().st_size == size:
                held[name] = size, written
    missing = [name for name in wanted if held.get(name) != wanted[name]]
    if missing or held.keys() - wanted.keys():
        (home / "whole").unlink(missing_ok=True)
    for name in held.keys() - wanted.keys():
        (files / name).unlink()
    if missing:
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir()
        needed = sum(wanted[name][0] for name in missing)
        cache.require_free_bytes(needed)
        log.info("Downloading %d file(s), %.3g MB, of %s.", len(missing), needed / 1e6, source.root)
        retrying = source.with_retries(RETRY_SECONDS)

        def fetch(name: str) -> str:
            draft = drafts / cache.digest(name)
            retrying.download(name.partition("/")[2], draft)
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(files / name)
            return name

        with ThreadPoolExecutor(8) as pool, journal.open("a", buffering=1) as notes:
            for name in progress_bar(pool.map(fetch, missing), "Downloading", "file", len(missing)):
                notes.write("\n" + json.dumps([name, *wanted[name]]))
    (home / "whole").touch()
