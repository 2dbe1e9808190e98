"""All that comes before Ray starts: annotations, features, windows and the split."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlplatform.algorithms.diffusion.building import try_own_denoiser
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.diffusion.data import features
from rlplatform.algorithms.diffusion.data.features import Table
from rlplatform.algorithms.diffusion.data.procedures import Procedures
from rlplatform.algorithms.diffusion.data.reading import read_procedures
from rlplatform.algorithms.diffusion.data.synthetic import synthesise
from rlplatform.algorithms.diffusion.data.videos import table_of_videos
from rlplatform.algorithms.diffusion.data.windows import PARTS, Windows, assign_parts, build_windows
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.planner import SECONDS
from rlplatform.core.devices import choose_device, torch_threads
from rlplatform.core.errors import InputError, brief, fold
from rlplatform.data.dataset import Unreadable
from rlplatform.experiment.interface import StartInfo
from rlplatform.storage import cache
from rlplatform.storage.downloads import local_copy
from rlplatform.supervised.pretrained import Backbone, fetch_backbone, stored_backbone

log = logging.getLogger(__name__)
_ORACLES = {
    "task": "the true task",
    "ends": "the true task and the true first and last steps, and no features",
}
# What weights only make sense under, so that `init_from` has to agree on it.
_SHAPING = ("denoiser", "width", "blocks", "multipliers", "attention", "classifier_width", "kwargs")


@dataclass(frozen=True)
class PlannerData:
    """What every rank is given."""

    tasks: list[str]
    steps: list[str]
    sizes: Sizes
    parts: dict[str, str]  # of the videos, by name and in order
    met: dict[str, str]  # the same by name and by content, with those of the runs before it
    windows: Windows
    table: Table | None  # None for an oracle that is given the ends
    embeddings: np.ndarray | None
    backbone: Backbone | None
    fingerprint: str
    caveats: dict[str, str]
    shaping: dict[str, Any]
    judging: bool  # It is `rlplatform eval`, which reports everything.

    def chosen(self, part: str) -> np.ndarray:
        return np.flatnonzero((np.array(list(self.parts.values())) == part)[self.windows.video])


def open_training_data(config: DiffusionConfig, start: StartInfo) -> PlannerData:
    stored = start.checkpoint.read("about") if start.checkpoint else None
    with _naming_files():
        procedures, table, backbone = _open(config, start, stored)
        procedures = _renumbered(procedures, stored) if stored else procedures
        embeddings = _embeddings(config, procedures)
    windows = build_windows(procedures.videos, config.horizon, table.lengths if table else None)
    observation = SECONDS * table.width if table else len(procedures.actions)
    sizes = Sizes(config.horizon, len(procedures.actions), len(procedures.tasks), observation)
    judging = start.purpose == "evaluate"
    parts, met = _split(procedures, config, stored["met"] if stored else {}, start)
    shaping = {f"model.{key}": getattr(config.model, key) for key in _SHAPING}
    shaping |= {"horizon": config.horizon, "oracle": config.oracle}
    shaping |= {"noise.levels": config.noise.levels, "the features of a start": observation}
    shaping |= {"model.image_size": config.model.image_size} if backbone else {}

    content = hashlib.sha256()
    for array in (*vars(windows).values(), embeddings):
        content.update(b"" if array is None else array.tobytes())
    fingerprint = cache.digest([content.hexdigest(), list(parts), table and table.folder.name])
    material = PlannerData(
        procedures.tasks,
        procedures.actions,
        sizes,
        parts,
        met,
        windows,
        table,
        embeddings,
        backbone,
        fingerprint,
        _caveats(config, procedures),
        shaping,
        judging,
    )
    if stored:
        _refuse_other_model(material, stored, start, config)
    if not (judging or len(material.chosen("train"))):
        raise InputError(
            f"Of {len(parts)} video(s), none is left to train on. Add more, or set "
            "dataset.validation=0 and dataset.test=0."
        )
    try_own_denoiser(config, sizes)
    _report(material, config)
    return material


def embed(config: DiffusionConfig) -> dict[str, int]:
    """Cache the features that a run would."""
    with _naming_files():
        table = _open(config, StartInfo("train", None), None)[1]
    assert table
    return {"videos": len(table.lengths), "seconds": int(table.lengths.sum()), "width": table.width}


def _open(
    config: DiffusionConfig, start: StartInfo, stored: dict[str, Any] | None
) -> tuple[Procedures, Table | None, Backbone | None]:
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
        with torch_threads(config.threads * config.workers):
            table = table_of_videos(files, backbone, size, device, start.purpose == "check")
    return features.fit_to_lengths(procedures, table.lengths), table, backbone


def _split(
    procedures: Procedures, config: DiffusionConfig, met: dict[str, str], start: StartInfo
) -> tuple[dict[str, str], dict[str, str]]:
    """A video that a stored model has met, under any name, stays in the part that it was in."""
    marks = {
        video.name: [cache.file_digest(video.file)] if video.file else []
        for video in procedures.videos
    }
    marks = {name: [*found, f"named {fold(name)}"] for name, found in marks.items()}
    before = {name: met[m] for name in marks for m in reversed(marks[name]) if m in met}
    if start.resumed:  # Two videos may be copies of one file.
        before = {name: met.get(found[-1], "train") for name, found in marks.items()}
    fresh = assign_parts(procedures, config.dataset)
    if start.purpose == "evaluate":
        fresh = dict.fromkeys(fresh, "test")
    elif not start.resumed and (moved := sum(fresh[k] != part for k, part in before.items())):
        log.warning("%d video(s) keep their part from init_from, against this run's split.", moved)
    parts = fresh | before
    return parts, met | {mark: parts[name] for name in marks for mark in marks[name]}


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
    """With a stored model's numbers for the tasks and the steps."""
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
    videos = [
        replace(
            video,
            task=tasks[video.task],
            steps=[step._replace(action=actions[step.action]) for step in video.steps],
            windows=video.windows
            and [[s._replace(action=actions[s.action]) for s in each] for each in video.windows],
        )
        for video in procedures.videos
    ]
    return replace(procedures, tasks=stored["tasks"], actions=stored["steps"], videos=videos)


