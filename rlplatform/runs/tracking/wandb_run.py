"""A run's copy in Weights & Biases, which cannot take a row back, and so gets only final ones."""

import os
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import wandb

from rlplatform.runs import attempts, sweep
from rlplatform.runs.checkpoint import checksum
from rlplatform.runs.tracking.interface import (
    Snapshot,
    TrackedRun,
    numbers,
    skipping_if_damaged,
    step_and_name,
)
from rlplatform.storage.store import Store

# The mirror's own process, machine and output say nothing about the run.
_SETTINGS: dict[str, Any] = {"silent": True, "console": "off", "init_timeout": 20, "symlink": False}
_SETTINGS |= dict.fromkeys(
    ("disable_code", "disable_git", "x_disable_meta", "x_disable_stats"), True
)
_SETTINGS |= {"x_disable_machine_info": True, "x_save_requirements": False}
_KINDS = {".mp4": partial(wandb.Video, format="mp4"), ".png": wandb.Image}


class WandbRun(TrackedRun):
    def __init__(self, project: str, run: Store) -> None:
        """`project` may begin with `ENTITY/`. A copy of a run under another name is another run."""
        entity, _, project = project.rpartition("/")
        self.id = (
            f"{attempts.records(run)[-1]['run_id'][:16]}-{checksum(os.fsencode(run.name))[:8]}"
        )
        home = Path(os.environ.get("WANDB_DIR") or ("." if run.remote else run.root))
        # Offline, W&B cannot continue a run, so the whole of it is written again.
        for earlier in home.glob(f"wandb/offline-run-*-{self.id}"):
            shutil.rmtree(earlier)
        self._run = wandb.init(
            entity or None,
            project,
            dir=home,
            id=self.id,
            name=run.name,
            group=run.parent.name if sweep.is_sweep(run.parent) else None,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS),
        )
        self._next_step, self._failed = self._run.step, False
        self._config: dict[str, Any] = {}
        self._media: set[str] = set()
        self._summary: dict[str, Any] = {}
        self._files = TemporaryDirectory()

    def send(self, snapshot: Snapshot) -> None:
        summary, rows = snapshot.summary, snapshot.rows
        if snapshot.config != self._config:
            self._run.config.update(snapshot.config, allow_val_change=True)
            self._config = snapshot.config
        for row in rows:
            if row["step"] >= self._next_step and snapshot.is_final(row["step"]):
                media = self._new_media(snapshot, row["step"])
                self._run.log(numbers(row) | media, step=row["step"], commit=True)
                self._next_step = row["step"] + 1

        # The summary may be overwritten, so it can show the newest row before that is final.
        shown: dict[str, Any] = {**numbers(rows[-1] if rows else {}), **snapshot.results}
        shown |= {f"rlplatform/{key}": summary[key] for key in ("id", "status", "caveats")}
        if summary["status"] != "running":  # Some plots are drawn after the last row.
            shown |= self._new_media(snapshot, summary["step"]) | self._new_media(snapshot, None)
        if changed := {key: x for key, x in shown.items() if self._summary.get(key) != x}:
            self._run.summary.update(changed)
        self._summary, self._failed = shown, summary["status"] == "failed"

    def close(self) -> None:
        self._run.finish(exit_code=int(self._failed))
        self._files.cleanup()

    def _new_media(self, snapshot: Snapshot, step: int | None) -> dict[str, Any]:
        found = {}
        for file in sorted(set(snapshot.media) - self._media):
            at, name = step_and_name(file)
            if at == step and (kind := _KINDS.get(Path(name).suffix)):
                copy = Path(self._files.name, file)  # W&B takes only a file on this machine.
                copy.write_bytes(snapshot.run.read(f"media/{file}"))
                self._media.add(file)
                with skipping_if_damaged(file):
                    found[f"media/{Path(name).stem}"] = kind(str(copy))
        return found
