"""The `rlplatform data` commands."""

import argparse
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlplatform.cli.commands import Answer
from rlplatform.config.base import Section
from rlplatform.config.settings import read_layer, validate
from rlplatform.config.text import parse
from rlplatform.core.console import number, table
from rlplatform.core.errors import InputError, brief, printable
from rlplatform.core.stopping import Stop
from rlplatform.data.config import DatasetConfig
from rlplatform.storage import eviction

_MOST_LINES = 40
_READING_KEYS = ("episodes", "exclude", "mask", "picture_range", "max_episode_steps")
_INSPECT_KEYS = (*_READING_KEYS, "reward", "crop")
_CONVERT_KEYS = (*_READING_KEYS, "observations", "fps")


class _DatasetOnly(Section):
    dataset: DatasetConfig = DatasetConfig()


@eviction.holding()
def inspect(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    from rlplatform.algorithms.diffusion.data.reading import holds_procedures
    from rlplatform.data import inspection

    path = _as_dataset_path([arguments.path, *arguments.more_paths])
    if isinstance(path, str) and holds_procedures(path):
        raise InputError(
            f"{path} holds procedures, and not episodes. Check them with `rlplatform run "
            f"diffusion dataset.path={path} --dry-run`."
        )
    config = _dataset_config(path, overrides, _INSPECT_KEYS)
    sheet = Path(arguments.sheet).expanduser() if arguments.sheet else None
    report = inspection.inspect(config, not arguments.quick, sheet)
    return asdict(report), inspection.as_text(report), 0


def convert(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    paths: list[str] = [arguments.source, arguments.out, *arguments.more_paths]
    *sources, out = paths
    if "://" in out:
        raise InputError("OUT is an address. Convert into a folder, and then upload that.")
    if "=" in arguments.out.partition("/")[0]:
        raise InputError(f"OUT is {arguments.out}. Give the new dataset's folder before settings.")
    if arguments.fps is not None:
        overrides = {**overrides, "dataset.fps": arguments.fps}
    config = _dataset_config(_as_dataset_path(sources), overrides, _CONVERT_KEYS)
    from rlplatform.data import conversion

    with Stop(at_once=True).listening():  # SIGTERM must still remove what is half written.
        made = conversion.convert(config, Path(out).expanduser(), arguments.task, arguments.lossy)
    text = "Wrote {episodes} episode(s) and {frames} frames, at {fps:g} fps, in {dataset}."
    names = printable(", ".join([*made["columns"], *made["cameras"]]))
    return made, f"{text.format(**made)}\nIt has {names}.", 0


def record(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    policy = arguments.policy
    is_function = ":" in policy and "://" not in policy and not Path(policy).exists()
    if "://" in arguments.out:
        raise InputError("OUT is an address. Record into a folder, and then upload that.")
    untrained = is_function or policy == "random"
    if arguments.config and not untrained:
        raise InputError(
            "--config goes with `random` or a function. A run brings its own settings."
        )
    if "=" in arguments.out and "/" not in arguments.out.partition("=")[0]:
        raise InputError(f"OUT is {arguments.out}. Give the new dataset's folder before settings.")
    from rlplatform.record import recording, sources

    out, stop = Path(arguments.out).expanduser().absolute(), Stop()
    if untrained:
        source = sources.untrained_source(policy, arguments.config, overrides, arguments.task)
    else:
        source = sources.trained_source(policy, arguments.checkpoint, overrides, arguments.task)
    made = recording.record(source, out, arguments.episodes, arguments.noise, arguments.task, stop)
    text = (
        f"Recorded {made['episodes']} episode(s) and {made['frames']} frames in {out}. "
        f"Their mean return is {number(made['return'])}."
    )
    return made, text, 0 if made["status"] == "finished" else stop.exit_status


@eviction.holding()
def label(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    from rlplatform.record import labelling

    config = _dataset_config(arguments.path, overrides, _READING_KEYS)
    out = Path(arguments.out).expanduser() if arguments.out else None
    done = labelling.serve(config, out, arguments.port)
    text = "{labelled} of {episodes} episodes are labelled.".format(**done)
    if done["labelled"]:
        settings = [f"dataset.path={arguments.path}", f"dataset.labels={done['labels']}"]
        text += f" To train on them:\nrlplatform run classifier {shlex.join(settings)}"
    return done, text, 0


@eviction.holding()
def embed(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    from rlplatform.algorithms.diffusion.data.reading import holds_procedures
    from rlplatform.experiment.request import resolve

    root = eviction.cache_root()
    path = _as_dataset_path([arguments.path])
    default = "diffusion" if isinstance(path, str) and holds_procedures(path) else "classifier"
    given = {**overrides, "dataset.path": path}
    config: Any = resolve(arguments.config or default, given).config
    if config.experiment == "diffusion" and config.oracle != "ends":
        from rlplatform.algorithms.diffusion.setup import embed as embed_videos

        found = embed_videos(config) | {"cache": str(root)}
        text = "The features of {videos} video(s), {width} for each of {seconds} s, are in {cache}."
        return found, text.format(**found), 0
    if config.experiment != "classifier" or not config.model.frozen:
        raise InputError(
            "Only a planner, or a classifier with a frozen backbone, has features to compute "
            "ahead. Use such a config."
        )
    from rlplatform.algorithms.classifier.setup import embed as embed_examples

    examples = embed_examples(config)
    frames, cameras = len(examples.label), [each.name for each in examples.cameras]
    text = f"The features of {frames} frames, from {len(cameras)} camera(s), are in {root}."
    return {"frames": frames, "cameras": cameras, "cache": str(root)}, text, 0


def cache(arguments: argparse.Namespace, overrides: Mapping[str, Any]) -> Answer:
    root, limit, lines = eviction.cache_root(), eviction.limit_bytes(), []
    found, removed = eviction.items(), []
    if arguments.clear is not None:
        chosen = _named_items(found, arguments.clear) if arguments.clear else found
        try:
            removed = eviction.remove(chosen) if chosen else []
        except OSError as error:
            raise InputError(f"Cannot clear {root}: {error.strerror}. Check its owner.") from None
        freed = _size(eviction.total_bytes(removed))
        lines.append(f"Removed {len(removed)} of {len(chosen)} entries, and freed {freed}.")
        if len(removed) < len(chosen):
            lines.append("The others are in use by a run, or belong to another user.")
        found = eviction.items()
    found, total = found[::-1], eviction.total_bytes(found)
    entries = [
        {
            "name": item.name,
            "bytes": item.bytes,
            "last_used": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(item.used)),
            "in_use": item.in_use,
            "about": item.about(),
        }
        for item in found
    ]
    rows = [["NAME", "SIZE", "LAST USED", "HOLDS"]]
    for item in found[:_MOST_LINES]:
        used = (
            "in use" if item.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        )
        rows.append([item.name[:8], _size(item.bytes), used, printable(item.about())])
    if found:
        lines.append(table(rows))
    if len(found) > _MOST_LINES:
        lines.append(f"--json lists {len(found) - _MOST_LINES} more.")
    lines.append(f"{root} holds {_size(total)}. Its bound, RLPLATFORM_CACHE_GB, is {_size(limit)}.")
    answer = {"cache": str(root), "bytes": total, "limit_bytes": limit, "entries": entries}
    return answer | {"removed": [item.name for item in removed]}, "\n".join(lines), 0


def _dataset_config(path: Any, overrides: Mapping[str, Any], keys: Sequence[str]) -> DatasetConfig:
    """The settings of a command that takes only `keys` of a dataset's."""
    layer = read_layer(_DatasetOnly, {**overrides, "dataset.path": path}, Path.cwd())
    if unused := [key for key in layer if key.removeprefix("dataset.") not in ("path", *keys)]:
        known = ", ".join(f"dataset.{key}" for key in keys)
        raise InputError(f"{unused[0]} applies to training alone. Here, you can set {known}.")
    return validate(_DatasetOnly, layer).dataset


def _as_dataset_path(words: list[str]) -> Any:
    """One path, or a list of them. A word in brackets is a list, as it is in `dataset.path`."""
    entries: list[Any] = []
    for word in words:
        listed = word.startswith("[") and word.endswith("]") and not os.path.lexists(word)
        entries += parse(word, "PATH") if listed else [word]
    return words[0] if entries == words[:1] else entries


def _named_items(found: list[eviction.Item], names: list[str]) -> list[eviction.Item]:
    for name in names:
        if (count := len({item.name for item in found if item.name.startswith(name)})) != 1:
            raise InputError(
                f"{count or 'No'} entries of the cache have a name that starts with {brief(name)}, "
                "so nothing was removed. Give a NAME that `rlplatform data cache` lists."
            )
    return [item for item in found if item.name.startswith(tuple(names))]


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
