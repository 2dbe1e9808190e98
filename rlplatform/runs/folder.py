"""A run's folder as a whole: opening it, summarising it as `run.json`, and copying into it."""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Any

from rlplatform.config.base import Config, flatten
from rlplatform.config.settings import validate
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.runs import attempts, checkpoint_manager, sweep
from rlplatform.runs.checkpoint import FORMAT_VERSION, check_version, read_checked
from rlplatform.storage.store import Store

_OF_ONE_ATTEMPT = ("id", "status", "started", "ended", "process", "error", "test", "renews")


@dataclass(frozen=True)
class Result:
    """A run's status and metrics. It can be passed wherever a run's folder is expected."""

    run: str
    status: str
    step: int
    resumed_from: int | None
    metrics: dict[str, float | None]
    caveats: dict[str, str] = field(default_factory=dict)

    def __fspath__(self) -> str:
        return self.run


def open_run(location: str | os.PathLike[str]) -> Store:
    """The folder of an existing run, given as a path or as a name in `./runs`."""
    run, default = Store.open(location), Store.open("runs")
    if read_attempts(run):
        return run
    if "/" not in (name := os.fspath(location)) and read_attempts(default / name):
        return default / name
    for each in (run, default / name) if "/" not in name else (run,):
        if record := sweep.read(each):
            best = f", such as its best, {record['best']['run']}" if record["best"] else ""
            raise InputError(
                f"{each.root} is a sweep. Give one of its trials{best}. To continue the sweep, "
                "repeat its `rlplatform tune` command."
            )
    near = (run.parent, default)
    alike = (store / n for store in near for n in get_close_matches(run.name, store.names(), n=10))
    hint = next((f" Did you mean {each.root}?" for each in alike if each.exists("attempts")), "")
    raise InputError(
        f"There is no run in {run.root}.{hint} Give a run's folder: `rlplatform ls` lists them."
    )


def read_attempts(run: Store) -> list[attempts.Record]:
    """The records of a run's attempts, oldest first. A folder that is not a run has none."""
    check_version(run.read_json("run.json") or {}, run.path("run.json"))
    records = attempts.records(run)
    if not records and checkpoint_manager.names(run):
        raise InputError(
            f"The files in {run.path('attempts')} are missing or damaged, so the run's settings "
            "are unknown. Restore them from a copy."
        )
    # Continuing one of two runs that share a folder would delete the other's checkpoints.
    others = [record["id"] for record in records if record["run_id"] != records[-1]["run_id"]]
    if others and any(name.startswith(tuple(others)) for name in checkpoint_manager.names(run)):
        raise InputError(
            f"{run.root} holds two different runs, as after copying one over another of the same "
            "name. From each of its subfolders, move the names that start with "
            f"{', '.join(others)} to the same subfolder of a new run folder."
        )
    return records


def stored_config(run: Store, record: attempts.Record | None = None) -> Config:
    """The config of an attempt (the latest, by default), pointed at where the folder is now."""
    tree = (record or read_attempts(run)[-1])["config"]
    model = registry.config_class(tree["experiment"])
    return validate(model, flatten(model, tree) | location_of(run))


def location_of(run: Store) -> dict[str, str]:
    return {"storage": run.parent.root, "name": run.name}


def summarise(run: Store) -> dict[str, Any]:
    """The content of `run.json`, from the attempts and the newest manifest."""
    records = read_attempts(run)
    record = records[-1]
    newest = next(checkpoint_manager.readable(run), None)
    manifest = newest.manifest if newest else {}
    best = manifest.get("best") or {}
    dead = record["status"] == "running" and not attempts.is_live(run, record)
    notes = {name: run.read_json(f"tracking/{name}") or {} for name in run.names("tracking")}
    ids = {name.removesuffix(".json"): note.get("id") for name, note in notes.items()}
    return {
        "format_version": FORMAT_VERSION,
        "id": record["run_id"],
        "experiment": record["config"]["experiment"],
        "status": "stopped" if dead else record["status"],
        "error": record.get("error"),
        "created": datetime.fromtimestamp(records[0]["started"], UTC).isoformat("T", "seconds"),
        "attempt": record["id"],
        "step": manifest.get("step", 0),
        "steps": record.get("budget", record["config"]["steps"]),
        "metric": record["metric"],
        "best_step": best.get("step"),
        "metrics": best.get("metrics", {}) | record.get("test", {}),
        "caveats": record.get("caveats", {}),
        "data_fingerprint": record.get("data_fingerprint"),
        "parameters": record.get("parameters", {}),
        "changes": [change for each in records for change in each["changes"]],
        "threads": record["config"]["threads"],
        "workers": record["config"]["workers"],
        "versions": record["versions"],
        "git": record["git"],
        "mlflow_id": ids.get("mlflow", record.get("mlflow_id")),  # Older runs have it there.
        "wandb_id": ids.get("wandb"),
    }


def refresh_summary(run: Store) -> dict[str, Any]:
    summary = summarise(run)
    if run.read_json("run.json") != summary:
        run.write_json("run.json", summary)
    return summary


def adopt(run: Store, donor: Store) -> None:
    """For PBT: continue `run` from the donor's last checkpoint. It keeps its metrics and best."""
    theirs, ours = (checkpoint_manager.require(checkpoint_manager.last(x), x) for x in (donor, run))
    fields = {k: x for k, x in attempts.records(run)[-1].items() if k not in _OF_ONE_ATTEMPT}
    change = {"step": theirs.step, "key": "checkpoint", "from": None, "to": donor.name}
    attempt = attempts.Attempt(run, attempts.ids(run), fields | {"changes": [change]})
    try:
        keep = fields["config"]["keep_checkpoints"]
        writer = checkpoint_manager.CheckpointWriter(run, attempt.id, ours, keep)
        copy = writer.begin(theirs.step)
        for path, expected in theirs.manifest["files"].items():
            # Shards keep their names, which the saved state refers to.
            here = path.replace(f"checkpoints/{theirs.name}/", f"checkpoints/{copy.name}/")
            run.write(here, read_checked(donor, path, expected))
            copy.manifest["files"][here] = expected
        position = theirs.manifest["position"] | {"seconds": ours.manifest["position"]["seconds"]}
        kept = {key: ours.manifest[key] for key in ("best", "metrics")}
        writer.commit(copy, kept | {"position": position})
    finally:
        attempt.end("stopped", step=theirs.step)
    refresh_summary(run)
