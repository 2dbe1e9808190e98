"""Finding a run's last and best checkpoints, adding new ones, and deleting old ones."""

import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from rlplatform.core.errors import InputError
from rlplatform.runs.attempts import require_ownership
from rlplatform.runs.checkpoint import FORMAT_VERSION, Damaged, StoredCheckpoint, verify
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
_NAME = re.compile(r"(\d+)-([0-9a-f]+)-(\d+)-step\d+")  # attempt, its suffix, serial, step


def names(run: Store) -> list[str]:
    """Checkpoints' folders, newest first. A later attempt outranks all of an earlier one."""
    return sorted(filter(_NAME.fullmatch, run.names("checkpoints")), key=_order, reverse=True)


def readable(run: Store) -> Iterator[StoredCheckpoint]:
    """The checkpoints whose manifest is intact, newest first."""
    for name in names(run):
        try:
            yield StoredCheckpoint.open(run, name)
        except Damaged:
            continue


def last(run: Store, *, shards: bool = True) -> StoredCheckpoint | None:
    """The newest intact checkpoint, or None if none was ever completed."""
    problems = []
    for name in names(run):
        if not run.exists(f"checkpoints/{name}/manifest.json"):
            log.warning("Checkpoint %s has no manifest, so it is passed over.", name)
            continue
        try:
            checkpoint = StoredCheckpoint.open(run, name)
            verify(checkpoint, shards=shards)
        except Damaged as problem:
            log.warning("Checkpoint %s is damaged, so an older one is tried: %s.", name, problem)
            problems.append(problem)
        else:
            return checkpoint
    if problems:
        raise InputError(
            f"Every checkpoint of {run.root} is damaged: {problems[0]}. Restore the folder from a "
            "copy, or start again under another name."
        )
    return None


def best(run: Store) -> StoredCheckpoint:
    """The best checkpoint. If that is damaged, the best before it, and failing that the last."""
    records = (checkpoint.manifest["best"] for checkpoint in readable(run))
    for name in dict.fromkeys(record["checkpoint"] for record in records if record):
        try:
            checkpoint = StoredCheckpoint.open(run, name)
            verify(checkpoint, shards=False)
        except Damaged as problem:
            log.warning("The best checkpoint is damaged, so another is used: %s.", problem)
        else:
            return checkpoint
    return require(last(run, shards=False), run)


def require(checkpoint: StoredCheckpoint | None, run: Store) -> StoredCheckpoint:
    if checkpoint is None:
        raise InputError(f"{run.root} has no checkpoint yet. Train it with `rlplatform resume`.")
    return checkpoint


class CheckpointWriter:
    """Adds one attempt's checkpoints after `previous`, and removes those no longer needed."""

    def __init__(
        self, run: Store, attempt: str, previous: StoredCheckpoint | None, keep: int
    ) -> None:
        self._run, self._attempt, self._keep = run, attempt, keep
        self._previous, self._serial = previous, 0

    def begin(self, step: int) -> StoredCheckpoint:
        self._serial += 1
        name = f"{self._attempt}-{self._serial:04d}-step{step}"
        manifest = {"format_version": FORMAT_VERSION, "step": step, "files": {}}
        checkpoint = StoredCheckpoint(self._run, name, manifest)
        if self._previous:
            checkpoint.earlier = self._previous.manifest["files"]
        return checkpoint

    def commit(self, checkpoint: StoredCheckpoint, fields: dict[str, Any]) -> None:
        before = self._previous.manifest["recent"] if self._previous else []
        checkpoint.manifest |= fields | {"recent": [checkpoint.name, *before][: self._keep]}
        self._previous = checkpoint
        self._run.then(partial(self._publish, checkpoint))

    def _publish(self, checkpoint: StoredCheckpoint, run: Store) -> None:
        require_ownership(run, self._attempt)
        checkpoint.write_manifest(run)
        unneeded = _unneeded(run, checkpoint)
        # Whoever claims the run after this check starts from this checkpoint. So however long
        # this process is held up from here on, it deletes nothing that the other needs.
        require_ownership(run, self._attempt)
        for path in unneeded:
            run.delete(path)


def _unneeded(run: Store, newest: StoredCheckpoint) -> list[str]:
    manifests = {checkpoint.name: checkpoint.manifest for checkpoint in readable(run)}
    manifests[newest.name] = newest.manifest
    kept = set(newest.manifest["recent"]) & set(manifests)
    # A run that falls back to an older checkpoint needs what was the best at that time.
    kept |= {manifests[name]["best"]["checkpoint"] for name in kept if manifests[name]["best"]}
    needed = {path for name in kept & set(manifests) for path in manifests[name]["files"]}
    paths = []
    for name in names(run):
        if name not in kept and _order(name) < _order(newest.name):
            paths += [f"checkpoints/{name}/manifest.json", f"checkpoints/{name}"]
    for name in run.names("replay"):
        older = _NAME.match(name) and _order(name) < _order(newest.name)
        if older and f"replay/{name}" not in needed:
            paths.append(f"replay/{name}")
    return paths


def discard_unfinished(run: Store, attempt: str) -> None:
    """Delete the files of any checkpoint that this attempt could not complete."""
    for name in names(run):
        if name.startswith(f"{attempt}-") and not run.exists(f"checkpoints/{name}/manifest.json"):
            run.delete(f"checkpoints/{name}")
            for shard in run.names("replay"):
                if shard.startswith(f"{name}-"):
                    run.delete(f"replay/{shard}")


def _order(name: str) -> tuple[int, str, int]:
    match = _NAME.match(name)
    assert match
    return int(match[1]), match[2], int(match[3])
