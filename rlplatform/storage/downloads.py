"""Data in an object store, copied once to each machine's cache."""

import fnmatch
import json
import logging
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rlplatform.core import addresses
from rlplatform.core.console import progress_bar
from rlplatform.core.errors import InputError, brief
from rlplatform.storage import cache, eviction
from rlplatform.storage.buckets import Bucket, Unreachable

log = logging.getLogger(__name__)
RETRY_SECONDS = 120
Listing = dict[str, tuple[int, int]]  # each file's size and time, by its path in the copy


def local_copy(location: str, only: Sequence[str] = ("*",), without: Sequence[str] = ()) -> Path:
    """Return a local path for `location`. From a bucket, fetch the new and changed files first.

    Of a folder, it fetches the files that match a pattern in `only` and none in `without`.
    """
    if not addresses.is_address(location):
        return Path(location).expanduser()
    source = Bucket(addresses.parse(location))
    home = eviction.entries_folder() / "downloads" / cache.digest(source.root)
    with eviction.holding():
        eviction.hold(home)
        try:
            listing = _listing(source)
        except Unreachable as error:
            if not _has_copy(home, only, without):
                raise
            log.warning("%s The copy from before is used.", error)
            return home / "files" / source.name
        try:
            with cache.locked(home / "lock"):
                _bring_up_to_date(source, listing, _chosen(listing, only, without), home)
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


def _chosen(listing: Listing, only: Sequence[str], without: Sequence[str]) -> Listing:
    taken, left = (
        re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
        for patterns in (only, without)
    )
    return {
        name: stamp
        for name, stamp in listing.items()
        if not (inner := name.partition("/")[2]) or (taken.match(inner) and not left.match(inner))
    }


def _held(home: Path) -> Listing:
    """A journal lists each finished file, so that a copy can resume."""
    files, journal, held = home / "files", home / "journal.jsonl", {}
    for line in journal.read_text().splitlines() if journal.exists() else ():
        if line.endswith("]"):
            name, size, written = json.loads(line)
            if (files / name).is_file() and (files / name).stat().st_size == size:
                held[name] = size, written
    return held


def _has_copy(home: Path, only: Sequence[str], without: Sequence[str]) -> bool:
    """Whether the chosen files are here, as they were when the bucket was last listed."""
    with suppress(OSError, ValueError):
        listing = json.loads((home / "listing.json").read_bytes())
        return _chosen(listing, only, without).keys() <= _held(home).keys()
    return (home / "whole").exists()  # Release 0.1.0 kept no listing, and marked a whole copy.


def _bring_up_to_date(source: Bucket, listing: Listing, wanted: Listing, home: Path) -> None:
    files, journal, drafts = home / "files", home / "journal.jsonl", home / "drafts"
    held = _held(home)
    for name in held:
        if held[name] != listing.get(name):
            (files / name).unlink()
    (home / "whole").unlink(missing_ok=True)
    (home / "listing.json").write_text(json.dumps(listing))
    record = {"format_version": eviction.FORMAT_VERSION, "about": f"a copy of {source.root}"}
    (home / "entry.json").write_text(json.dumps(record))
    missing = [name for name in wanted if held.get(name) != wanted[name]]
    if missing:
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir()
        needed = sum(wanted[name][0] for name in missing)
        eviction.require_free_bytes(needed)
        eviction.make_room(needed)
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
