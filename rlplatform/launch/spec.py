"""From a request to a checked `RunSpec`: naming a new run, or continuing an existing one."""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from rlplatform.config.base import Config
from rlplatform.config.settings import Settings, read_layer, validate
from rlplatform.config.text import read_file
from rlplatform.core.errors import InputError
from rlplatform.experiment import changes, registry
from rlplatform.experiment.interface import Checkpoint, Experiment, Setup, StartInfo
from rlplatform.experiment.request import Request
from rlplatform.runs import attempts, checkpoint_manager, folder
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.tracking.trackers import require_clients
from rlplatform.storage.store import Store


@dataclass(frozen=True)
class RunSpec:
    """A checked config, and the folder that it will train in."""

    config: Config
    run: Store
    known_attempts: list[str]  # the attempts that the folder had when this was made
    previous: attempts.Record | None  # the attempt that this one continues
    origin: dict[str, Any]  # the preset, and the keys that the user set
    imported: Checkpoint | None = None  # what `init_from` holds, if that is another program's file


def spec_for_run(request: Request) -> RunSpec:
    config = request.config
    storage = Store.open(config.storage)
    if config.name is None:
        label = (request.preset or config.experiment).rpartition(":")[2]
        name = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        config = config.model_copy(update={"name": name})
    run = storage / str(config.name)
    origin = {"preset": request.preset, "given": request.given}
    known, records = attempts.ids(run), folder.read_attempts(run)
    if not records:
        if set(run.names()) - {"attempts"} or run.is_file():
            raise InputError(f"{run.root} exists and is not a run. Use another name or storage.")
        return RunSpec(_with_location(config, run), run, known, None, origin)
    previous = records[-1]
    if (before := previous["config"]["experiment"]) != config.experiment:
        if _has_trained(run, records):
            raise InputError(
                f"Run {config.name} would become another experiment: experiment was {before!r} "
                f"and is now {config.experiment!r}. Use another name."
            )
        return RunSpec(_with_location(config, run), run, known, None, origin)
    stored = folder.stored_config(run, previous)
    config = changes.continued(request, stored, **previous["origin"])
    return _continuing(_with_location(config, run), stored, run, known, records, origin)


def spec_for_resume(location: str | os.PathLike[str], overrides: Mapping[str, Any]) -> RunSpec:
    run = folder.open_run(location)
    known, records = attempts.ids(run), folder.read_attempts(run)
    stored = folder.stored_config(run, records[-1])
    config = stored
    if run.exists("config.yaml"):  # Users edit it, and expect that to count.
        path = run.path("config.yaml")
        try:
            edited = _read_config(run, type(stored))
            config = validate(type(stored), changes.settings_of(stored) | edited)
        except InputError as error:
            raise InputError(f"{error}\nMend {path}, or delete it to go on as before.") from None
    config = changes.overridden(_with_location(config, run), overrides)
    return _continuing(config, stored, run, known, records, records[-1]["origin"])


def prepare(
    spec: RunSpec, purpose: Literal["check", "train"], start: StoredCheckpoint | None
) -> AbstractContextManager[Setup]:
    """Check the storage and the device, and open the inputs. Nothing is started or written."""
    from rlplatform.core.devices import choose_device
    from rlplatform.runtime.capacity import refuse_too_much
    from rlplatform.runtime.session import starts_its_own

    config = spec.config
    if {"runtime_resources", "working_dir_files"} <= set(Path(config.storage).parts):
        raise InputError(
            f"storage is {config.storage}, inside Ray's temporary copy of the working directory, "
            "where the run would be lost. Give a bucket, as in storage=s3://BUCKET/runs, or an "
            "absolute path, as in storage=/data/runs."
        )
    _refuse_unwritable(spec.run)
    require_clients(config.tracking)
    if purpose == "check" and config.device == "cuda" and not starts_its_own():
        config = config.model_copy(update={"device": "auto"})  # The GPU may be another node's.
    choose_device(config.device)
    refuse_too_much(config)
    return open_inputs(config, purpose, start, imported=spec.imported)


def open_inputs(
    config: Config,
    purpose: Literal["check", "train"],
    start: StoredCheckpoint | None,
    handed_over: Any = None,
    imported: Checkpoint | None = None,
) -> AbstractContextManager[Setup]:
    """The part of `prepare` that a learner on another node does again, for its own cache."""
    weights = start or imported or initial_weights(config)
    return registry.experiment_class(config.experiment).open_inputs(
        config, StartInfo(purpose, weights, start is not None, handed_over)
    )


def initial_weights(config: Config) -> StoredCheckpoint | None:
    """The best checkpoint of the run that `init_from` names."""
    if not config.init_from:
        return None
    if registry.experiment_class(config.experiment).load_weights is Experiment.load_weights:
        raise InputError(f"init_from needs {config.experiment} to define load_weights.")
    if config.init_from.endswith(".pt"):
        raise InputError(
            f"init_from is the file {config.init_from}. Use `rlplatform import` for it."
        )
    try:
        source = folder.open_run(config.init_from)
        weights = checkpoint_manager.best(source)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    if (other := folder.summarise(source)["experiment"]) != config.experiment:
        raise InputError(f"init_from is a run of {other}. Give one of {config.experiment}.")
    return weights


def _refuse_unwritable(run: Store) -> None:
    if run.remote:  # The only way to test a bucket is to write to it.
        run.parent.write(probe := f".probe-{secrets.token_hex(8)}", b"")
        run.parent.delete(probe)
        return
    nearest = next(p for p in [Path(run.root), *Path(run.root).parents] if p.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"storage: {nearest} is not a folder that you can write to. Use another.")


def _read_config(run: Store, model: type[Config]) -> Settings:
    if not run.remote:
        return read_layer(model, read_file(Path(run.path("config.yaml"))), Path(run.root))
    with TemporaryDirectory() as folder:
        (copy := Path(folder, "config.yaml")).write_bytes(run.read("config.yaml"))
        return read_layer(model, read_file(copy), Path.cwd())


def _continuing(
    config: Config,
    stored: Config,
    run: Store,
    known: list[str],
    records: list[attempts.Record],
    origin: dict[str, Any],
) -> RunSpec:
    stored = changes.after_a_move(stored, records[-1]["config"]["storage"], config)
    if _has_trained(run, records):
        changes.refuse_fixed(stored, config, "Put the old value back, or use another name.")
    elif changes.differences(stored, config, "fixed"):
        return RunSpec(config, run, known, None, origin)  # It never trained, so nothing is lost.
    return RunSpec(config, run, known, records[-1], origin)


def _has_trained(run: Store, records: list[attempts.Record]) -> bool:
    manifests = (f"checkpoints/{name}/manifest.json" for name in checkpoint_manager.names(run))
    return any(map(run.exists, manifests)) or any(record.get("step") for record in records)


def _with_location(config: Config, run: Store) -> Config:
    return config.model_copy(update=folder.location_of(run))
