"""The `rlplatform data` commands."""

import argparse
import signal
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlplatform.config.base import Section
from rlplatform.config.settings import read_layer, validate
from rlplatform.console import logging_to_console, number
from rlplatform.data.config import DatasetConfig
from rlplatform.errors import InputError
from rlplatform.stopping import Stop

Answer = tuple[dict[str, Any], str, int]
_SHOWN = ("path", "episodes", "exclude", "reward", "crop", "max_episode_steps")


class _Inspected(Section):
    dataset: DatasetConfig = DatasetConfig()


def inspect(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    from rlplatform.data import inspection

    layer = read_layer(_Inspected, {**overrides, "dataset.path": arguments.path}, Path.cwd())
    if unused := [key for key in layer if key.removeprefix("dataset.") not in _SHOWN]:
        known = ", ".join(f"dataset.{key}" for key in _SHOWN[1:])
        raise InputError(f"{unused[0]} applies to training alone. Here, you can set {known}.")
    config = validate(_Inspected, layer).dataset
    sheet = Path(arguments.sheet).expanduser() if arguments.sheet else None
    with logging_to_console():
        report = inspection.inspect(config, not arguments.quick, sheet)
    return asdict(report), inspection.as_text(report), 0


def record(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    at_random = arguments.policy == "random"
    if arguments.config and not at_random:
        raise InputError("--config goes with `random`. A run brings its own settings.")
    if "=" in arguments.out and "/" not in arguments.out.partition("=")[0]:
        raise InputError(f"OUT is {arguments.out}. Give the new dataset's folder before settings.")
    from rlplatform import recording

    out, stop = Path(arguments.out).expanduser().absolute(), Stop()
    with logging_to_console():
        if at_random:
            actor = recording.random_actor(arguments.config, overrides)
        else:
            actor = recording.trained_actor(arguments.policy, arguments.checkpoint, overrides)
        made = recording.record(
            actor, out, arguments.episodes, arguments.noise, arguments.task, stop
        )
    text = (
        f"Recorded {made['episodes']} episode(s) and {made['frames']} frames in {out}. "
        f"Their mean return is {number(made['return'])}."
    )
    return made, text, 0 if made["status"] == "finished" else 128 + (stop.signal or signal.SIGINT)
