"""The runs and sweeps in a storage folder, for `rlplatform ls`."""

from collections import Counter
from datetime import datetime
from typing import Any

from rlplatform.core.console import number, table
from rlplatform.core.errors import InputError
from rlplatform.runs import sweep
from rlplatform.runs.folder import read_attempts, summarise
from rlplatform.storage.store import Store

_FIELDS = (
    "experiment",
    "status",
    "created",
    "step",
    "steps",
    "metric",
    "metrics",
    "caveats",
    "error",
)


def list_runs(location: str) -> list[dict[str, Any]]:
    """Oldest first. A run that cannot be read is listed with the reason."""
    storage = Store.open(location)
    if location != "runs" and not storage.exists():
        raise InputError(f"There is no folder {storage.root}. Give the one that holds the runs.")
    if storage.exists("attempts") and read_attempts(storage):
        raise InputError(f"{storage.root} is a run. Give the folder that holds it.")
    runs = []
    for name in storage.names():
        entry = dict.fromkeys(_FIELDS) | {"name": name, "run": storage.path(name)}
        try:
            if read_attempts(storage / name):
                summary = summarise(storage / name)
                runs.append(entry | {key: summary[key] for key in _FIELDS})
            elif record := sweep.read(storage / name):
                runs.append(entry | _sweep_summary(record))
        except (InputError, OSError) as error:
            runs.append(entry | {"error": str(error)})
    return sorted(runs, key=lambda run: run["created"] or "")


def _sweep_summary(record: dict[str, Any]) -> dict[str, Any]:
    definition, best = record["definition"], record["best"]
    metric = {key: definition["config"]["metric"][key] for key in ("name", "mode")}
    score = best and (best["score"] if best["unbiased_score"] is None else best["unbiased_score"])
    return {key: record[key] for key in ("status", "created", "caveats")} | {
        "experiment": definition["base"]["experiment"],
        "trials": dict(Counter(trial["status"] for trial in record["trials"])),
        "metric": metric,
        "metrics": {metric["name"]: score} if best else {},
    }


def as_table(runs: list[dict[str, Any]]) -> str:
    return table([["NAME", "EXPERIMENT", "STATUS", "STEP", "STARTED", "BEST"], *map(_row, runs)])


def _row(run: dict[str, Any]) -> list[str]:
    if run["status"] is None:
        return [run["name"], "", "unreadable", "", "", run["error"]]
    metric, trials = run["metric"]["name"], run.get("trials")
    progress = f"{run['step']}/{run['steps']}"
    if trials is not None:
        progress = f"sweep, {trials.get('finished', 0)}/{sum(trials.values())} trials"
    return [
        run["name"],
        run["experiment"] + "".join(f" ({word})" for word in run["caveats"]),
        run["status"],
        progress,
        datetime.fromisoformat(run["created"]).astimezone().strftime("%Y-%m-%d %H:%M"),
        f"{metric} {number(run['metrics'][metric])}" if metric in run["metrics"] else "",
    ]
