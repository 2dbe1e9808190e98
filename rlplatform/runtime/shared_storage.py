"""Finding out whether the other nodes of a cluster see the folders that this one does."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from rlplatform.config.base import Config, every_setting, is_path
from rlplatform.core.errors import InputError
from rlplatform.runtime.cluster import alive_nodes, on_node
from rlplatform.runtime.worker_environment import is_uploaded
from rlplatform.storage.store import Store

PROBE_SECONDS = 120


def refuse_unshared(storage: Store, readers: Sequence[Config]) -> None:
    """`readers` are the configs whose data will be opened on other nodes too."""
    others = alive_nodes().keys() - {ray.get_runtime_context().get_node_id()}
    files = {key: path for config in readers for key, path in _inputs(config).items()}
    if not others or (storage.remote and not files):
        return
    marker = None
    if not storage.remote:  # Another node may have a different folder of the same name.
        nearest = next(p for p in [Path(storage.root), *Path(storage.root).parents] if p.exists())
        (marker := nearest / f".probe-{secrets.token_hex(8)}").touch()
        files = {"storage": str(marker)} | files
    try:
        probe: Any = ray.remote(num_cpus=0, max_retries=0)(
            lambda: [key for key, file in files.items() if not Path(file).exists()]
        )
        for answer in [probe.options(scheduling_strategy=on_node(n)).remote() for n in others]:
            with suppress(RayError):  # A node that has just died can be ignored.
                for key in ray.get(answer, timeout=PROBE_SECONDS):
                    raise unshared(key, storage.root if key == "storage" else files[key])
    finally:
        if marker:
            marker.unlink(missing_ok=True)


def unshared(key: str, path: str) -> InputError:
    upload = "" if key == "storage" else " A small one can also go with the job's --working-dir."
    return InputError(
        f"{key} is {path}, which another node of the cluster cannot see. Use s3://BUCKET/PREFIX, "
        f"gs://BUCKET/PREFIX, or a folder that every node mounts.{upload}"
    )


def _inputs(config: Config) -> dict[str, str]:
    paths = {key: value for key, (field, value) in every_setting(config).items() if is_path(field)}
    return {
        key: path
        for key, path in paths.items()
        if key not in ("storage", "env.record") and isinstance(path, str) and "://" not in path
        if not is_uploaded(path) and Path(path).exists()
    }