def _refuse_other_model(
    material: PlannerData, stored: dict[str, Any], start: StartInfo, config: DiffusionConfig
) -> None:
    if start.resumed and stored["fingerprint"] != material.fingerprint:
        raise InputError(
            f"The annotations or features in {config.dataset.path or 'the synthetic set'} are not "
            "those that this run was trained on. Point dataset.path at those, or start a run under "
            "another name, with init_from if you like."
        )
    for key, theirs in stored["shaping"].items():
        if (ours := material.shaping.get(key, theirs)) != theirs:
            raise InputError(
                f"The stored model has {theirs} for {key}, and this run has {ours}. Make them "
                "agree."
            )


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


def _report(material: PlannerData, config: DiffusionConfig) -> None:
    counts = []
    for part in PARTS:
        videos = material.windows.video[material.chosen(part)]
        counts.append(f"{part} {len(videos)} from {len(set(videos))}")
    sizes = material.sizes
    log.info(
        "%d task(s) and %d steps. Windows of %d steps, from videos: %s.",
        *(sizes.tasks, sizes.actions, sizes.horizon, ", ".join(counts)),
    )
    if not (len(material.chosen("validation")) or material.judging):
        log.info("No video is held out for validation, so the last checkpoint is scored.")
    if 0 < config.steps < config.ema.every and not material.judging:
        log.warning("The average is what is scored, and never moves. Lower ema.every to `steps`.")
    for text in material.caveats.values():
        log.warning("%s", text)


@contextmanager
def _naming_files() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{error}. Mend it, or fetch it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
