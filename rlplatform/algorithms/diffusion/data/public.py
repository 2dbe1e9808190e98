"""NIV, CrossTask and COIN, as the users of PDPP and ActionDiffusion have them on disk."""

import csv
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from rlplatform.algorithms.diffusion.config import ProceduresConfig
from rlplatform.algorithms.diffusion.data.procedures import (
    MOST_NAMES,
    AnnotatedVideo,
    Kind,
    Procedures,
    Step,
)
from rlplatform.config.text import decode
from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import MAX_JSON_BYTES, inside, read_bytes, reading
from rlplatform.data.pickles import as_array, read_numpy

log = logging.getLogger(__name__)
_IDENTIFYING_FILES: dict[Kind, str] = {
    "niv": "train70.json",
    "crosstask": "crosstask_release/train_list.json",
    "coin": "coin_train_70.json",
}
_FEATURES = {"niv": "processed_data", "crosstask": "processed_data", "coin": "full_npy"}
_EMBEDDINGS = {
    "niv": "niv_act_embeddings.pickle",
    "crosstask": "act_lang_emb.pkl",
    "coin": "steps_info.pickle",
}
NamesById = dict[int, str]
Annotations = tuple[NamesById, NamesById, list[AnnotatedVideo]]  # tasks, actions, videos


def find_public(path: Path) -> dict[Kind, Path]:
    """Find the public datasets at `path`, or else directly under it."""
    if path.name == "crosstask_release":
        path = path.parent
    for folders in ([path], sorted(path.iterdir()) if path.is_dir() else []):
        files = _IDENTIFYING_FILES.items()
        found = {kind: x for x in folders for kind, file in files if (x / file).is_file()}
        if found:
            return found
    return {}


def read_public(
    kind: Kind, root: Path, config: ProceduresConfig, horizon: int, labels_only: bool
) -> Procedures:
    features = root / Path(config.features or _FEATURES[kind]).expanduser()
    if kind == "niv":
        tasks, actions, videos = _niv(root, features, config.windows == "released")
    else:
        tasks, actions, videos = _crosstask(root) if kind == "crosstask" else _coin(root)
    if not videos:
        raise InputError(f"The splits in {root} list no videos. Fetch them again.")
    name, count = Counter(video.name for video in videos).most_common(1)[0]
    if count > 1:
        raise InputError(f"The splits in {root} list {brief(name)} {count} times. Keep one.")
    lists = root / "crosstask_release" if kind == "crosstask" else root
    if config.windows == "released":
        videos = _with_released_windows(videos, lists, horizon)
    elif labels_only:
        videos = _that_had_features(videos, lists)
    if not labels_only:
        videos = [replace(v, file=_feature_file(features, v.name, kind, root)) for v in videos]
    windows = (step for video in videos for each in video.windows or () for step in each)
    used = {step.action for video in videos for step in video.steps} | {s.action for s in windows}
    task_names = _in_order(tasks, {video.task for video in videos}, "task", root)
    step_names = _in_order(actions, used, "step", root)
    return Procedures(kind, task_names, step_names, videos, features, root / _EMBEDDINGS[kind])


def _niv(root: Path, features: Path, released: bool) -> Annotations:
    tasks, steps = _taxonomy(root / "niv_taxonomy.json")
    annotated = (root / "csvs").is_dir()
    if annotated and not tasks:
        raise Unreadable(root / "niv_taxonomy.json", "is missing, and it numbers the steps")
    videos = []
    for test, file in enumerate((root / "train70.json", root / "test30.json")):
        with _json(file) as entries:
            for entry in entries:
                name, task = PureWindowsPath(entry["feature"]).stem, int(entry["task_id"])
                if annotated:
                    numbers = {text.casefold(): action for action, text in steps[task].items()}
                    found = _annotation(root / "csvs" / f"{name}.csv", numbers)
                else:
                    found = [] if released else _steps_among_features(features / f"{name}.npy")
                videos.append(AnnotatedVideo(name, task, found, bool(test)))
    return tasks, _merged(steps), videos


def _crosstask(root: Path) -> Annotations:
    release = root / "crosstask_release"
    tasks, steps = _taxonomy(root / "crosstask_taxonomy_105.json")
    with reading(file := release / "actions_one_hot.npy", "CrossTask's step numbers"):
        numbers: dict[str, dict[str, int]] = {}
        for key, action in read_numpy(file).items():
            numbers.setdefault(key.partition("_")[0], {})[key.partition("_")[2]] = int(action)
    # Without the taxonomy, tasks are numbered in this file's order, which gives the same numbers.
    places = {name.partition("_")[0]: task for task, name in tasks.items()}
    places = places or {code: task for task, code in enumerate(numbers)}
    videos = []
    for test, file in enumerate((release / "train_list.json", release / "test_list.json")):
        with _json(file) as entries:
            for entry in entries:
                code = str(entry["task"])
                name = f"{code}_{entry['vid']}"
                found = _annotation(inside(release, f"annotations/{name}.csv", file), numbers[code])
                videos.append(AnnotatedVideo(name, places[code], found, bool(test)))
    return {task: name.partition("_")[2] for task, name in tasks.items()}, _merged(steps), videos


