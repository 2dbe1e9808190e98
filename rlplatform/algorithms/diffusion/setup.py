"""The work done before Ray starts: reading annotations and features, windowing and splitting."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlplatform.algorithms.diffusion.building import check_custom_denoiser
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.diffusion.data import features
from rlplatform.algorithms.diffusion.data.features import FeatureTable
from rlplatform.algorithms.diffusion.data.procedures import Procedures, Step
from rlplatform.algorithms.diffusion.data.reading import read_procedures
from rlplatform.algorithms.diffusion.data.synthetic import synthesise
from rlplatform.algorithms.diffusion.data.windows import PARTS, Windows, assign_parts, build_windows
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.planner import SECONDS
from rlplatform.core.devices import choose_device, torch_threads
from rlplatform.core.errors import InputError, brief, fold
from rlplatform.experiment.interface import StartInfo
from rlplatform.storage import cache
from rlplatform.storage.downloads import local_copy
from rlplatform.supervised.experiment import explain_unreadable
from rlplatform.supervised.pretrained import Backbone, fetch_backbone, stored_backbone

log = logging.getLogger(__name__)
_ORACLES = {
    "task": "the true task",
    "ends": "the true task and the true first and last steps, and no features",
}
# Stored weights only fit a model with the same values of these, so `init_from` compares them.
_ARCHITECTURE = "denoiser width blocks multipliers attention classifier_width kwargs"
_REMEDY = "Repair it, or fetch it again."


@dataclass(frozen=True)
class PlannerData:
    """The prepared data, which every rank receives."""

    tasks: list[str]
    steps: list[str]
    sizes: Sizes
    parts: dict[str, str]  # "train", "validation" or "test", for each video by name, in order
    known_parts: dict[str, str]  # the same by file hash too, including the videos of earlier runs
    windows: Windows
    table: FeatureTable | None  # None for an oracle that is given the ends
    embeddings: np.ndarray | None
    backbone: Backbone | None
    fingerprint: str
    caveats: dict[str, str]
    architecture: dict[str, Any]
    evaluating: bool  # True in `rlplatform eval`, which reports every metric

    def windows_in(self, part: str) -> np.ndarray:
        return np.flatnonzero((np.array(list(self.parts.values())) == part)[self.windows.video])


def open_training_data(config: DiffusionConfig, start: StartInfo) -> PlannerData:
    stored = start.checkpoint.read("about") if start.checkpoint else None
    with explain_unreadable(_REMEDY):
        procedures, table, backbone = _open(config, start, stored)
        procedures = _renumbered(procedures, stored) if stored else procedures
        embeddings = _embeddings(config, procedures)
    windows = build_windows(procedures.videos, config.horizon, table.lengths if table else None)
    observation = SECONDS * table.width if table else len(procedures.actions)
    sizes = Sizes(config.horizon, len(procedures.actions), len(procedures.tasks), observation)
    evaluating = start.purpose == "evaluate"
    parts, known_parts = _split(procedures, config, stored["met"] if stored else {}, start)
    architecture = {f"model.{key}": getattr(config.model, key) for key in _ARCHITECTURE.split()}
    architecture |= {"horizon": config.horizon, "oracle": config.oracle}
    architecture |= {"noise.levels": config.noise.levels, "the features of a start": observation}
    if backbone:
        architecture["model.image_size"] = config.model.image_size

    content = hashlib.sha256()
    for array in (*vars(windows).values(), embeddings):
        content.update(b"" if array is None else array.tobytes())
    fingerprint = cache.digest([content.hexdigest(), list(parts), table and table.folder.name])
    data = PlannerData(
        procedures.tasks,
        procedures.actions,
        sizes,
        parts,
        known_parts,
        windows,
        table,
        embeddings,
        backbone,
        fingerprint,
        _caveats(config, procedures),
        architecture,
        evaluating,
    )
    if stored:
        _refuse_other_model(data, stored, start, config)
    if not (evaluating or len(data.windows_in("train"))):
        raise InputError(
            f"Of {len(parts)} video(s), none is left to train on. Add more, or set "
            "dataset.validation=0 and dataset.test=0."
        )
    check_custom_denoiser(config, sizes)
    _report(data, config)
    return data


def embed(config: DiffusionConfig) -> dict[str, int]:
    """Cache the features that a run would use."""
    with explain_unreadable(_REMEDY):
        table = _open(config, StartInfo("train", None), None)[1]
    assert table
    return {"videos": len(table.lengths), "seconds": int(table.lengths.sum()), "width": table.width}


def _open(
    config: DiffusionConfig, start: StartInfo, stored: dict[str, Any] | None
) -> tuple[Procedures, FeatureTable | None, Backbone | None]:
    labels_only = config.oracle == "ends"
    if not config.dataset.path:
        procedures, rows, _ = synthesise()
        content = hashlib.sha256(np.concatenate(rows).round(3).data).hexdigest()
        return procedures, None if labels_only else features.build_table(content, rows.copy), None
    procedures = read_procedures(config.dataset, config.horizon, labels_only)
    if labels_only:
        return procedures, None, None
    procedures = features.with_files(procedures)
    files, backbone = [video.file for video in procedures.videos if video.file], None
    if start.checkpoint and stored:
        backbone = stored_backbone(start.checkpoint, stored["backbone"])
    if files[0].suffix.lower() == ".npy":
        table = features.table_of_files(files)
    else:
        if stored and not backbone:
            raise InputError(
                "The stored model was trained on feature files, and these are videos. Give "
                "features from the same extractor."
            )
        backbone = backbone or fetch_backbone(config.model.backbone)
        size, device = config.model.image_size, choose_device(config.device)
        dry_run = start.purpose == "check"
        with torch_threads(config.threads * config.workers):
            table = features.table_of_videos(files, backbone, size, device, dry_run)
    return features.fit_to_lengths(procedures, table.lengths), table, backbone


def _split(
    procedures: Procedures, config: DiffusionConfig, known: dict[str, str], start: StartInfo
) -> tuple[dict[str, str], dict[str, str]]:
    """Assign videos to parts. One that a stored model knows, by any name, keeps its part."""
    keys = {}  # A video is recognised by its file's hash, or else by its name.
    for video in procedures.videos:
        by_name = f"named {fold(video.name)}"
        keys[video.name] = [cache.file_digest(video.file), by_name] if video.file else [by_name]
    before = {name: known[key] for name in keys for key in reversed(keys[name]) if key in known}
    if start.resumed:  # Go by name alone, since two videos may be copies of one file.
        before = {name: known.get(keys[name][-1], "train") for name in keys}
    fresh = assign_parts(procedures, config.dataset)
    if start.purpose == "evaluate":
        fresh = dict.fromkeys(fresh, "test")
    elif not start.resumed and (moved := sum(fresh[k] != part for k, part in before.items())):
        log.warning("%d video(s) keep their part from init_from, against this run's split.", moved)
    parts = fresh | before
    return parts, known | {key: parts[name] for name in keys for key in keys[name]}


def _embeddings(config: DiffusionConfig, procedures: Procedures) -> np.ndarray | None:
    if config.noise.mask == "none":
        return None
    if file := config.noise.embeddings or procedures.embeddings:
        return features.read_embeddings(local_copy(str(file)), len(procedures.actions))
    if procedures.kind == "synthetic":
        return synthesise()[2].astype(np.float32)
    raise InputError(
        f"noise.mask={config.noise.mask} needs an embedding of each step. Set noise.embeddings to "
        f"a .npy file with {len(procedures.actions)} rows, in the alphabetical order of the steps."
    )


def _renumbered(procedures: Procedures, stored: dict[str, Any]) -> Procedures:
    """Renumber the tasks and the steps as the stored model numbers them."""
    if (procedures.tasks, procedures.actions) == (stored["tasks"], stored["steps"]):
        return procedures
    numbers = []
    for key, names in (("tasks", procedures.tasks), ("steps", procedures.actions)):
        known = {fold(name): number for number, name in enumerate(stored[key])}
        if new := [name for name in names if fold(name) not in known]:
            raise InputError(
                f"The data has {len(new)} {key} that the stored model lacks, such as "
                f"{brief(new[0])}. Give the data that it had, or train a new run from scratch."
            )
        numbers.append([known[fold(name)] for name in names])
    tasks, actions = numbers

    def renumber(steps: list[Step]) -> list[Step]:
        return [step._replace(action=actions[step.action]) for step in steps]

    videos = []
    for video in procedures.videos:
        steps, windows = renumber(video.steps), video.windows and list(map(renumber, video.windows))
        videos.append(replace(video, task=tasks[video.task], steps=steps, windows=windows))
    return replace(procedures, tasks=stored["tasks"], actions=stored["steps"], videos=videos)


def _refuse_other_model(
    data: PlannerData, stored: dict[str, Any], start: StartInfo, config: DiffusionConfig
) -> None:
    if start.resumed and stored["fingerprint"] != data.fingerprint:
        raise InputError(
            f"The annotations or features in {config.dataset.path or 'the synthetic set'} are not "
            "those that this run was trained on. Point dataset.path at those, or start a run under "
            "another name, with init_from if you like."
        )
    for key, theirs in stored["shaping"].items():
        if (ours := data.architecture.get(key, theirs)) != theirs:
            message = f"The stored model has {theirs} for {key}, and this run has {ours}."
            raise InputError(f"{message} Make them agree.")


def _caveats(config: DiffusionConfig, procedures: Procedures) -> dict[str, str]:
    caveats = {}
    if config.oracle != "none":
        caveats["oracle"] = (
            f"Oracle: the planner is given {_ORACLES[config.oracle]}. Its figures cannot be "
            "compared with published ones."
        )
    if procedures.kind == "synthetic":
        caveats["synthetic"] = "Synthetic data: set dataset.path for figures that mean something."
    if config.noise.mask != "none" and config.noise.form == "additive":
        caveats["deviation"] = "Deviation: the additive noise mask is not ActionDiffusion's own."
    return caveats


def _report(data: PlannerData, config: DiffusionConfig) -> None:
    counts = []
    for part in PARTS:
        videos = data.windows.video[data.windows_in(part)]
        counts.append(f"{part} {len(videos)} from {len(set(videos))}")
    sizes = data.sizes
    log.info(
        "%d task(s) and %d steps. Windows of %d steps, from videos: %s.",
        *(sizes.tasks, sizes.actions, sizes.horizon, ", ".join(counts)),
    )
    if not (len(data.windows_in("validation")) or data.evaluating):
        log.info("No video is held out for validation, so the last checkpoint is scored.")
    if 0 < config.steps < config.ema.every and not data.evaluating:
        log.warning("The weights' average is scored, but never moves. Lower ema.every to `steps`.")
    for text in data.caveats.values():
        log.warning("%s", text)
