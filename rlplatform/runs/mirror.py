"""Keeps one MLflow run in step with one run folder: `python -m ...mirror RUN ATTEMPT URI`.

It syncs every few seconds, and once more when it is dismissed or the run is killed. Each sync
sends only what MLflow lacks, so it can be repeated after any failure.
"""

import json
import os
import re
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from rlplatform.runs import attempts
from rlplatform.runs.folder import summarise
from rlplatform.runs.metrics import read_rows
from rlplatform.runs.store import Store
from rlplatform.runs.tracker import FINAL_SYNC_SECONDS, sqlite_uri

PERIOD_SECONDS = 3.0
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_ID_TAG = "rlplatform.id"


class Mirror:
    def __init__(self, run: Store, uri: str) -> None:
        self._run = run
        database = _database(uri)
        self._client = MlflowClient(sqlite_uri(str(database)) if database else uri)
        self._artifacts = (database.parent / "mlartifacts").as_uri() if database else None
        self.mlflow_id = self._find_or_create()
        remote = self._client.get_run(self.mlflow_id)
        self._status = remote.info.status
        self._params = dict(remote.data.params)
        self._tags = dict(remote.data.tags)
        # MLflow keeps both values of a step that is sent twice, as a resumed run would send it.
        self._reached = {
            key: max(point.step for point in self._client.get_metric_history(self.mlflow_id, key))
            for key in remote.data.metrics
        }
        self._media: set[str] | None = None

    def sync(self) -> None:
        summary = summarise(self._run)  # Read first, so that "finished" comes with every row.
        self._send_settings(summary)
        self._send_metrics(summary)
        if (status := _STATUS[summary["status"]]) != self._status:
            if status == "RUNNING":
                self._client.update_run(self.mlflow_id, status=status)
            else:
                self._client.set_terminated(self.mlflow_id, status)
            self._status = status
        self._send_media(final=status != "RUNNING")

    def _find_or_create(self) -> str:
        record = attempts.records(self._run)[-1]
        # By tag, because a process may be killed between making the run and noting its id.
        everywhere = [each.experiment_id for each in self._client.search_experiments()]
        query = f"tags.`{_ID_TAG}` = '{record['run_id']}'"
        if found := self._client.search_runs(everywhere, query, max_results=1):
            return found[0].info.run_id
        name = record["config"]["tracking"]["experiment"]
        try:
            self._client.create_experiment(name, self._artifacts)
        except MlflowException as error:
            if self._client.get_experiment_by_name(name) is None:
                raise error
        experiment = self._client.get_experiment_by_name(name)
        assert experiment
        created = self._client.create_run(
            experiment.experiment_id,
            tags={_ID_TAG: record["run_id"]},
            run_name=record["config"]["name"],
        )
        return created.info.run_id

    def _send_settings(self, summary: dict[str, Any]) -> None:
        config = attempts.records(self._run)[-1]["config"]
        settings = _flatten(config | {"parameters": summary["parameters"]})
        new = {key: value for key, value in settings.items() if key not in self._params}
        # A parameter cannot be changed, so a setting's later value is a tag.
        tags = {
            f"current.{key}": value
            for key, value in settings.items()
            if self._params.get(key, value) != value or f"current.{key}" in self._tags
        }
        tags["rlplatform.folder"] = self._run.root
        tags |= {f"rlplatform.{word}": text for word, text in summary["caveats"].items()}
        if summary["git"]:
            tags["mlflow.source.git.commit"] = summary["git"]["commit"]
        tags = {key: value for key, value in tags.items() if self._tags.get(key) != value}
        if new or tags:
            self._client.log_batch(
                self.mlflow_id,
                params=[Param(key, value) for key, value in new.items()],
                tags=[RunTag(key, value) for key, value in tags.items()],
            )
        self._params |= new
        self._tags |= tags

    def _send_metrics(self, summary: dict[str, Any]) -> None:
        created = datetime.fromisoformat(summary["created"]).timestamp()
        points = []
        for row in read_rows(self._run):
            milliseconds = int(1000 * (created + row["seconds"]))
            for name, value in row.items():
                key = _legal(name)
                is_number = name != "step" and isinstance(value, int | float)
                if is_number and row["step"] > self._reached.get(key, -1):
                    points.append(Metric(key, value, milliseconds, row["step"]))
        for name, value in attempts.records(self._run)[-1].get("test", {}).items():
            if value is not None and summary["step"] > self._reached.get(_legal(name), -1):
                points.append(Metric(_legal(name), value, int(1000 * time.time()), summary["step"]))
        if points:
            self._client.log_batch(self.mlflow_id, metrics=points)
        self._reached |= {point.key: point.step for point in points}

    def _send_media(self, final: bool) -> None:
        if self._media is None:
            listed = self._client.list_artifacts(self.mlflow_id, "media")
            self._media = {Path(artifact.path).name for artifact in listed}
        for name in self._run.names("media"):
            redrawn = final and not name.startswith("step")
            if name not in self._media or redrawn:
                self._client.log_artifact(self.mlflow_id, self._run.path(f"media/{name}"), "media")
                self._media.add(name)


def _database(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:") else None


def _create_database(path: Path | None) -> None:
    """Processes that create MLflow's tables together leave them broken for good."""
    if path is None or path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            draft = path.with_name(f".{path.name}.new")
            for leftover in (draft, draft.with_name(f"{draft.name}-journal")):
                leftover.unlink(missing_ok=True)
            MlflowClient(sqlite_uri(str(draft))).search_experiments()
            draft.replace(path)


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            flat[_legal(prefix + key)] = text[:6000]
    return flat


def _legal(name: str) -> str:
    """A name that MLflow accepts: it has few characters, and must not look like an odd path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:240].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


def main(folder: str, attempt: str, uri: str) -> int:
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # MLflow prints links there.

    def tell(**message: str) -> None:
        with suppress(BrokenPipeError):
            messages.write(json.dumps(message) + "\n")

    def wait_for_close() -> None:
        select.select([sys.stdin], [], [])
        closed.set()
        signal.alarm(FINAL_SYNC_SECONDS)  # The parent may be dead, and the server may hang.

    closed = threading.Event()
    threading.Thread(target=wait_for_close, daemon=True).start()
    run, mirror, healthy = Store.open(folder), None, True
    while True:
        final, began = closed.is_set(), time.monotonic()
        try:
            _create_database(_database(uri))
            if not attempts.is_owner(run, attempt):
                return 0  # A later attempt has its own mirror, and two would send things twice.
            if final and summarise(run)["status"] == "running":
                time.sleep(0.5)  # It was killed, and takes a moment to go.
            if mirror is None:
                mirror = Mirror(run, uri)
                tell(mlflow_id=mirror.mlflow_id)
            mirror.sync()
            healthy = True
        except Exception as error:
            if healthy:
                reason = " ".join(str(error).split())[:200]
                tell(warning=f"MLflow at {uri} is not taking updates. The run goes on. {reason}")
            mirror, healthy = None, False  # Ask again what it has: a batch may have half landed.
        if final:
            return 0 if healthy else 1
        closed.wait(max(PERIOD_SECONDS, 10 * (time.monotonic() - began)) if healthy else 10)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Tearing MLflow down takes a second, and saves nothing.
