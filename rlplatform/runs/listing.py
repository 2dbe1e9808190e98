"""The runs in a storage folder, for `rlplatform ls`."""

from datetime import datetime
from typing import Any

from rlplatform.console import number, table
from rlplatform.errors import InputError
from rlplatform.runs.folder import read_attempts, summarise
from rlplatform.runs.store import Store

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
    runs = []
    for name in storage.names():
        entry = dict.fromkeys(_FIELDS) | {"name": name, "run": storage.path(name)}
        try:
            if read_attempts(storage / name):
                summary = summarise(storage / name)
                runs.append(entry | {key: summary[key] for key in _FIELDS})
        except (InputError, OSError) as error:
            runs.append(entry | {"error": str(error)})
    return sorted(runs, key=lambda run: run["created"] or "")


def as_table(runs: list[dict[str, Any]]) -> str:
    return table([["NAME", "EXPERIMENT", "STATUS", "STEP", "STARTED", "BEST"], *map(_row, runs)])


def _row(run: dict[str, Any]) -> list[str]:
    if run["status"] is None:
        return [run["name"], "", "unreadable", "", "", run["error"]]
    metric = run["metric"]["name"]
    return [
        run["name"],
        run["experiment"] + "".join(f" ({word})" for word in run["caveats"]),
        run["status"],
        f"{run['step']}/{run['steps']}",
        datetime.fromisoformat(run["created"]).astimezone().strftime("%Y-%m-%d %H:%M"),
        f"{metric} {number(run['metrics'][metric])}" if metric in run["metrics"] else "",
    ]
