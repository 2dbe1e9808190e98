"""The work done before Ray starts: checking the environment, and caching the demonstrations."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rlplatform.algorithms.imitation.config import ImitationConfig
from rlplatform.algorithms.imitation.layout import Layout
from rlplatform.algorithms.imitation.reading import Reader
from rlplatform.algorithms.imitation.windows import Demonstrations
from rlplatform.core.devices import choose_device, torch_threads
from rlplatform.core.errors import InputError
from rlplatform.data.dataset import Dataset, as_ranges
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.holdout import hold_out
from rlplatform.data.matching import adopt
from rlplatform.data.sources import Target
from rlplatform.envs.factory import EnvFactory
from rlplatform.experiment.interface import StartInfo
from rlplatform.storage import cache
from rlplatform.supervised.config import SMALL_CNN
from rlplatform.supervised.features import feature_entry, feature_width
from rlplatform.supervised.pretrained import Backbone, fetch_backbone, stored_backbone

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImitationData:
    """What every rank receives."""

    layout: Layout
    backbone: Backbone | None  # None for the small CNN, and without cameras
    factory: EnvFactory | None
    renders: bool  # whether the environment can make a video
    # An evaluation in an environment reads no dataset, and has neither of these.
    demonstrations: Demonstrations | None = None
    origin: tuple[str, str] | None = None  # the data's fingerprint, and where it was found


def open_training_data(config: ImitationConfig, start: StartInfo) -> ImitationData:
    checkpoint, evaluating = start.checkpoint, start.purpose == "evaluate"
    about = checkpoint.read("about") if checkpoint else {}
    stored = Layout.from_state_dict(about["layout"]) if checkpoint else None
    backbone = stored_backbone(checkpoint, about["backbone"]) if checkpoint else None
    factory, renders, target = _open_environment(config, stored, evaluating)
    if evaluating and factory:
        assert stored and target
        if not config.eval_episodes:
            raise InputError(
                "This run has eval_episodes=0. Say how many to play with --episodes N."
            )
        _check_task(config, stored)
        return ImitationData(replace(stored, spaces=target.spaces), backbone, factory, renders)

    fingerprint, source = about["origin"] if start.resumed or evaluating else (None, None)
    other_revision = evaluating and "@" in str(config.dataset.path)
    with open_dataset(config.dataset, None if other_revision else source) as dataset:
        reader = Reader(dataset, config, target, lru_cache(None)(cache.file_digest))
        if start.resumed and reader.fingerprint != fingerprint:
            raise _other_data(dataset, reader.fingerprint, fingerprint, source)
        layout = _continued(stored, reader) if stored else reader.layout()
        if factory:
            _check_task(config, layout)
        if config.model.ensemble is not None and layout.conventions.action_angles:
            raise InputError("model.ensemble cannot average angles that wrap. Set it to null.")
        has_cameras = any(each.kind == "image" for each in layout.spaces.inputs)
        if has_cameras and not stored and config.model.backbone != SMALL_CNN:
            backbone = fetch_backbone(config.model.backbone)
        held_out = _held_out(config, reader, evaluating, reader.fingerprint == fingerprint)
        demonstrations, widths = _cache(config, reader, layout, backbone, held_out, start)
    _report(reader, layout, held_out)
    origin = reader.fingerprint, str(dataset.root)
    layout = replace(layout, feature_widths=widths)
    return ImitationData(layout, backbone, factory, renders, demonstrations, origin)


def _open_environment(
    config: ImitationConfig, stored: Layout | None, evaluating: bool
) -> tuple[EnvFactory | None, bool, Target | None]:
    """The environment, whether it renders, and what the dataset has to fit."""
    if not config.env.id:
        return None, False, Target("the stored model", stored.spaces, True) if stored else None
    factory = EnvFactory.resolve(config.env)
    info = factory.check()
    timing, spaces = (info.rates, config.env.action_repeat), info.spaces
    if stored:
        own = stored.spaces
        if not evaluating and own.action_size == spaces.action_size:  # It may learn any of them.
            own = replace(own, action_low=spaces.action_low, action_high=spaces.action_high)
        spaces = adopt(own, spaces, factory.id, *timing)
    return factory, info.renders, Target(factory.id, spaces, bool(stored), *timing, info.spaces)


def _check_task(config: ImitationConfig, layout: Layout) -> None:
    if config.task is not None:
        try:
            layout.task_number(config.task)
        except InputError as error:
            raise InputError(f"task: {error}") from None
    elif layout.tasks and config.eval_episodes:
        raise InputError(
            f"The dataset has the tasks {layout.listed_tasks}. Say which one {config.env.id} is, "
            "as in task=0, or have the policy ignore them with model.use_task=false."
        )


def _continued(stored: Layout, reader: Reader) -> Layout:
    """A stored model keeps its tasks' numbers, and what its inputs and outputs mean."""
    found = reader.layout()
    if found.conventions != stored.conventions:
        raise InputError(
            "The stored model has other angles or relative actions than this run. Give "
            "dataset.angles and dataset.relative_to the values in its config.yaml."
        )
    episodes = reader.stats.episodes if stored.tasks else ()
    if new := [each.task or "" for each in episodes if (each.task or "") not in stored.tasks]:
        raise InputError(
            f"The dataset has the task {new[0]!r}, and the stored model knows only "
            f"{stored.listed_tasks}. Train a new model on all of them."
        )
    if found.tasks and not stored.tasks:
        raise InputError(
            "The dataset has several tasks, and the stored model is not told its task. Set "
            "model.use_task=false, or train a new model."
        )
    return replace(found, tasks=stored.tasks)


