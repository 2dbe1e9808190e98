"""`rlplatform sync`: sending a run or a sweep that has ended to its trackers."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from rlplatform.config.base import Section, Tracking, flatten
from rlplatform.config.settings import read_layer, validate
from rlplatform.core.errors import Failure, InputError, first_line
from rlplatform.runs import attempts, folder, sweep
from rlplatform.runs.tracking import trackers
from rlplatform.runs.tracking.interface import lock_on
from rlplatform.storage.store import Store


class _Settings(Section):
    tracking: Tracking = Tracking()


def sync(location: str, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """One tracker's failure does not keep the run from the others."""
    source, stored = _open(location)
    listing = "sync takes only the settings `tracking.*`."
    given = read_layer(_Settings, overrides, Path.cwd(), listing)
    if "tracking.experiment" in given:
        raise InputError("tracking.experiment is set when a run starts. Leave it out of sync.")
    settings = validate(_Settings, flatten(_Settings, stored) | given).tracking
    trackers.require_clients(settings)
    if not (targets := trackers.targets(source, settings)):
        raise InputError(
            f"{source.root} has no tracker. Give one: tracking.wandb=PROJECT, tracking.uri=ADDRESS "
            "or tracking.tensorboard=true."
        )
    os.environ.update(trackers.environment())
    lines, failures = [], []
    for tracker, target in targets.items():
        name = trackers.NAMES[tracker]
        try:
            with (
                lock_on(source, tracker, target),
                closing(trackers.open_mirror(source, tracker, target)) as mirror,
            ):
                list(mirror.sync())
            if tracker == "wandb" and os.environ.get("WANDB_MODE") == "offline":
                lines.append(f"Wrote {source.name} for {name}, unsent, as WANDB_MODE is offline.")
            else:
                lines.append(f"Sent {source.name} to {name}, at {target}")
        except Exception as error:
            failures.append(f"{name} at {target} has not taken the run: {first_line(error, 300)}")
    if failures:
        raise Failure("\n".join([*failures, *lines, "Repeat the command to send the rest."]))
    return {"run": source.root, "trackers": targets}, "\n".join(lines)


def _open(location: str) -> tuple[Store, dict[str, Any]]:
    """The folder of a run or a sweep that is not training, and its settings."""
    source = Store.open(location)
    if record := sweep.read(source):
        owner, runs = sweep.owner(source), [source / trial["name"] for trial in record["trials"]]
    else:
        owner = source = folder.open_run(location)
        runs = [source]
    if records := attempts.records(owner):
        attempts.refuse_if_live(owner, records[-1], source)
    started = next(filter(None, map(attempts.records, runs)), None)
    return source, started[-1]["config"] if started else {}