def _coin(root: Path) -> Annotations:
    tasks, steps = _taxonomy(root / "coin_taxonomy.json")
    actions, videos = _merged(steps), []
    for test, file in enumerate((root / "coin_train_70.json", root / "coin_test_30.json")):
        with _json(file) as entries:
            for vid, entry in (pair for each in entries for pair in each.items()):
                task, found = int(entry["recipe_type"]), []
                tasks.setdefault(task, str(entry["class"]))
                for each in entry["annotation"]:
                    start, end = each["segment"]
                    found.append(_step(start, end, int(each["id"]) - 1))
                    actions.setdefault(found[-1].action, str(each["label"]))
                name = f"{entry['class']}_{task}_{vid}"
                videos.append(AnnotatedVideo(name, task, found, bool(test)))
    return tasks, actions, videos


def _taxonomy(file: Path) -> tuple[NamesById, dict[int, NamesById]]:
    """The tasks' names, and each task's steps. Both are empty if there is no such file."""
    tasks, steps = {}, {}
    if file.exists():
        with _json(file) as entries:
            for key, names in entries.items():
                number, _, name = key.partition("_")
                tasks[int(number)] = name
                steps[int(number)] = {int(action): str(text) for action, text in names.items()}
    return tasks, steps


def _merged(steps: dict[int, NamesById]) -> NamesById:
    return {action: name for names in steps.values() for action, name in names.items()}


def _in_order(names: NamesById, used: set[int], noun: str, root: Path) -> list[str]:
    ids = names.keys() | used | {0}
    if odd := [each for each in ids if not 0 <= each < MOST_NAMES]:
        raise InputError(f"{root} has a {noun} numbered {odd[0]}. Use 0 to {MOST_NAMES - 1}.")
    return [names.get(each, f"{noun} {each}") for each in range(max(ids) + 1)]


def _annotation(file: Path, numbers: dict[str, int]) -> list[Step]:
    with reading(file, "rows of step, start, end"):
        rows = [row for row in csv.reader(decode(read_bytes(file, 2**24)).splitlines()) if any(row)]
        for name, *_ in rows:
            if name.strip().casefold() not in numbers:
                hint = suggest(name, numbers).rstrip("?")
                hint = hint.replace(" Did you mean", "; the nearest is")
                raise Unreadable(file, f"has the step {brief(name)}, which its task lacks{hint}")
        return [_step(start, end, numbers[name.strip().casefold()]) for name, start, end in rows]


def _steps_among_features(file: Path) -> list[Step]:
    if not file.exists():
        return []
    with reading(file, "features with steps_starts, steps_ends and steps_ids"):
        content = read_numpy(file)
        columns = (as_array(content[f"steps_{key}"]).tolist() for key in ("starts", "ends", "ids"))
        return [_step(*row) for row in zip(*columns, strict=True)]


def _step(start: Any, end: Any, action: Any) -> Step:
    step = Step(float(start), float(end), int(action))
    if not (math.isfinite(step.start + step.end) and 0 <= min(step[:2]) <= max(step[:2]) < 1e7):
        raise ValueError(f"a step runs from {start} to {end}")
    return step


def _released_windows(file: Path) -> dict[str, list[list[Step]]]:
    windows: dict[str, list[list[Step]]] = {}
    with _json(file) as entries:
        for entry in entries:
            steps = [_step(*each) for each in entry["id"]["legal_range"]]
            windows.setdefault(PureWindowsPath(entry["id"]["feature"]).stem, []).append(steps)
    return windows


def _with_released_windows(
    videos: list[AnnotatedVideo], folder: Path, horizon: int
) -> list[AnnotatedVideo]:
    found = []
    for test, part in enumerate(("train", "test")):
        if not (file := folder / f"{part}_split_T{horizon}.json").exists():
            raise InputError(f"There is no {file}. Set dataset.windows=annotations to build them.")
        listed = {video.name: video for video in videos if video.test == test}
        for name, windows in _released_windows(file).items():
            # Files that were made for the "base" features name a video without its task.
            without_task = (each for key, each in listed.items() if key.endswith(f"_{name}"))
            video = listed.get(name) or next(without_task, None)
            if not video or {len(each) for each in windows} != {horizon}:
                cause = f"are not {horizon} long" if video else f"the {part} split does not list"
                raise Unreadable(file, f"has windows of {name}, which {cause}")
            found.append(replace(video, windows=windows))
    return found


def _that_had_features(videos: list[AnnotatedVideo], folder: Path) -> list[AnnotatedVideo]:
    """Keep the videos that the window files list, which are those the papers had features for."""
    kept = []
    for test, part in enumerate(("train", "test")):
        listed = [video for video in videos if video.test == test]
        if file := min(folder.glob(f"{part}_split_T[0-9].json"), default=None):
            had = _released_windows(file)
            if len(some := [v for v in listed if v.name in had]) not in (0, len(listed)):
                log.info("Leaving out %d videos that %s lacks.", len(listed) - len(some), file.name)
                listed = some
        kept += listed
    return kept


def _feature_file(folder: Path, name: str, kind: Kind, root: Path) -> Path | None:
    names = [name, name.partition("_")[2]] if kind == "crosstask" else [name]
    files = (inside(folder, f"{each}.npy", root) for each in names)
    return next((file for file in files if file.exists()), None)


@contextmanager
def _json(file: Path) -> Iterator[Any]:
    """Yield a file's JSON. If the block meets a malformed entry, the error names the file."""
    with reading(file, "this dataset's JSON"):
        try:
            yield json.loads(read_bytes(file, MAX_JSON_BYTES))
        except KeyError as error:
            raise Unreadable(file, f"needs {error}, which it or the taxonomy lacks") from None