def _held_out(config: ImitationConfig, reader: Reader, evaluating: bool, same: bool) -> list[int]:
    episodes = list(reader.kept)
    if evaluating and not same:
        log.info("The data differs from the run's, so every episode is scored, trained on or not.")
        return episodes
    held_out = hold_out(episodes, config.dataset.holdout, bool(config.env.id))
    if evaluating and not held_out:
        raise InputError(
            "This run has no held-out episodes. Evaluate it with an env.id or another dataset.path."
        )
    return held_out


def _cache(
    config: ImitationConfig,
    reader: Reader,
    layout: Layout,
    backbone: Backbone | None,
    held_out: list[int],
    start: StartInfo,
) -> tuple[Demonstrations, tuple[int, ...]]:
    """Also returns the width of each camera's features, if the backbone is frozen."""
    table, frames, features, widths = reader.table(), reader.frames(), [], []
    if backbone and config.model.frozen:
        name, device = config.model.backbone, choose_device(config.device)
        about = f"features from {name} of {reader.stats.dataset.root}"
        for entry, size in frames:
            features.append(feature_entry(entry.parts, backbone, size, device, about, name))
            widths.append(feature_width(backbone, size, device, name))
    pictures = [entry for entry, _ in frames]
    cache.require_space([table, *pictures, *features])
    if start.purpose != "check":
        with torch_threads(config.threads * config.workers):  # The ranks have not started yet.
            table.build()
            for entry in (*pictures, *features):
                entry.build()
    episodes = reader.stats.episodes
    demonstrations = Demonstrations(
        table.folder,
        tuple(entry.parts for entry in features or pictures),
        numbers=np.array([each.index for each in episodes]),
        lengths=np.array([len(reader.kept[each.index]) for each in episodes]),
        tasks=np.array([layout.tasks.index(x.task or "") if layout.tasks else 0 for x in episodes]),
        weights=np.array([each.weight for each in episodes], float),
        held_out=np.isin([each.index for each in episodes], held_out),
        imitated=reader.imitated(),
    )
    if demonstrations.imitated is not None and start.purpose != "evaluate":
        _check_corrections(demonstrations, demonstrations.imitated)
    return demonstrations, tuple(widths)


def _check_corrections(data: Demonstrations, imitated: np.ndarray) -> None:
    if not imitated[np.repeat(~data.held_out, data.lengths)].any():
        raise InputError(
            "A policy played these episodes, and no person corrected those that are trained on. "
            "Add demonstrations to dataset.path, or set dataset.corrections_only=false."
        )
    log.info(
        f"{imitated.sum()} of {len(imitated)} frames are imitated. In the others, a policy acted "
        "with no correction."
    )


def _other_data(
    dataset: Dataset, found: str, expected: str | None, source: str | None
) -> InputError:
    return InputError(
        f"dataset.path: the data in {dataset.root} has the fingerprint {found}, and this run was "
        f"trained on {expected}, then in {source}. Point dataset.path at those files, or start a "
        "run of another name with init_from."
    )


def _report(reader: Reader, layout: Layout, held_out: list[int]) -> None:
    log.info(
        "Dataset: %d frames in %d episodes. The policy sees %s%s.%s",
        sum(map(len, reader.kept.values())),
        len(reader.kept),
        reader.describe_inputs(),
        f", and which of {len(layout.tasks)} tasks it is doing" if layout.tasks else "",
        f" Held out: episode(s) {as_ranges(held_out, most=12)}." if held_out else "",
    )
