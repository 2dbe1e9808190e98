"""MLflow's copy of a run. Each sync can be repeated after any failure."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from rlplatform.config.base import dotted
from rlplatform.runs.tracking.interface import Snapshot, TrackedRun, numbers
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
ID_TAG = "rlplatform.id"
_TIMES = "seconds", "time/"


def sqlite_uri(path: str) -> str:
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")


class MlflowRun(TrackedRun):
    """One run in MLflow. It remembers what MLflow already has, and sends only the rest."""

    def __init__(self, client: MlflowClient, run: Run) -> None:
        self._client, self.id, self._status = client, run.info.run_id, run.info.status
        self._params, self.tags = dict(run.data.params), dict(run.data.tags)
        self._keys, self._reached = set(run.data.metrics), dict[str, int]()
        self._media: set[str] | None = None
        self.experiment_id = run.info.experiment_id
        self.deleted = run.info.lifecycle_stage == "deleted"

    def send(self, snapshot: Snapshot, status: str | None = None) -> None:
        """A step that is made again takes another time, so times are sent once they are final."""
        summary, status = snapshot.summary, status or STATUS[snapshot.summary["status"]]
        tags = {ID_TAG: summary["id"], "rlplatform.folder": snapshot.run.root}
        tags |= {f"rlplatform.{word}": text for word, text in summary["caveats"].items()}
        if summary["git"]:
            tags["mlflow.source.git.commit"] = summary["git"]["commit"]
        self.send_settings(snapshot.config, tags)
        points = []
        for row in snapshot.rows:
            values, final = numbers(row), snapshot.is_final(row["step"])
            values = {k: x for k, x in values.items() if final or not k.startswith(_TIMES)}
            points.append((row["step"], snapshot.created + row["seconds"], values))
        self.send_points([*points, (summary["step"], time.time(), numbers(snapshot.results))])
        self.send_status(status)
        self._send_media(snapshot.run, final=status != "RUNNING")

    def send_status(self, status: str) -> None:
        if status == self._status:
            return
        if status in ("RUNNING", "SCHEDULED"):
            self._client.update_run(self.id, status=status)
        else:
            self._client.set_terminated(self.id, status)
        self._status = status

    def send_settings(self, config: dict[str, Any], tags: dict[str, str]) -> None:
        settings = _as_params(config)
        new = {key: value for key, value in settings.items() if key not in self._params}
        # A parameter cannot be changed, so a setting's later value is a tag.
        tags = tags | {
            f"current.{key}": value
            for key, value in settings.items()
            if self._params.get(key, value) != value or f"current.{key}" in self.tags
        }
        tags = {key: value for key, value in tags.items() if self.tags.get(key) != value}
        if new or tags:
            self._client.log_batch(
                self.id,
                params=[Param(key, value) for key, value in new.items()],
                tags=[RunTag(key, value) for key, value in tags.items()],
            )
        self._params |= new
        self.tags |= tags

    def send_points(self, rows: list[tuple[int, float, dict[str, float]]]) -> None:
        """Each row is a step, a time and values. MLflow would keep a step twice."""
        while self._keys:
            history = self._client.get_metric_history(self.id, key := self._keys.pop())
            self._reached[key] = max(point.step for point in history)
        points = [
            Metric(key, value, int(1000 * when), step)
            for step, when, values in rows
            for name, value in values.items()
            if step > self._reached.get(key := _legal(name), -1)
        ]
        if points:
            self._client.log_batch(self.id, metrics=points)
        self._reached |= {point.key: point.step for point in points}

    def _send_media(self, run: Store, final: bool) -> None:
        if self._media is None:
            listed = self._client.list_artifacts(self.id, "media")
            self._media = {Path(artifact.path).name for artifact in listed}
        for name in run.names("media"):
            redrawn = final and not name.startswith("step")
            if name not in self._media or redrawn:
                with TemporaryDirectory() as folder:  # MLflow takes only a file on this machine.
                    (copy := Path(folder, name)).write_bytes(run.read(f"media/{name}"))
                    self._client.log_artifact(self.id, str(copy), "media")
                self._media.add(name)


class MlflowStore:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._artifacts: str | None = None
        if uri.startswith("sqlite:"):
            database = Path(uri.removeprefix("sqlite:///"))
            _create_database(database)
            uri = sqlite_uri(str(database))
            self._artifacts = (database.parent / "mlartifacts").as_uri()
        self._client = MlflowClient(uri)

    def find(self, tag: str, value: str, deleted_too: bool = False) -> list[MlflowRun]:
        view = ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY
        experiments = _all_pages(partial(self._client.search_experiments, view))
        everywhere, wanted = (
            [each.experiment_id for each in experiments],
            f"tags.`{tag}` = '{value}'",
        )
        runs = _all_pages(partial(self._client.search_runs, everywhere, wanted, view))
        return [MlflowRun(self._client, run) for run in runs]

    def create(self, experiment_id: str, name: str, tags: dict[str, str]) -> MlflowRun:
        run = self._client.create_run(experiment_id, tags=tags, run_name=name)
        return MlflowRun(self._client, run)

    def experiment_id(self, name: str) -> str:
        """A deleted experiment keeps its name. Restoring it would bring all its runs back too."""
        found, numbers = self._experiment(name), count(2)
        while found.lifecycle_stage == "deleted":
            found = self._experiment(f"{name}-{next(numbers)}")
        if found.name != name:
            log.warning("MLflow's experiment %s is deleted, so this goes in %s.", name, found.name)
        return found.experiment_id

    def _experiment(self, name: str) -> Experiment:
        if known := self._client.get_experiment_by_name(name):
            return known
        try:
            self._client.create_experiment(name, self._artifacts)
        except MlflowException:
            if not self._client.get_experiment_by_name(name):  # Another run may have just made it.
                raise
        return self._experiment(name)


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def _create_database(path: Path) -> None:
    """Create MLflow's tables under a lock. Two processes doing so at once would corrupt them."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            draft = path.with_name(f".{path.name}.new")
            for leftover in (draft, draft.with_name(f"{draft.name}-journal")):
                leftover.unlink(missing_ok=True)
            MlflowClient(sqlite_uri(str(draft))).search_experiments()
            draft.replace(path)


def _as_params(config: dict[str, Any]) -> dict[str, str]:
    return {
        _legal(key): (value if isinstance(value, str) else json.dumps(value))[:6000]
        for key, value in dotted(config).items()
    }


def _legal(name: str) -> str:
    """Make a name that MLflow accepts. It refuses most symbols, and names such as `a/../b`."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:240].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)
